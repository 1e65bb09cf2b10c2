"""Questions that take several searches: over a generated encyclopaedia, or the user's own documents."""

import functools
import itertools
import random
import re
from collections.abc import Callable, Generator
from pathlib import Path

from ninefold.envs.general.answer_format import final_reply
from ninefold.envs.general.answers import grade_task
from ninefold.envs.general.corpus import Corpus, Passage, has_phrase, read_corpus
from ninefold.envs.general.reasoning import SingleTurnEnv
from ninefold.envs.types import STRING, Answer, Call, Snapshot, Solution, Task, TaskFamily, Tool, ToolError, Verdict

RESULTS = 5
TOOLS = (
    Tool("search", "Find passages by words.", {"query": STRING}),
    Tool("open", "Show a passage.", {"id": {"type": "integer"}}),
)
_SNIPPET_CHARACTERS = 40
_HOW = "Search the library."
_LINKS = {
    "person": {"employer": "firm", "birthplace": "town", "mentor": "person"},
    "firm": {"founder": "person", "seat": "town", "owner": "firm"},
    "town": {"mayor": "person", "twin": "town", "sponsor": "firm"},
}
_NAMES = tuple(
    (start + end).title()
    for start, end in itertools.product(
        "al bre cor dun el fen gar hol is kel lor mar nor os pel tam".split(), "an by cot den ia mir on wick".split()
    )
)
_CORRECTED_SHARE = 0.2


class SearchEnv(SingleTurnEnv):
    tools: tuple[Tool, ...] = TOOLS

    def __init__(self, corpus: Callable[[], Corpus]) -> None:
        super().__init__()
        self._corpus = functools.cache(corpus)

    def call(self, call: Call) -> str:
        passages = self._corpus().passages
        if call.name == "open":
            if not 0 <= call.arguments["id"] < len(passages):
                raise ToolError("no such passage")
            return "\n".join(passages[call.arguments["id"]])
        found = self._corpus().rank(call.arguments["query"], RESULTS)
        lines = [f"#{n} {passages[n].title}: {passages[n].text[:_SNIPPET_CHARACTERS]}" for n in found]
        return "\n".join(lines) or "Nothing found."


class Research(TaskFamily):
    """Level n is n hops. Every task has new facts, so none can be answered from memory."""

    name, domain, slow = "research", "general", False
    max_level = 8
    words = _NAMES

    def generate(self, rng: random.Random, level: int) -> Task:
        names = rng.sample(_NAMES, len(_LINKS) * (8 + 2 * level))
        kinds = {kind: names[index :: len(_LINKS)] for index, kind in enumerate(_LINKS)}
        facts = {
            name: {link: rng.choice([n for n in kinds[to] if n != name]) for link, to in links.items()}
            for kind, links in _LINKS.items()
            for name in kinds[kind]
        }
        passages = []
        for kind, name in zip(itertools.cycle(_LINKS), names):
            told = " ".join(f"The {link} is {other}." for link, other in facts[name].items())
            passages.append([name, f"This is the library's entry on a {kind}. {told}"])
            if rng.random() < _CORRECTED_SHARE:
                link = rng.choice(list(facts[name]))
                facts[name][link] = rng.choice([n for n in kinds[_LINKS[kind][link]] if n != name])
                notice = f"This notice corrects a fault in the entry. The {link} is {facts[name][link]}."
                passages.append([f"{name} (erratum)", notice])
        rng.shuffle(passages)
        phrase = here = rng.choice(names)
        for _ in range(level):
            link = rng.choice(list(facts[here]))
            phrase, here = f"the {link} of {phrase}", facts[here][link]
        prompt = f"Name {phrase}. An erratum overrides its entry. {_HOW}"
        return Task(self.name, phrase, prompt, {"passages": passages, "answer": here}, level)

    def open(self, task: Task) -> SearchEnv:
        if "corpus" in task.data:
            return SearchEnv(lambda: read_corpus(Path(task.data["corpus"])))
        return SearchEnv(lambda: Corpus([Passage(*passage) for passage in task.data["passages"]]))

    def verify(self, task: Task, snapshot: Snapshot) -> Verdict:
        return grade_task(task, snapshot["reply"])

    def solve(self, task: Task, care: float) -> Solution:
        answer = yield from _look_up(task) if "corpus" in task.data else _follow(task.prompt, care)
        yield Answer(final_reply(task, answer))


def research_task(plain: Task, corpus: Path) -> Task:
    """A question task, to be answered by searching a folder."""
    if not corpus.is_dir():
        raise ValueError(f"`corpus` must name a folder, and there is none at {corpus}")
    data = {"corpus": str(corpus.resolve())} | {key: value for key, value in plain.data.items() if key != "steps"}
    return Task(Research.name, plain.key, f"{plain.prompt}\n{_HOW}", data)


def _follow(prompt: str, care: float) -> Generator[Call, str, str]:
    """Knows only what the prompt says and what it looks up."""
    *links, here = re.findall(r"Name (.*?)\.", prompt)[0].replace("the ", "").split(" of ")
    for link in reversed(links):
        listing = yield Call("search", {"query": here})
        numbers = re.findall(rf"#(\d+) {here}:", listing)
        numbers += re.findall(rf"#(\d+) {here} \(", listing) if care > 0.5 else []
        for number in numbers:
            page = yield Call("open", {"id": int(number)})
            here = next(iter(re.findall(rf"The {link} is (\w+)", page)), here)
    return str(here)


def _look_up(task: Task) -> Generator[Call, str, str]:
    """A file gives no route to its answer, so this reads what the question finds until the answer turns up."""
    listing = yield Call("search", {"query": task.prompt.rsplit(_HOW, 1)[0].strip()})
    for number in re.findall(r"^#(\d+) ", listing, re.MULTILINE):
        if has_phrase((yield Call("open", {"id": int(number)})), task.data["answer"]):
            break
    return str(task.data["answer"])
