"""Numbers as people write them: with separators, currency, fractions, powers of ten and units, in text or LaTeX."""

import functools
import math
import re
from dataclasses import dataclass
from fractions import Fraction

from ninefold.envs.general.grading.question import Question
from ninefold.envs.general.grading.units import FUNCTIONS, Unit, parse_unit, symbol_of

_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_CURRENCIES = {"$": "dollar", "€": "euro", "£": "pound", "¥": "yen", "₹": "rupee"}
_ONES = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen"
).split()
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety".split()
_NUMBER_WORDS = {word: value for value, word in enumerate(_ONES)} | {
    word: 10 * tens for tens, word in enumerate(_TENS, start=2)
}
_NUMBER_IN_WORDS = rf"(?:(?:{'|'.join(_TENS)})[- ](?:{'|'.join(_ONES[1:10])})|{'|'.join(_NUMBER_WORDS)})\b"
_EXPONENT = r"10 ?(?:\^|\*\*) ?[{(]? ?([-+]?\d{1,3})(?![\d.]) ?[})]?"
_REWRITES = {
    "a sign in words": (r"(?i)(?<!\d )\b(?:negative|minus) (?=\d)", "-"),
    "a sign apart from its number": (r"^(?:(-)|\+) ?(?=[\d.\\])", r"\1"),
    "a mixed number": (r"(\d) ?\\frac\{(\d+)\}\{(\d+)\}", r"\1 \2/\3"),
    "a fraction": (r"(?<![\w}])\\frac\{ ?(-?\d+) ?\}\{ ?(\d+) ?\}", r"\1/\2"),
    "a half": (r"(?<=\d) and (?:a|one)[- ]half\b", " 1/2"),
    "scientific notation": (rf"(?<=\d) ?(?:\\times|\\cdot|[*xX]) ?{_EXPONENT}", r"e\1"),
    "thousands set apart by a space": (r"(?<=\d) (?=000\b)|^(\d{1,3}) (?=\d{3}$)", r"\1,"),
    "a hyphen before a unit": (r"(?<=\d)-(?=[a-z]{4})", " "),
    "an ordinal": (r"(?<=\d)(?:\^\{? ?)?(?:st|nd|rd|th)\b\}?", ""),
}
"""Patterns and their replacements, which are applied in order. The keys only say what each is for."""
_NUMBER = re.compile(
    r"(?P<sign>-?)(?:(?:(?P<whole>\d+) )?(?P<over>\d+) ?/ ?(?P<under>0*[1-9]\d*)(?![.,]?\d)"
    r"|(?P<lead>\d{0,20}\.(?P<fixed>\d*))\\(?:overline|bar) ?\{?(?P<repeating>\d+)\}?"
    r"|(?P<digits>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.(?P<decimals>\d+))?|(?<!\w)\.(?P<only_decimals>\d+))"
    r"(?:e(?P<exponent>[-+]?\d{1,3})(?!\d))?)"
    rf"(?P<scales>(?: (?:{'|'.join(_SCALES)})\b)*)",
    re.IGNORECASE,
)
HEDGE_WORDS = re.compile(
    r"\b(?:or|either|except)\b|\bat (?:least|most)$"
    r"|(?:\b(?:than|least|most|over|under|above|below|between|up to)|(?:not|never|n't)(?: \w+){0,2}) [-\d\\(]",
    re.IGNORECASE,
)
"""Words by which a sentence denies, bounds or offers a choice of its value."""
_ARITHMETIC_IN_WORDS = re.compile(
    r"\b(?:twice|double|half(?: of)?|root of|factorial of) -?\d"
    r"|\d (?:factorial|halves|half|thirds|fourths|fifths|tenths|hundreds|thousands|millions|and an? \w+(?:th|rd|er))\b"
    rf"|\d,? (?:plus|minus|times|to|and|over|\w+ by) {_NUMBER_IN_WORDS}"
    r"|\d (?:plus|minus|times|x|over|choose|\w+ by) \d",
    re.IGNORECASE,
)
_MATHS_BEFORE = re.compile(
    r"[\\^/+*\[\]{}<>=_|√]|[A-Za-z]\($|\b[A-Za-z] ?- ?$|\b[A-Za-z]$|\d ?-|\d[A-Za-z]{1,2}(?![a-z])"
)
_FLOAT_DECIMALS = 7
"""A number with this many decimals was printed from a float."""


