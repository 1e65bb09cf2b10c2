"""Normalising the many ways to typeset an answer, and splitting an answer into its parts."""

import functools
import re

_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺", "0123456789-+")
_SUBSCRIPTS = str.maketrans("₀₁₂₃₄₅₆₇₈₉", "0123456789")
_CHARACTERS = str.maketrans(
    {
        "\N{MINUS SIGN}": "-",
        "\N{EN DASH}": "-",
        "\N{LEFT SINGLE QUOTATION MARK}": "'",
        "\N{RIGHT SINGLE QUOTATION MARK}": "'",
        "\N{MULTIPLICATION SIGN}": r" \times ",
        "\N{UNION}": r" \cup ",
        "\N{MICRO SIGN}": "μ",
        "“": '"',
        "”": '"',
        "·": r" \cdot ",
        "⋅": r" \cdot ",
        "÷": r" \div ",
        "±": r" \pm ",
        "≤": r" \le ",
        "≥": r" \ge ",
        "≠": r" \ne ",
        "∞": r"\infty ",
        "π": r"\pi ",
        "½": r"\frac{1}{2}",
        "¼": r"\frac{1}{4}",
        "¾": r"\frac{3}{4}",
    }
)
TEXT_COMMAND = re.compile(r"\\(?:text(?:bf|it|rm|tt|normal)?|math(?:rm|bf|it)|mbox|ce) ?\{((?:[^{}]|\{[^{}]*\})*)\}")
_REWRITES = {
    "a list of formulas": (r"\$ ?, ?\$", ", "),
    "a thousands separator": (r"(?<=\d)(?:\{,\}|,?\\[,!] ?|[\xa0\u2009\u202f])(?=\d{3}(?!\d))", ","),
    "a LaTeX space": (r"(?<!\\)\\[,;:! ]|\\q?quad|~", " "),
    "a price": (r"\\\$", "$"),
    "a maths delimiter": (r"(?<!\\)\\[()\[\]]|\$\$|\\(?:left|right|displaystyle|rm)(?![a-z])", ""),
    "a fraction": (r"\\[dtc]frac", r"\\frac"),
    "a fraction without braces": (r"\\frac ?(?:(\d)|\{(\d+)\}) ?(?:(\d)|\{(\d+)\})", r"\\frac{\1\2}{\3\4}"),
    "a root": (r"√ ?(?:(\d+|[a-z])|\(([^()]*)\))", r"\\sqrt{\1\2}"),
    "degrees": (r" ?\^ ?(?:\\circ|\{ ?\\circ ?\})|\\degree", "°"),
    "an arrow": (r"→|\\(?:long)?rightarrow", "->"),
    "the empty set": (r"∅|\\varnothing", r"\\emptyset"),
    "a bullet": (r"^[*•] ", ""),
    "a percentage": (r"\\%", "%"),
    "an approximation": (r"\\approx", "≈"),
    "bold": (r"(?<![\w)])\*\*([^*]*)\*\*|^\*\*|\*\*(?![\w( -])|(?<=[A-Za-z]{2})\*\*(?= )", r"\1"),
    "white space": (r"\s+", " "),
}
"""Patterns and their replacements, which are applied in order. The keys only say what each is for."""
_ENCLOSED = re.compile(r"""(["'`*_])(?P<inside>(?:(?!\1).)+)\1|\$(?P<maths>[^$]+)\$""")
_DOLLAR_WITHOUT_AMOUNT = re.compile(r"\$(?! ?-?\.?\d)")
_OR = re.compile(r",? \(?(?:[Oo]r|i\.e\.|that is|which is)\b,?\.? ?|,? i\.e\.,? ")
_PARENTHETICAL = re.compile(r"(.*[^-+*/=, ]) \(([^()]+)\)")
_EQUALS = re.compile(r"(?<![<>!=])=(?!=)|≈")
_ITEM_BREAK = re.compile(r"[,;] ?(?:and |or )?| and | or | & ")
_THOUSANDS = re.compile(r"(?<![\d,.])\d{1,3}(?:,\d{3})+(?!,?\d)")


