"""The steps of synthesis: grow the graph, sample its nodes, retrieve material, write tasks and filter them."""

import itertools
import json
import logging
import os
import random
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ninefold.core import formats, seeds
from ninefold.core.disk import write_atomically
from ninefold.core.errors import InputError
from ninefold.core.redaction import redacted
from ninefold.core.settings import check_bounds, setting
from ninefold.data.reading.reader import ReadConfig, RowReader
from ninefold.envs.general.corpus import Passage, read_corpus
from ninefold.envs.general.research import RESULTS
from ninefold.envs.task_files import read_tasks
from ninefold.rl.inference.clients.connect import client_fingerprint, connect
from ninefold.rl.inference.clients.types import ChatRequest, ClientConfig, LLMClient, reply_text
from ninefold.synthesis import filters, web_search
from ninefold.synthesis.author import TaskWriter
from ninefold.synthesis.filters import Draft, NearDuplicates
from ninefold.synthesis.graph import ConceptGraph, grow_graph
from ninefold.synthesis.journal import Journal

Search = Callable[[str, int], list[Passage]]
"""Given a query and a count, it returns that many passages at most."""
_MAX_ROOTS = 8
_PASSAGES_PER_CONCEPT = 2
_ATTEMPTS_PER_ROUND = 16
_log = logging.getLogger(__name__)


@dataclass
class SynthesizeConfig(ClientConfig):
    """The settings of `ninefold synthesize`. Those that it inherits name the model that writes the tasks."""

    corpus: str | None = None
    """The folder of documents to write tasks from. Null only with `search_url`."""
    search_url: str | None = None
    """A search service to use in place of `corpus`, which answers like SearXNG's JSON API. It needs `topics`, and
    writes no `research` tasks. Null searches `corpus`."""
    out: str | None = None
    """The JSONL file to write, which must be named. The graph and the journal are written beside it."""
    count: int = setting(50, at_least=1)
    """How many tasks to keep."""
    attempts_per_task: int = setting(10, at_least=1)
    """Synthesis gives up after `count` times this many attempts."""
    kinds: list[str] = setting(["question"], choices=("question", "research"))
    """The kinds of task to write. A `question` comes with its passage, and `research` leaves the policy to find it."""
    topics: list[str] = field(default_factory=list)
    """The roots of the concept graph. If it is empty, the model names the subjects of up to eight documents."""
    depth: int = setting(2, at_least=0)
    """How many levels of narrower concepts the graph has below its roots, at most."""
    max_concepts: int = setting(100, at_least=1)
    """The most concepts that the graph may have, roots included."""
    exclude: list[str] = field(default_factory=list)
    """Task files, such as an evaluation set, that no new task may resemble."""
    data: ReadConfig = field(default_factory=ReadConfig)
    """How to read the files of `exclude`."""
    max_tokens: int = setting(64, at_least=8)
    """The most tokens in one reply of the model, apart from `thinking_tokens`."""
    seed: int = 0
    """The seed for choosing documents, concepts and passages, and for sampling questions."""
    device: str = setting("auto", choices=("auto", "cpu", "cuda"))
    """Where a local model runs: `cpu`, `cuda`, or `auto` for a GPU if there is one."""


