"""Numbers as people write them: with separators, currency, fractions and units, in text or in LaTeX."""

import re
from fractions import Fraction
from typing import NamedTuple

_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_SPELLINGS = (
    "m meter metre, cm centimeter centimetre, mm millimeter millimetre, km kilometer kilometre, mi mile, yd yard, "
    "ft foot feet, in inch inches, g gram, kg kilogram, lb pound, oz ounce, l liter litre, ml milliliter millilitre, "
    "s sec second, min minute, h hr hour, dollar usd, square sq"
)
_UNITS = {word: words.split()[0] for words in _SPELLINGS.split(",") for word in words.split()}
_UNIT = re.compile(r"(?:(?:square|cubic) )?\w+(?: per \w+)?")
_NUMBER = re.compile(
    r"(?P<sign>-?)(?:(?:(?P<whole>\d+) )?(?P<over>\d+) ?/ ?(?P<under>0*[1-9]\d*)(?![.,]?\d)"
    r"|(?P<plain>(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<!\w)\.\d+)(?:e[-+]?\d{1,3}\b)?))"
    rf"(?: (?P<scale>{'|'.join(_SCALES)})\b)?"
)
_PLAINER = [
    (re.compile(pattern), plain)
    for pattern, plain in (
        (r"[\u2212\u2013]|\b(?:negative|minus) (?=\d)", "-"),
        (r"(?<![\w)])\*\*([^*]*)\*\*", r"\1"),
        (r"^\W?[a-z] ?= ?", ""),
        (r"\\(?:text\w*|math(?:rm|bf)|mbox)\{([^{}]*)\}", r" \1"),
        (r"(?<=\d)(?:\{,\}|,?\\[,!]|[\xa0\u2009\u202f])(?=\d{3})", ","),
        (r"(?<![\d}])\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1/\2"),
        (r"\\?[$€£¥₹]|\\[()\[\]]|\*\*(?![\d(])|^\*\*|\^\{?\\circ\}?|°", ""),
        (r"\\?%", " percent"),
        (r"\\[,; ]|~", " "),
        (r"(?<=\d)(?=(?:[mgslh]|[cmk]m|[km]g|ml|lbs?|oz|ft|in|hrs?|mins?|[km]ph|st|[nr]d|th|[a-z]{4,})\b)", " "),
        (r"\b([cmk]?m|ft|in)(?:\^\{?2\}?|²)", r"square \1"),
        (r"\b([cmk]?m|ft|in)(?:\^\{?3\}?|³)", r"cubic \1"),
        (r"(?<=[a-z])/(?=[a-z])", " per "),
        (r"\(([a-z ]{2,})\)|!$(?<!\d!)", r" \1"),
        (r"\s+", " "),
        (r"(?<=\b\w) - (?=\w\b)", "-"),
    )
]
MATHS = re.compile(r"[\\^/+*()\[\]{}<>!π√²³±]|\d[a-z]|[\d)]-[a-z]\b|\b[a-z]-\w\b|\b(?:pi|sqrt|squared)\b")
_DOUBT = re.compile(r"\bor\b|(?:\b(?:not|than|least|most|over|under|between)|n't) -?\d")


class Quantity(NamedTuple):
    value: Fraction
    unit: str
    """Under one spelling."""
    bare: bool
    """Whether it starts with the number, and only a few words follow."""
    rounded: bool
    """Whether it has so many decimals that it was a float."""

    def equals(self, other: "Quantity") -> bool:
        """A unit may be left out, but not changed."""
        short, long = sorted((self, other), key=lambda quantity: len(quantity.unit))
        if (short.unit, long.unit) == ("", "percent") and short.value * 100 == long.value:
            return True
        slack = abs(other.value) / 10**6 if other.rounded else 0
        return abs(self.value - other.value) <= slack and f"{long.unit} ".startswith(f"{short.unit} ".lstrip())


def plainer(text: str) -> str:
    text = text.casefold()
    for pattern, plain in _PLAINER:
        text = pattern.sub(plain, text)
    return text.lstrip().rstrip(" .")


def _is_arithmetic(text: str) -> bool:
    """Whether plain text holds more maths than its numbers."""
    return bool(MATHS.search(_NUMBER.sub("0", text)))


def quantity(text: str) -> Quantity | None:
    """The one number that plain text commits to. Words around it are fine. A second number is a hedge."""
    found = list(_NUMBER.finditer(text))
    if len(values := set(map(_value, found))) != 1 or _DOUBT.search(text) or _is_arithmetic(text):
        return None
    words = re.findall(r"[^\W\d]+", text[found[-1].end() :])
    singular = (_UNITS.get(word) or _UNITS.get(stem := word.removesuffix("s"), stem) for word in words)
    unit, bare = _UNIT.match(" ".join(singular)), found[-1].start() == 0 and len(words) <= 3
    return Quantity(values.pop(), unit[0] if unit else "", bare, bool(re.search(r"\.\d{7}", found[-1][0])))


def _value(number: re.Match[str]) -> Fraction:
    if number["plain"]:
        size = Fraction(number["plain"].replace(",", ""))
    else:
        size = int(number["whole"] or 0) + Fraction(int(number["over"]), int(number["under"]))
    return (-size if number["sign"] else size) * _SCALES.get(number["scale"], 1)
