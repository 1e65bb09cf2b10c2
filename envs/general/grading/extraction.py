"""Where a reply gives its answer: in a box, in `<answer>` tags, after a marker, or in its last sentence.

Replies can be long and hostile, so everything here takes linear time.
"""

import re
from dataclasses import dataclass

_WINDOW = 1000
"""How many characters are read on either side of a box or marker. It is more than an answer may have."""
_MAX_MARKERS = 64
_BOX = re.compile(r"\\(?:boxed|fbox) ?\{")
_BLANK_BOX = re.compile(r"\\[hv]?phantom.*|(?:\\q?quad|\\square|\\[,; ]|[\s?_~])*")
_TAGS = re.compile(r"<answer>((?:(?!</?answer>).)*)</answer>", re.IGNORECASE | re.DOTALL)
_MENTIONED_MARKER = r"(?<=[a-z] `)(?<!\bso `)(?<!final `)answer:`|answer:\W{0,3} and the answer\b"
"""A marker that a sentence only mentions, as the prompt's instruction does."""
_WRAPPED_MARKER = re.compile(
    rf"""(?<!\w)([`*_"'])(?<!\*\*)(?!{_MENTIONED_MARKER})"""
    rf"((?:final )?answer:(?:(?=\1)|.{{1,{_WINDOW}}}?(?=\1(?![\w*]))))\1",
    re.IGNORECASE,
)
"""`Answer:`, or it and its answer, inside backticks, emphasis or quotes."""
_ANSWER_MARKER = re.compile(rf"(?!{_MENTIONED_MARKER})\banswer(?: is\b:?|\**:)|\banswers(?: are\b:?|:)", re.IGNORECASE)
_HEADING = r"^#+ \**(?!(?:final )?answer)(?:(?:step|part) \d|(?-i:\d+\. [A-Z]|[A-Z][a-z][^\d\n]*$)).*\n\s*\S"
"""A Markdown title with text below it."""
_MARKER = re.compile(rf"(?<!#)(?!{_HEADING})####|^[ \t]*A:|{_ANSWER_MARKER.pattern}", re.IGNORECASE | re.MULTILINE)
_BEFORE_ANSWER = re.compile(
    r"(?:\s|\*{2,}|\*(?=\s*\S)(?![^\n*]*\w\*(?!\*))|\\\[|\$\$|```\w*\n|(?i:(?:final )?answer)[ *]*(?=\n))*"
)
"""The markup that may stand between a marker and its answer."""
_INTERMEDIATE = re.compile(r"\b(?:step \d+(?:'s)?|sub|intermediate|interim|partial)\W{0,3}$", re.IGNORECASE)
_LINE = re.compile(r".*(?:\n\W{0,4}(?i:or)\b.*)?")
"""The rest of a line, and the next one too if that starts with "or"."""
_NOT_AFTER_ABBREVIATION = r"(?<!\b[A-Z]\.)(?<!\b(?:St|Dr|Mr|Ms|Mt)\.)(?<!\bMrs\.)(?<!\bi\.e\.)"
_SENTENCE_BREAK = re.compile(rf"\n|(?<=[.!?]){_NOT_AFTER_ABBREVIATION} +")
_DELIMITER_LINE = re.compile(r"\\[\[\]]|\$\$|```")
_LEADS_TO_BOX = re.compile(r"(?:\\text\{ ?)?\b(or|not)[\s$\\(\[}]*$")
_FOLLOWS_BOX = re.compile(
    r"[\s$\\),(.\]]*(?:text\{ ?or ?\}|(?i:or|maybe|possibly|but it (?:could|might|may) (?:also )?be)\b)(.*)"
)
_CLAUSE_START = re.compile(r"\b(?:is|are|be|either)\b|[=:]|\\boxed")


