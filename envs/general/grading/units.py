"""The unit after a number: which words are units, which are variables, and when two units are the same."""

import re
from collections import Counter
from dataclasses import dataclass
from fractions import Fraction

from ninefold.envs.general.grading.question import Question

_UNIT_NAMES = (
    "m meter metre, cm centimeter centimetre, mm millimeter millimetre, km kilometer kilometre, nm nanometer, "
    "μm um micrometer micron, mi mile, yd yard, ft foot feet, inch inches, g gram, kg kilogram, mg milligram, "
    "lb pound, oz ounce, L l liter litre, mL ml cc milliliter millilitre, gal gallon, s sec second, ms millisecond, "
    "min minute, h hr hour, day, week wk, month, year yr, dollar usd, cent, euro eur, yen, rupee rs, percent pct, "
    "degree deg, rad radian, celsius centigrade, fahrenheit, K kelvin, N newton, J joule, W watt, V volt, "
    "A amp ampere, C coulomb, F farad, T tesla, H henry, M molar, Hz hertz, Pa pascal, ohm Ω, mol mole, eV, cal "
    "calorie, atm, erg, dB, Wb, AU, pc parsec, ns, ha hectare, ct, pt, qt, kB KB, MB, GB, TB, am, pm, AD CE, BC BCE"
)
"""Commas separate the units. Each has its symbol first, and then its other spellings."""
_SYMBOLS = {word: group.split()[0] for group in _UNIT_NAMES.split(",") for word in group.split()}
_PREFIXED = re.compile(r"[pnμumkMGT](?:[NJWVACFTHM]|Hz|Pa|eV|mol|cal|Wh|Ω|pc)|μ[gsL]")
_SIZES = {
    "length": {"mm": 1, "cm": 10, "m": 1000, "km": 10**6},
    "imperial length": {"inch": 1, "ft": 12, "yd": 36, "mi": 63_360},
    "mass": {"mg": 1, "g": 1000, "kg": 10**6},
    "imperial mass": {"oz": 1, "lb": 16},
    "volume": {"mL": 1, "L": 1000},
    "time": {"s": 1, "min": 60, "h": 3600, "day": 86_400, "week": 604_800},
    "calendar": {"month": 1, "year": 12},
    "money": {"cent": 1, "dollar": 100},
}
_REWRITES = (
    (r"(?:° ?|\bdegrees? )(?:C\b|[Cc]elsius)", " celsius"),
    (r"(?:° ?|\bdegrees? )(?:F\b|[Ff]ahrenheit)", " fahrenheit"),
    (r"°", " degree "),
    (r"%|\bper cent\b", " percent "),
    (r"\\Omega", "Ω"),
    (r"\\mu ?", "μ"),
    (r"\\AA\b|Å", "angstrom"),
    (r"\b[MLR] ?_\{? ?\\odot\}?", "solar"),
    (r"\\frac\{ ([^{}]+)\}\{ ([^{}]+)\}", r"\1/\2"),
    (r"\bmph\b", "mi/h"),
    (r"\b(?:kph|kmph)\b", "km/h"),
    (r"\bin(?=$|\.| ?[\^/])", "inch"),
    (r"\b([ap])\.m\b", r"\1m"),
    (r"(?<=[A-Za-z])-(?=[A-Za-z]{2})|(?<=[a-z]{2})\.(?= )|[(),:;\"?]|(?<=[a-z])!", " "),
)
_TOKEN = re.compile(r"\^ ?[{(]? ?(?P<power>-?\d) ?[})]?|\\cdot|[^\W\d_]+(?:'\w+)?|\S")
_POWER_BEFORE = {"square": 2, "sq": 2, "cubic": 3, "cu": 3}
_POWER_AFTER = {"squared": 2, "cubed": 3}
SMALL_WORDS = frozenset(
    "a an and are as at be but by do each every for from go has he her his if in is it its left me more my no now of "
    "on so that the then to total up us was we were will with altogether remaining".split()
)
"""English words that are neither a unit nor a product of variables."""
FUNCTIONS = frozenset("pi sqrt sin cos tan cot sec csc arcsin arccos arctan sinh cosh tanh log ln exp abs".split())


