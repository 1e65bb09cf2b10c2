"""Long texts of shuffled documents, with questions that take facts from all over them.

Each document names one person's mentor, among sentences that say nothing. A question follows a chain of mentors.
Other people's mentors are drawn independently, so a missing fact cannot be worked out from the rest.
"""

import itertools
import random
import re
from typing import NamedTuple

NAMES = tuple(
    (start + end).title()
    for start, end in itertools.product(
        "al bre cor dun el fen gar hol is kel lor mar nor os pel tam".split(), "an by cot den ia mir on wick".split()
    )
)
_FILLER = (
    "baker carter cooper dyer fisher glazier joiner mason miller potter roper saddler smith tanner tiler weaver",
    "bought carried counted found lost mended moved ordered packed painted returned sold sorted stored washed weighed",
    "barrels baskets bells boots candles chairs crates jars kettles ladders lamps nets pails ropes sacks wheels",
    "spring summer autumn winter",
)
_FILLER_CHOICES = [words.split() for words in _FILLER]
_SENTENCE_WORDS = 6
"""Both a fact and a sentence of filler have this many."""
_FACTS_EXPONENT = 0.85
"""Of n sentences, n to this power are facts, until every name has one. So a short text has little filler."""
_BYSTANDERS = 24
"""The fewest people who are in no chain. A chain repeats no name, so with few of them elimination would complete it."""


class Gathering(NamedTuple):
    """Joined documents, and chains of names in which each is the mentor of the one before."""

    text: str
    chains: list[list[str]]


def gathering(rng: random.Random, words: int, hops: int, questions: int | None = 1) -> Gathering:
    """Write about so many words, with `questions` chains that share no name.

    With None, there are no bystanders: as many chains as fit, which gives a model most to learn from.
    The text is cut into `hops` equal parts, and each has one fact of each chain.
    """
    sentences = words // _SENTENCE_WORDS
    fewest = (hops + 1) * questions + _BYSTANDERS if questions else hops + 1
    count = max(min(round(sentences**_FACTS_EXPONENT), len(NAMES)), fewest)
    names = rng.sample(NAMES, count)
    chains = [names[start : start + hops + 1] for start in range(0, count - hops, hops + 1)][:questions]
    mentors = {name: rng.choice([other for other in names if other != name]) for name in names}
    parts: list[list[str]] = [[] for _ in range(hops)]
    for chain in chains:
        mentors |= dict(itertools.pairwise(chain))
        for part, name in zip(rng.sample(parts, hops), chain, strict=False):
            part.append(name)
    placed = set(itertools.chain(*parts))
    for part, name in zip(itertools.cycle(rng.sample(parts, hops)), (name for name in names if name not in placed)):
        part.append(name)

    documents = []
    for part in parts:
        lines = [[_fact(name, mentors[name])] for name in rng.sample(part, len(part))]
        for _ in range(sentences // hops - len(part)):
            document = rng.choice(lines)
            document.insert(rng.randint(0, len(document)), _filler(rng))
        documents += ["\n".join(document) for document in lines]
    return Gathering("\n\n".join(documents), chains)


def question(chain: list[str]) -> str:
    """Ask for a chain's last name."""
    return f"Name {'the mentor of ' * (len(chain) - 1)}{chain[0]}."


def working(chain: list[str]) -> str:
    """Write out the facts that lead along a chain."""
    return "\n".join(itertools.starmap(_fact, itertools.pairwise(chain)))


def worked_questions(chains: list[list[str]]) -> str:
    """Write each chain's question with its working, to follow the documents in a text to pretrain on."""
    return "".join(f"\n\n{question(chain)}\n{working(chain)}" for chain in chains)


def follow(prompt: str) -> list[str] | None:
    """Return the chain that a text's last question asks for, or None if the text lacks one of its facts."""
    mentors = dict(re.findall(r"The mentor of (\w+) is (\w+)\.", prompt))
    links, name = re.findall(r"Name ((?:the mentor of )+)(\w+)\.", prompt)[-1]
    chain = [name]
    for _ in range(links.count("mentor")):
        if chain[-1] not in mentors:
            return None
        chain.append(mentors[chain[-1]])
    return chain


def _fact(name: str, mentor: str) -> str:
    return f"The mentor of {name} is {mentor}."


def _filler(rng: random.Random) -> str:
    return "A {} {} {} in {}.".format(*map(rng.choice, _FILLER_CHOICES))
