"""Questions that take several searches: over a generated encyclopaedia, or the user's own documents.

In its long-prompt form, the documents are in the prompt, and there is nothing to search.
"""

import functools
import hashlib
import itertools
import json
import random
import re
from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from pathlib import Path

from ninefold.core.disk import digest_files
from ninefold.core.settings import not_none, setting
from ninefold.envs.general import gathering
from ninefold.envs.general.answer_format import final_reply
from ninefold.envs.general.corpus import Corpus, Passage, document_paths, has_phrase, read_corpus
from ninefold.envs.general.grading.grader import grade_task
from ninefold.envs.tools import ToolEnvironment, tool
from ninefold.envs.types import (
    Answer,
    Call,
    SingleTurnEnv,
    Snapshot,
    Solution,
    Task,
    TaskFamily,
    ToolError,
    Verdict,
)

RESULTS = 5
_SNIPPET_CHARACTERS = 40
_HOW = "Search the library."
_LINKS = {
    "person": {"employer": "firm", "birthplace": "town", "mentor": "person"},
    "firm": {"founder": "person", "seat": "town", "owner": "firm"},
    "town": {"mayor": "person", "twin": "town", "sponsor": "firm"},
}
"""For each kind of entry, its links and the kind that each leads to."""
_CORRECTED_SHARE = 0.2


@dataclass
class ResearchConfig:
    """How the `research` environment's questions are generated."""

    prompt_words: int | None = setting(None, at_least=200, at_most=1_000_000)
    """With a number, the prompt has about so many words of shuffled documents, and there are no tools. Level n needs
    n facts, one from each nth of the prompt. With null, the policy searches a library."""


class SearchEnv(SingleTurnEnv, ToolEnvironment):
    """A corpus to search, and a reply. The corpus is not loaded until a tool needs it."""

    def __init__(self, load_corpus: Callable[[], Corpus]) -> None:
        super().__init__()
        self._corpus = functools.cache(load_corpus)

    @tool
    def search(self, query: str) -> str:
        """Find passages by words."""
        corpus = self._corpus()
        lines = []
        for index in corpus.rank(query, RESULTS):
            passage = corpus.passages[index]
            lines.append(f"#{index} {passage.title}: {passage.text[:_SNIPPET_CHARACTERS]}")
        return "\n".join(lines) or "Nothing found."

    @tool
    def open(self, id: int) -> str:
        """Show a passage."""
        passages = self._corpus().passages
        if not 0 <= id < len(passages):
            raise ToolError("no such passage")
        return "\n".join(passages[id])


class Research(TaskFamily):
    """Multi-hop questions. Level n is n hops. Every task has new facts, so none can be answered from memory."""

    name = "research"
    domain = "general"
    max_level = 8
    words = gathering.NAMES

    def __init__(self, config: ResearchConfig | None = None) -> None:
        self.config = config or ResearchConfig()
        self._corpus_digests: dict[str, str] = {}

    def generate(self, rng: random.Random, level: int) -> Task:
        if self.config.prompt_words:
            text, (chain,) = gathering.gathering(rng, self.config.prompt_words, level)
            prompt = f"{text}\n\n{gathering.question(chain)}"
            return Task(self.name, " ".join(chain), prompt, {"answer": chain[-1]}, level)
        names = rng.sample(gathering.NAMES, len(_LINKS) * (8 + 2 * level))
        facts, passages = _encyclopaedia(rng, names)
        answer = rng.choice(names)
        phrase = answer
        for _ in range(level):
            link = rng.choice(list(facts[answer]))
            phrase = f"the {link} of {phrase}"
            answer = facts[answer][link]
        prompt = f"Name {phrase}. An erratum overrides its entry. {_HOW}"
        return Task(self.name, phrase, prompt, {"passages": passages, "answer": answer}, level)

    def open(self, task: Task) -> SingleTurnEnv:
        if _has_long_prompt(task):
            return SingleTurnEnv()
        if "corpus" in task.data:
            return SearchEnv(lambda: read_corpus(Path(task.data["corpus"])))
        return SearchEnv(lambda: Corpus([Passage(*passage) for passage in task.data["passages"]]))

    def verify(self, task: Task, snapshot: Snapshot) -> Verdict:
        return grade_task(task, snapshot["reply"])

    def solve(self, task: Task, care: float) -> Solution:
        if _has_long_prompt(task):
            chain = not_none(gathering.follow(task.prompt))
            yield Answer(final_reply(task, chain[-1]), gathering.working(chain))
            return
        search = _look_up(task) if "corpus" in task.data else _follow_links(task.prompt, care)
        answer = yield from search
        yield Answer(final_reply(task, answer))

    def portable(self, task: Task) -> Task:
        """A corpus counts by what it holds, and not by where it is."""
        if "corpus" not in task.data:
            return task
        folder = task.data["corpus"]
        if folder not in self._corpus_digests:
            self._corpus_digests[folder] = _digest_corpus(Path(folder))
        return replace(task, data={**task.data, "corpus": self._corpus_digests[folder]})