@dataclass(frozen=True)
class Unit:
    """A product of powers of known units, and any other words that say what is counted."""

    powers: frozenset[tuple[str, int]] = frozenset()
    nouns: frozenset[str] = frozenset()

    def __bool__(self) -> bool:
        return bool(self.powers or self.nouns)

    @property
    def symbol(self) -> str:
        """The symbol of a simple unit, else ""."""
        if len(self.powers) != 1:
            return ""
        ((symbol, power),) = self.powers
        return symbol if power == 1 else ""

    def is_compatible_with(self, other: "Unit") -> bool:
        """Whether the two can be the same unit. One may be left out, but not changed."""
        if not self or not other:
            return True
        if {self.symbol, other.symbol} in ({"degree", "celsius"}, {"degree", "fahrenheit"}):
            return True
        if self.powers or other.powers:
            return self.powers == other.powers
        return self.nouns <= other.nouns or other.nouns <= self.nouns

    def size_in(self, other: "Unit") -> Fraction | None:
        """Return how many of the other unit make one of this, if they measure the same thing."""
        for sizes in _SIZES.values():
            if self.symbol in sizes and other.symbol in sizes:
                return Fraction(sizes[self.symbol], sizes[other.symbol])
        return None


def symbol_of(word: str) -> str | None:
    """Return the symbol of a known unit. Case matters in symbols, where mW is not MW."""
    if _PREFIXED.fullmatch(word):
        return word
    spellings = [word]
    if len(word) > 1:
        spellings.append(word.lower())
    if len(word) > 2:
        spellings.append(word.lower().removesuffix("s"))
    return next((_SYMBOLS[spelling] for spelling in spellings if spelling in _SYMBOLS), None)


def parse_unit(text: str, question: Question) -> Unit | None:
    """Return the unit that starts the text after a number, or None if that text is algebra."""
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    tokens = list(_TOKEN.finditer(text))
    if _is_algebra([token[0] for token in tokens], question):
        return None
    factors: list[tuple[str, int]] = []
    nouns: set[str] = set()
    sign = 1
    power = 1
    for token in tokens:
        word = token[0]
        written_power = int(token["power"] or _POWER_AFTER.get(word, 0))
        symbol = symbol_of(word)
        if written_power:
            if not factors and not nouns:
                return None
            if factors:
                name, exponent = factors[-1]
                factors[-1] = (name, exponent * written_power)
        elif word in ("/", "per"):
            # In "dollars per day" and "pages per hour", the rate only repeats the question.
            if not factors or factors[0][0] in _SIZES["money"]:
                break
            sign = -1
        elif word in _POWER_BEFORE:
            power = _POWER_BEFORE[word]
        elif symbol and not nouns:
            factors.append((symbol, sign * power))
            power = 1
        elif word.lower() in SMALL_WORDS or (factors and word.isalpha()):
            break
        elif word.isalpha():
            nouns.add(word.lower().removesuffix("s"))
    powers: Counter[str] = Counter()
    for name, exponent in dict.fromkeys(factors):
        powers[name] += exponent
    return Unit(frozenset(powers.items()), frozenset(nouns))


def _is_algebra(tokens: list[str], question: Question) -> bool:
    """Whether the tokens after a number are operators and variables, rather than a unit or words."""
    if not tokens:
        return False
    if any(token in "\\+-=<>^_!|[]{}√" for token in tokens) or tokens[0] in ("*", "\\cdot") or tokens[-1] in "*/":
        return True
    words = [token for token in tokens if token.isalpha()]
    if any(word in FUNCTIONS and not symbol_of(word) for word in words):
        return True
    if not words or (words[0] in ("a", "I") and len(words) > 1 and len(words[1]) > 2):
        return False
    first = words[0]
    is_rate = "/" in tokens or any("-" in token for token in tokens)
    if symbol_of(first):
        is_product = len(words) > 1 and len(words[1]) == 1 and first.islower() and len(first) == 1
        return not is_rate and (is_product or (len(first) <= 2 and set(first) <= question.variables))
    if len(first) <= 2:
        return first == "a" or first.lower() not in SMALL_WORDS
    return len(first) == 3 and first not in SMALL_WORDS and set(first) <= question.variables | set("xyz")