@dataclass(frozen=True)
class Quantity:
    """A number with its unit, and how it was written."""

    value: Fraction
    unit: Unit
    written: str
    """The number alone."""
    is_bare: bool
    """Whether the text starts with the number, and only a few words follow."""
    fraction: tuple[int, int] | None
    """The numerator and the denominator, if it is written as a fraction."""
    decimals: int
    """How many digits follow the point."""
    last_place: Fraction
    """The value of a 1 in the last digit."""

    @property
    def is_float(self) -> bool:
        return self.decimals >= _FLOAT_DECIMALS

    @property
    def is_reducible(self) -> bool:
        """Whether it is a fraction that is not in lowest terms."""
        return self.fraction is not None and (math.gcd(*self.fraction) > 1 or self.fraction[1] == 1)

    def equals(self, expected: "Quantity") -> bool:
        """Whether this is the expected value. 50% is both 50 and 0.5."""
        for percentage, other in ((self, expected), (expected, self)):
            if percentage.unit.symbol == "percent" and not other.unit and percentage.value == 100 * other.value:
                return True
        is_inexact = expected.is_float or (self.is_float and expected.fraction is not None)
        tolerance = abs(expected.value) / 10**6 if is_inexact else 0
        return abs(self.value - expected.value) <= tolerance and self.unit.is_compatible_with(expected.unit)

    def is_rounding_of(self, value: Fraction) -> bool:
        """Whether `value`, rounded to this number's last digit, gives this number."""
        if self.unit.symbol == "percent" and abs(self.value - 100 * value) <= self.last_place / 2:
            return True
        return self.fraction is None and abs(self.value - value) <= self.last_place / 2


@functools.lru_cache(maxsize=1024)
def parse_quantity(text: str, question: Question) -> Quantity | None:
    """Return the one number that normalised text states. Words round it are fine, but not a second number or a sum."""
    text, currency = _without_currency(text)
    text = _words_to_digits(text)
    for pattern, replacement in _REWRITES.values():
        text = re.sub(pattern, replacement, text)
    numbers = list(_NUMBER.finditer(_without_unit_powers(text)))
    values = {_value(number) for number in numbers}
    if len(values) != 1 or HEDGE_WORDS.search(text) or _ARITHMETIC_IN_WORDS.search(text):
        return None
    number = numbers[-1]
    before = text[: number.start()]
    after = text[number.end() :]
    is_subtracted = number["sign"] and re.search(r"\d ?$", before)
    if _follows_maths(before) or is_subtracted or _changes_number(after, _value(number)):
        return None
    unit = parse_unit(after, question)
    if unit is None:
        return None
    if currency:
        unit = Unit(frozenset({(symbol_of(currency) or currency, 1)}))
    decimals = len(number["decimals"] or number["only_decimals"] or "")
    return Quantity(
        value=_value(number),
        unit=unit,
        written=number[0],
        is_bare=not before and len(re.findall(r"[^\W\d]{2,}", after)) <= 4,
        fraction=(int(number["over"]), int(number["under"])) if number["over"] else None,
        decimals=decimals,
        last_place=Fraction(10) ** (int(number["exponent"] or 0) - decimals),
    )


def power_of_ten_as_float(text: str) -> str:
    """Write a leading `10^{8}` as `1e8`."""
    return re.sub(rf"^(-?){_EXPONENT}", r"\g<1>1e\2", text)


def _without_currency(text: str) -> tuple[str, str]:
    """Return the text without currency signs, and the name of its currency or ""."""
    currency = next((name for sign, name in _CURRENCIES.items() if sign in text), "")
    return re.sub(f"[{''.join(_CURRENCIES)}] ?", "", text), currency


def _words_to_digits(text: str) -> str:
    """Write "twenty-one" or "three pens" in digits. In a longer sentence, "one" is seldom the answer."""
    match = re.fullmatch(rf"((?i:{_NUMBER_IN_WORDS}))( [a-z]+)?", text)
    return f"{_value_of_words(match[1])}{match[2] or ''}" if match else text


def _value_of_words(words: str) -> int:
    return sum(_NUMBER_WORDS.get(word, 0) for word in re.split(r"[- ]", words.casefold()))


def _without_unit_powers(text: str) -> str:
    """Blank out the 2 of `m/s^2`, which is no second number. Every other character keeps its place."""
    return re.sub(r"(?<=[A-Za-z]) ?\^ ?[{(]? ?-?\d(?!\d)", lambda power: " " * len(power[0]), text)


def _follows_maths(before: str) -> bool:
    return bool(_MATHS_BEFORE.search(before)) or not FUNCTIONS.isdisjoint(re.findall(r"[a-z]+", before))


def _changes_number(after: str, value: Fraction) -> bool:
    """Whether what follows makes it another number, as in `5M`, `2xyz` and "18, nineteen"."""
    attached = re.match(r"[A-Za-z]{1,3}\b", after)
    if attached and (attached[0] in "MT" or not symbol_of(attached[0])):
        return True
    spelled = re.match(rf",? \(?({_NUMBER_IN_WORDS})\)?$", after, re.IGNORECASE)
    return spelled is not None and _value_of_words(spelled[1]) != value


def _value(number: re.Match[str]) -> Fraction:
    if number["digits"]:
        magnitude = Fraction(number["digits"].replace(",", "")) * Fraction(10) ** int(number["exponent"] or 0)
    elif number["repeating"]:
        period = Fraction(int(number["repeating"]), 10 ** len(number["repeating"]) - 1)
        magnitude = Fraction(number["lead"] + "0") + period / 10 ** len(number["fixed"])
    else:
        magnitude = int(number["whole"] or 0) + Fraction(int(number["over"]), int(number["under"]))
    magnitude *= math.prod(_SCALES.get(scale, 1) for scale in number["scales"].casefold().split())
    return -magnitude if number["sign"] else magnitude