def synthesize(config: SynthesizeConfig) -> dict[str, Any]:
    """Write new tasks to `config.out`. Returns the counts of concepts, of attempts, and of each outcome."""
    out = _check_config(config)
    reader = RowReader(config.data)
    excluded = NearDuplicates(task.prompt for path in config.exclude for task in read_tasks(path, reader=reader))
    client = connect(config, "", config.device)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        journal = Journal(_beside(out, "journal"))
    except OSError as error:
        raise InputError(f"out: cannot write beside {out}: {error.strerror}") from error
    writer = TaskWriter(_JournalledModel(client, config, journal).ask, config.max_tokens)
    search = _open_search(config, journal)

    graph = _build_graph(config, writer, search)
    write_atomically(_beside(out, "graph.json"), json.dumps(graph.to_dict(), indent=1))
    _log.info("The graph has %d concepts.", len(graph.parents))

    kept: list[Draft] = []
    outcomes = Counter[str]()
    attempts = _attempts(config, writer, search, graph, excluded)
    for draft, outcome in itertools.islice(attempts, config.count * config.attempts_per_task):
        outcomes[outcome] += 1
        if draft and outcome == "kept":
            kept.append(draft)
            _log.info("%d of %d kept, in %d attempts", len(kept), config.count, outcomes.total())
        if len(kept) == config.count:
            break
    if len(kept) < config.count:
        _log.warning("Only %d tasks were kept. Add documents, or raise attempts_per_task.", len(kept))
    if not kept:
        raise InputError(f"model: none of its tasks was kept: {dict(outcomes)}")

    text = "".join(json.dumps(_task_row(draft, config, out)) + "\n" for draft in kept)
    if out.exists() and not text.encode().startswith(out.read_bytes()):
        raise InputError(f"out: {out} was edited, or made with other settings; move it away and run the command again")
    write_atomically(out, text)
    return {"concepts": len(graph.parents), "attempts": outcomes.total(), **outcomes}


class _JournalledModel:
    """Asks the model only what the journal lacks, and stops synthesis if it has never answered."""

    def __init__(self, client: LLMClient, config: ClientConfig, journal: Journal) -> None:
        self._client = client
        self._config = config
        self._identity = client_fingerprint(config)
        self._journal = journal
        self._has_answered = False

    def ask(self, requests: list[ChatRequest]) -> list[str]:
        replies = self._journal.replies(self._identity, requests, self._fetch)
        if replies:
            self._has_answered = True
        return replies

    def _fetch(self, requests: list[ChatRequest]) -> list[str]:
        replies = self._client.answer(requests)
        if any(reply is not None for reply in replies):
            self._has_answered = True
        if not self._has_answered:
            key = "model" if self._config.url else "max_context"
            raise InputError(f"{key}: the model answered none of its questions")
        # A refusal is journalled too, so that a rerun comes to the same tasks. An outage never gets here.
        return [reply_text(reply) for reply in replies]


def _check_config(config: SynthesizeConfig) -> Path:
    """Refuse bad settings before the model is loaded. Returns the path of `out`."""
    check_bounds(config)
    if not config.out:
        raise InputError("out: name the file to write")
    out = Path(config.out)
    if out.is_dir() or (out.exists() and not _beside(out, "journal").exists()):
        raise InputError(f"out: {out} exists, and synthesize did not write it")
    if not config.kinds:
        raise InputError("kinds: needs at least one entry")
    if config.search_url and (config.corpus or not config.topics or "research" in config.kinds):
        raise InputError("search_url: needs `topics`, and takes neither `corpus` nor research among `kinds`")
    if not config.search_url:
        if not (config.corpus and Path(config.corpus).is_dir()):
            raise InputError("corpus: name a folder of documents")
        read_corpus(Path(config.corpus))
    return out


def _open_search(config: SynthesizeConfig, journal: Journal) -> Search:
    """Return the corpus's search, or else the search service's, whose results are journalled."""
    url = config.search_url
    if not url:
        return read_corpus(Path(str(config.corpus))).search

    def fetch(requests: list[tuple[str, int]]) -> list[list[Passage]]:
        return [web_search.search(url, config.timeout, query, count) for query, count in requests]

    def search(query: str, count: int) -> list[Passage]:
        (found,) = journal.replies(redacted(url), [(query, count)], fetch)
        return [Passage(*passage) for passage in found]

    return search


def _build_graph(config: SynthesizeConfig, writer: TaskWriter, search: Search) -> ConceptGraph:
    def find_children(lineages: list[list[str]]) -> list[list[str]]:
        cases = []
        lineage_indices = []
        for index, lineage in enumerate(lineages):
            for passage in _passages_about(lineage, search):
                cases.append((lineage[0], passage))
                lineage_indices.append(index)
        children: list[list[str]] = [[] for _ in lineages]
        for index, concepts in zip(lineage_indices, writer.concepts(cases), strict=True):
            children[index] += concepts
        return children

    subjects = config.topics or writer.subjects(_sample_openings(config))
    roots = [subject for subject in subjects if search(subject, 1)]
    if not roots:
        raise InputError("topics: name some subjects that the search can find")
    return grow_graph(roots, find_children, config.depth, config.max_concepts)