@dataclass(frozen=True)
class Box:
    """A `\\boxed{}` that is not blank, with the text on either side of it as far as the next box."""

    text: str
    before: str
    after: str

    def with_alternatives(self) -> str:
        """Return the text together with any "not", "3 or" or "or 4" that stands just outside the box."""
        statement = self.text
        lead = _LEADS_TO_BOX.search(self.before[-20:])
        if lead and lead[1] == "not":
            statement = f"not {statement}"
        elif lead:
            clause = sentences(self.before.removesuffix(lead[0]))[-1:]
            alternative = _CLAUSE_START.split("".join(clause))[-1].strip(" ,(")
            if any(map(str.isalnum, alternative)):
                statement = f"{alternative} or {statement}"
        follower = _FOLLOWS_BOX.match(self.after)
        if follower:
            alternative = "".join(sentences(follower[1])[:1])
            statement = f"{statement} or {alternative}"
        return statement


@dataclass(frozen=True)
class AnswerMarker:
    """An `Answer:`, "the answer is", `####` or `A:`, with what follows it."""

    name: str
    line: str
    later_lines: list[str]
    is_intermediate: bool
    """Whether it marks a result on the way, as "Step 1 answer:" does."""

    @property
    def statement(self) -> str:
        """The line as far as the next marker."""
        return _MARKER.split(self.line)[0].strip()


def without_thinking(text: str) -> str:
    """Return what follows the thinking. Thinking that is never closed runs to the end."""
    return text.rpartition("</think>")[2].partition("<think>")[0]


def extract(reply: str, *, marked_only: bool = False) -> str | None:
    """Return the last box, else the last `<answer>`, else the line after the last marker, else the last sentence."""
    reply = without_thinking(reply)
    marked = [box.text for box in boxes(reply)] or tagged_answers(reply) or [marker.line for marker in markers(reply)]
    if marked:
        return marked[-1] or None
    if marked_only:
        return None
    return "".join(sentences(reply)[-1:]) or None


def extract_blocks(reply: str) -> list[str]:
    """Return every marked answer in full, for answers that may take several lines. The last is the one that counts."""
    return (
        [box.text for box in boxes(reply)] or tagged_answers(reply) or _ANSWER_MARKER.split(_unwrap_markers(reply))[1:]
    )


def boxes(reply: str) -> list[Box]:
    """Return the boxes in order. Of nested boxes only the innermost counts."""
    pieces = _BOX.split(reply)
    found = []
    before = pieces[0]
    for piece in pieces[1:]:
        end = _closing_brace(piece)
        if end is None:
            continue
        text = piece[:end].strip()
        after = piece[end + 1 :]
        if not _BLANK_BOX.fullmatch(text):
            found.append(Box(text, before[-_WINDOW:], after[:_WINDOW]))
        before = after
    return found


def tagged_answers(reply: str) -> list[str]:
    """Return the text of each `<answer>` element, less any marker inside it."""
    return [_ANSWER_MARKER.split(_unwrap_markers(text))[-1].strip() for text in _TAGS.findall(reply)]


def markers(reply: str) -> list[AnswerMarker]:
    """Return the last few markers in order."""
    reply = _unwrap_markers(reply)
    found = []
    for match in list(_MARKER.finditer(reply))[-_MAX_MARKERS:]:
        rest = _BEFORE_ANSWER.sub("", reply[match.end() : match.end() + _WINDOW], count=1)
        line = _LINE.findall(rest)[0]
        name = match[0].strip(" \t*:").casefold()
        is_intermediate = bool(_INTERMEDIATE.search(reply[max(0, match.start() - 20) : match.start()]))
        answer_line = line.strip().removesuffix("**").strip()
        later_lines = sentences(rest[len(line) :])
        found.append(AnswerMarker(name, answer_line, later_lines, is_intermediate))
    return found


def sentences(text: str) -> list[str]:
    """Split text at line breaks and full stops, and drop lines that only open or close a display."""
    pieces = (piece.strip() for piece in _SENTENCE_BREAK.split(text))
    return [piece for piece in pieces if piece and not _DELIMITER_LINE.fullmatch(piece)]


def _unwrap_markers(reply: str) -> str:
    """Return a reply without the backticks, emphasis or quotes round `Answer:`, or round it and its answer."""
    return _WRAPPED_MARKER.sub(r"\2", reply)


def _closing_brace(text: str) -> int | None:
    """Return the index of the brace that closes one opened just before the text."""
    depth = 1
    for brace in re.finditer(r"[{}]", text):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return brace.start()
    return None
