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

_SUFFIXES = (".txt", ".md", ".rst")
_MAX_BYTES = 200 << 20
PASSAGE_CHARACTERS = 700
_SHORT_PARAGRAPH_CHARACTERS = 200
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
"""Chinese and Japanese have no spaces, so each character stands as a word."""
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+")
_WORD_OR_SIGN = re.compile(rf"{_WORD.pattern}|[+#$€£%]")


class Passage(NamedTuple):
    """A piece of a document, with the document's title."""

    title: str
    text: str


class Corpus:
    """Passages, with a BM25 index over them."""

    def __init__(self, passages: Sequence[Passage]) -> None:
        import bm25s

        self.passages = passages
        self._index = bm25s.BM25()
        # A title counts twice, so that a subject's own page comes before those that mention it.
        self._index.index([2 * split_words(title) + split_words(text) for title, text in passages], show_progress=False)

    def rank(self, query: str, count: int) -> list[int]:
        """Return the indices of the `count` best passages that share a word with the query. Ties go to the earlier."""
        word_ids = self._index.get_tokens_ids(split_words(query))
        if not word_ids:
            return []
        scores = self._index.get_scores_from_ids(word_ids)
        matching = np.flatnonzero(scores)
        best_first = matching[np.argsort(-scores[matching], kind="stable")]
        return list(map(int, best_first[:count]))

    def search(self, query: str, count: int) -> list[Passage]:
        """Return the passages that `rank` picks."""
        return [self.passages[index] for index in self.rank(query, count)]


def split_words(text: str) -> list[str]:
    """Split a text into words, in lower case."""
    return _WORD.findall(text.casefold())


def has_phrase(text: str, phrase: str) -> bool:
    """Whether a text has a phrase as whole words, whatever the case and punctuation. Signs, as in `C++`, count."""
    text = " ".join(_WORD_OR_SIGN.findall(text.casefold()))
    phrase = " ".join(_WORD_OR_SIGN.findall(phrase.casefold()))
    return bool(phrase) and f" {phrase} " in f" {text} "


def document_paths(folder: Path) -> list[Path]:
    """Return the text files under a folder, in order, less the hidden ones."""
    files = [path for path in sorted(folder.rglob("*")) if path.suffix.lower() in _SUFFIXES and path.is_file()]
    return [path for path in files if not any(part.startswith(".") for part in path.relative_to(folder).parts)]


@functools.lru_cache(maxsize=8)
def read_corpus(folder: Path) -> Corpus:
    """Read and index a folder of documents. A passage's title is its file's path, without the suffix."""
    if sum(path.stat().st_size for path in document_paths(folder)) > _MAX_BYTES:
        raise InputError(f"{folder}: a corpus holds at most {_MAX_BYTES >> 20} MB")
    passages = [
        Passage(path.relative_to(folder).with_suffix("").as_posix(), text)
        for path in document_paths(folder)
        for text in _split_into_passages(read_text(path))
    ]
    if not any(split_words(passage.text) for passage in passages):
        raise InputError(f"{folder}: a corpus is a folder with text in {', '.join(_SUFFIXES)} files")
    return Corpus(passages)


def _split_into_passages(document: str) -> Iterator[str]:
    """Split at paragraphs, and long ones at sentences. A heading or a short paragraph stays with what follows."""
    passage = ""
    for paragraph in re.split(r"\n\s*\n", document):
        for sentence in re.split(r"(?<=[.!?]) ", " ".join(paragraph.split())):
            for piece in textwrap.wrap(sentence, PASSAGE_CHARACTERS, break_on_hyphens=False):
                if passage and len(passage) + len(piece) >= PASSAGE_CHARACTERS:
                    yield passage
                    passage = ""
                passage = f"{passage} {piece}".lstrip()
        if len(passage) >= _SHORT_PARAGRAPH_CHARACTERS:
            yield passage
            passage = ""
    if passage:
        yield passage