def research_task(question: Task, corpus: Path) -> Task:
    """Turn a question into a task that is answered by searching a folder."""
    if not corpus.is_dir():
        raise ValueError(f"`corpus` must name a folder, and there is none at {corpus}")
    data = {"corpus": str(corpus.resolve()), **question.data}
    data.pop("steps", None)
    return Task(Research.name, question.key, f"{question.prompt}\n{_HOW}", data)


def _has_long_prompt(task: Task) -> bool:
    return "corpus" not in task.data and "passages" not in task.data


def _encyclopaedia(rng: random.Random, names: list[str]) -> tuple[dict[str, dict[str, str]], list[list[str]]]:
    """Return where each name's links truly lead, and the titles and texts of the entries and their errata."""
    names_by_kind = {kind: names[index :: len(_LINKS)] for index, kind in enumerate(_LINKS)}

    def another(kind: str, name: str) -> str:
        return rng.choice([other for other in names_by_kind[kind] if other != name])

    facts = {}
    for kind, links in _LINKS.items():
        for name in names_by_kind[kind]:
            facts[name] = {link: another(linked_kind, name) for link, linked_kind in links.items()}
    passages = []
    for kind, name in zip(itertools.cycle(_LINKS), names):
        statements = " ".join(f"The {link} is {other}." for link, other in facts[name].items())
        passages.append([name, f"This is the library's entry on a {kind}. {statements}"])
        if rng.random() < _CORRECTED_SHARE:
            link = rng.choice(list(facts[name]))
            facts[name][link] = another(_LINKS[kind][link], name)
            notice = f"This notice corrects a fault in the entry. The {link} is {facts[name][link]}."
            passages.append([f"{name} (erratum)", notice])
    rng.shuffle(passages)
    return facts, passages


def _follow_links(prompt: str, care: float) -> Generator[Call, str, str]:
    """Answer a generated question, knowing only its prompt and what the tools return. Errata take care to read."""
    phrase = re.findall(r"Name (.*?)\.", prompt)[0]
    *links, name = phrase.replace("the ", "").split(" of ")
    for link in reversed(links):
        listing = yield Call("search", {"query": name})
        ids = re.findall(rf"#(\d+) {name}:", listing)
        if care > 0.5:
            ids += re.findall(rf"#(\d+) {name} \(", listing)
        for id in ids:
            page = yield Call("open", {"id": int(id)})
            stated = re.search(rf"The {link} is (\w+)", page)
            name = stated[1] if stated else name
    return str(name)


def _look_up(task: Task) -> Generator[Call, str, str]:
    """Read what the question finds until the answer turns up, since a file gives no route to its answer."""
    question = task.prompt.rsplit(_HOW, 1)[0].strip()
    listing = yield Call("search", {"query": question})
    for id in re.findall(r"^#(\d+) ", listing, re.MULTILINE):
        page = yield Call("open", {"id": int(id)})
        if has_phrase(page, task.data["answer"]):
            break
    return str(task.data["answer"])


def _digest_corpus(folder: Path) -> str:
    """Hash the documents, and their places in the folder, which are their titles."""
    files = document_paths(folder)
    parts = [digest_files(files), *(file.relative_to(folder).as_posix() for file in files)]
    return hashlib.sha256("".join(map(json.dumps, parts)).encode()).hexdigest()