@functools.lru_cache(maxsize=1024)
def normalize(text: str) -> str:
    """Return an answer without its typesetting: delimiters, `\\text`, bold, quotes and the closing full stop."""
    text = re.sub(r"[⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺]+", lambda raised: f"^{{{raised[0].translate(_SUPERSCRIPTS)}}}", text)
    text = re.sub(r"[₀-₉]+", lambda lowered: f"_{{{lowered[0].translate(_SUBSCRIPTS)}}}", text)
    text = TEXT_COMMAND.sub(r" \1", text.translate(_CHARACTERS))
    is_price = "\\$" in text or text.count("$") == 1
    for pattern, replacement in _REWRITES.values():
        text = re.sub(pattern, replacement, text)
    text = strip_quotes(text)
    if is_price:
        return _DOLLAR_WITHOUT_AMOUNT.sub("", text)
    return strip_quotes(text.replace("$", ""))


def strip_quotes(text: str) -> str:
    """Return text without the quotes, emphasis or dollar signs round it, or a closing full stop."""
    text = text.strip().rstrip(" .")
    enclosed = _ENCLOSED.fullmatch(text)
    return strip_quotes(enclosed["inside"] or enclosed["maths"]) if enclosed else text


def compact(text: str) -> str:
    """Return normalised text without spaces or braces, so that copies of one expression are equal."""
    return re.sub(r"[\s{}]", "", re.sub(r"\\cdot|\\times", "*", text))


def alternative_forms(text: str) -> list[str]:
    """Split "3/4, or 0.75" and "3/4 (0.75)" into the forms in which they give an answer."""
    found: list[str] = []
    for form in _OR.split(text):
        if form.count(")") > form.count("(") and "[" not in form:
            form = form.removesuffix(")")
        parenthetical = _PARENTHETICAL.fullmatch(form)
        found += parenthetical.groups() if parenthetical else [form]
    return [strip_quotes(form) for form in found if form.strip()]


def sides(text: str) -> list[str]:
    """Split a chain of `=` and `≈`."""
    return [side.strip() for side in _split_outside_brackets(text, _EQUALS)]


def items(text: str, *, thousands: bool = True) -> list[str]:
    """Split a list. `\\pm` makes two items. With `thousands`, the comma in 1,200 is no separator."""
    if thousands:
        text = _THOUSANDS.sub(lambda number: number[0].replace(",", ""), text)
    found = []
    for item in _split_outside_brackets(text, _ITEM_BREAK):
        if item.count("\\pm") == 1:
            plus = re.sub(r"(^|=) ?\+ ?", r"\1", item.strip().replace("\\pm", "+"))
            found += [plus, re.sub(r"\\pm ?", "-", item)]
        else:
            found.append(item)
    return [strip_quotes(item) for item in found]


def split_brackets(text: str) -> tuple[str, str]:
    """Return the brackets that enclose the whole text, such as `[)`, or none; and what is inside."""
    match = re.fullmatch(r"(\\?\{|[(\[]|\\langle)(.*?)(\\?\}|[)\]]|\\rangle)", text)
    if not match or min(_bracket_depths(match[2]), default=0) < 0:
        return "", text
    return (match[1] + match[3]).replace("\\", ""), match[2].strip()


def _split_outside_brackets(text: str, separator: re.Pattern[str]) -> list[str]:
    depths = _bracket_depths(text)
    pieces = []
    start = 0
    for match in separator.finditer(text):
        if depths[match.start()] <= 0:
            pieces.append(text[start : match.start()])
            start = match.end()
    return [*pieces, text[start:]]


def _bracket_depths(text: str) -> list[int]:
    """Return how many brackets are open at each character."""
    depths = []
    depth = 0
    for character in text:
        if character in "([{":
            depth += 1
        elif character in ")]}":
            depth -= 1
        depths.append(depth)
    return depths
