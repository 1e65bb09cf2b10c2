"""Documents cut into passages, and BM25 search over them."""

import functools
import re
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ninefold.core.errors import InputError
from ninefold.data.reading.text import read_text

SUFFIXES = (".txt", ".md", ".rst")
MAX_BYTES = 200 << 20
PASSAGE_CHARACTERS = 700
_SHORT_PARAGRAPH = 200
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
"""Chinese and Japanese have no spaces, so each character stands as a word."""
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+")
_WORD_OR_SIGN = re.compile(rf"{_WORD.pattern}|[+#$€£%]")


class Passage(NamedTuple):
    title: str
    text: str


class Corpus:
    def __init__(self, passages: Sequence[Passage]) -> None:
        import bm25s

        self.passages, self._index = passages, bm25s.BM25()
        # A title counts twice, so that a subject's own page comes before those that mention it.
        self._index.index([2 * words(title) + words(text) for title, text in passages], show_progress=False)

    def rank(self, query: str, count: int) -> list[int]:
        """The numbers of the best passages that share a word with the query. Ties go to the earlier."""
        if not (known := self._index.get_tokens_ids(words(query))):
            return []
        scores = self._index.get_scores_from_ids(known)
        found = np.flatnonzero(scores)
        return list(map(int, found[np.argsort(-scores[found], kind="stable")[:count]]))

    def search(self, query: str, count: int) -> list[Passage]:
        return [self.passages[number] for number in self.rank(query, count)]


def words(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


def has_phrase(text: str, phrase: str) -> bool:
    """As whole words, whatever the case and punctuation. Signs such as those in `C++` and `$5` count."""
    whole, part = (" ".join(_WORD_OR_SIGN.findall(each.casefold())) for each in (text, phrase))
    return bool(part) and f" {part} " in f" {whole} "


def documents(folder: Path) -> list[Path]:
    files = [path for path in sorted(folder.rglob("*")) if path.suffix.lower() in SUFFIXES and path.is_file()]
    return [path for path in files if not any(part.startswith(".") for part in path.relative_to(folder).parts)]


@functools.lru_cache(maxsize=8)
def read_corpus(folder: Path) -> Corpus:
    if sum(path.stat().st_size for path in documents(folder)) > MAX_BYTES:
        raise InputError(f"{folder}: a corpus holds at most {MAX_BYTES >> 20} MB")
    passages = [
        Passage(path.relative_to(folder).with_suffix("").as_posix(), text)
        for path in documents(folder)
        for text in _cut(read_text(path))
    ]
    if not any(words(passage.text) for passage in passages):
        raise InputError(f"{folder}: a corpus is a folder with text in {', '.join(SUFFIXES)} files")
    return Corpus(passages)


def _cut(document: str) -> Iterator[str]:
    """At paragraphs, and within long ones at sentences. A heading or a short paragraph stays with what follows."""
    held = ""
    for paragraph in re.split(r"\n\s*\n", document):
        for sentence in re.split(r"(?<=[.!?]) ", " ".join(paragraph.split())):
            for piece in textwrap.wrap(sentence, PASSAGE_CHARACTERS, break_on_hyphens=False):
                if held and len(held) + len(piece) >= PASSAGE_CHARACTERS:
                    yield held
                    held = ""
                held = f"{held} {piece}".lstrip()
        if len(held) >= _SHORT_PARAGRAPH:
            yield held
            held = ""
    if held:
        yield held