def _sample_openings(config: SynthesizeConfig) -> list[Passage]:
    """Return the first passage of each of a few documents."""
    passages = read_corpus(Path(str(config.corpus))).passages
    # In reverse, a document's first passage is the last to be stored under its title.
    openings = list({passage.title: passage for passage in reversed(passages)}.values())
    return seeds.stream(config.seed, "roots").sample(openings, min(_MAX_ROOTS, len(openings)))


def _attempts(
    config: SynthesizeConfig, writer: TaskWriter, search: Search, graph: ConceptGraph, excluded: NearDuplicates
) -> Iterator[tuple[Draft | None, str]]:
    """Yield each draft with its outcome: `kept`, or why it was dropped. The draft is None if the reply was unreadable.

    Drafts are written in rounds of a fixed size, so that asking for more tasks later only adds to the same ones.
    """
    rng = seeds.stream(config.seed, "synthesis")
    kept_questions = NearDuplicates()
    kept_facts: set[tuple[Passage, str]] = set()
    for _ in range(0, config.count * config.attempts_per_task, _ATTEMPTS_PER_ROUND):
        written = _write_round(config, writer, search, graph, rng)
        for _ in range(written.count(None)):
            yield None, "ill_formed"

        sound = []
        for draft in filter(None, written):
            reason = filters.drop_reason(draft)
            if reason:
                yield draft, reason
            else:
                sound.append(draft)

        second_answers = writer.answers([(draft.question, draft.passage) for draft in sound])
        for draft, second_answer in zip(sound, second_answers, strict=True):
            fact = (draft.passage, draft.answer.casefold())
            if not filters.same_answer(draft.answer, second_answer):
                yield draft, "answered_otherwise"
            elif draft.kind == "research" and draft.passage not in search(draft.question, RESULTS):
                yield draft, "ungrounded"
            elif draft.question in excluded:
                yield draft, "in_evaluation_set"
            elif fact in kept_facts or draft.question in kept_questions:
                yield draft, "duplicate"
            else:
                kept_questions.add(draft.question)
                kept_facts.add(fact)
                yield draft, "kept"


def _write_round(
    config: SynthesizeConfig, writer: TaskWriter, search: Search, graph: ConceptGraph, rng: random.Random
) -> list[Draft | None]:
    """Sample concepts, and have a task written for each that finds a passage. None is for an unreadable reply."""
    plans = []
    for concept in rng.choices(list(graph.parents), k=_ATTEMPTS_PER_ROUND):
        lineage = graph.lineage(concept)
        passages = _passages_about(lineage, search)
        if passages:
            plans.append((rng.choice(config.kinds), lineage, rng.choice(passages)))
    pairs = writer.questions([(lineage[0], passage, rng.getrandbits(63)) for _, lineage, passage in plans])
    return [Draft(*plan, *pair) if pair else None for plan, pair in zip(plans, pairs, strict=True)]


def _passages_about(lineage: list[str], search: Search) -> list[Passage]:
    """Search for a concept and its ancestors. The concept is in the query twice, to weigh more than they do."""
    return search(" ".join([lineage[0], *lineage]), _PASSAGES_PER_CONCEPT)


def _task_row(draft: Draft, config: SynthesizeConfig, out: Path) -> dict[str, Any]:
    row = {"question": draft.question, "answer": draft.answer}
    if draft.kind == "research":
        row["corpus"] = os.path.relpath(Path(str(config.corpus)).resolve(), out.parent.resolve())
    else:
        row["context"] = draft.passage.text
    return formats.SYNTHESIZED_TASK.stamped({**row, "source": draft.passage.title, "concepts": draft.lineage})


def _beside(out: Path, suffix: str) -> Path:
    return out.with_name(f"{out.name}.{suffix}")
