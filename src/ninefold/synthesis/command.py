"""The steps of synthesis: grow the graph, sample its nodes, retrieve material, write tasks and filter them."""

import itertools
import json
import logging
import os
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
from ninefold.data.reading.rows import ReadConfig, Reader
from ninefold.envs.general.corpus import Passage, read_corpus
from ninefold.envs.general.research import RESULTS
from ninefold.envs.task_files import read_tasks
from ninefold.rl.inference.clients.connect import connect, identity
from ninefold.rl.inference.clients.types import ChatRequest, ClientConfig, plain
from ninefold.synthesis import filters, web_search
from ninefold.synthesis.author import Author
from ninefold.synthesis.filters import Draft, Lookalikes
from ninefold.synthesis.graph import Graph, grow
from ninefold.synthesis.journal import Journal

Search = Callable[[str, int], list[Passage]]
_ROOTS = 8
_PASSAGES_PER_NODE = 2
_ROUND = 16
_log = logging.getLogger(__name__)


@dataclass
class SynthesizeConfig(ClientConfig):
    corpus: str | None = None
    search_url: str | None = None
    out: str | None = None
    count: int = setting(50, least=1)
    """Tasks to keep."""
    attempts_per_task: int = setting(10, least=1)
    kinds: list[str] = setting(["question"], among=("question", "research"))
    topics: list[str] = field(default_factory=list)
    """The graph's roots. By default the model names the subjects of some documents."""
    depth: int = setting(2, least=0)
    max_concepts: int = setting(100, least=1)
    exclude: list[str] = field(default_factory=list)
    """Task files, such as an evaluation set, that no new task may resemble."""
    data: ReadConfig = field(default_factory=ReadConfig)
    """How to read those."""
    max_tokens: int = setting(64, least=8)
    seed: int = 0
    device: str = setting("auto", among=("auto", "cpu", "cuda"))


def synthesize(config: SynthesizeConfig) -> dict[str, Any]:
    """Returns the counts of what was kept and dropped."""
    out = _check(config)
    reader = Reader(config.data)
    reserved = Lookalikes(task.prompt for path in config.exclude for task in read_tasks(path, reader=reader))
    chat, model = connect(config, "", config.device), identity(config)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        journal = Journal(_beside(out, "journal"))
    except OSError as error:
        raise InputError(f"out: cannot write beside {out}: {error.strerror}") from error

    answered = False

    def ask_model(asks: list[ChatRequest]) -> list[str]:
        nonlocal answered
        replies = chat.answer(asks)
        answered = answered or any(reply is not None for reply in replies)
        if not answered:
            raise InputError(f"{'model' if config.url else 'max_context'}: the model answered none of its questions")
        # A refusal is journalled too, so that a rerun comes to the same tasks. An outage never gets here.
        return list(map(plain, replies))

    def ask(asks: list[ChatRequest]) -> list[str]:
        nonlocal answered
        replies = journal.recall(model, asks, ask_model)
        answered = answered or bool(replies)
        return replies

    author, search = Author(ask, config.max_tokens), _search(config, journal)
    graph = _graph(config, author, search)
    write_atomically(_beside(out, "graph.json"), json.dumps(graph.to_dict(), indent=1))
    _log.info("The graph has %d concepts.", len(graph.parents))
    kept, outcomes = list[Draft](), Counter[str]()
    attempts = _attempts(config, author, search, graph, reserved)
    for draft, outcome in itertools.islice(attempts, config.count * config.attempts_per_task):
        outcomes[outcome] += 1
        if draft and outcome == "kept":
            kept.append(draft)
            _log.info("%d of %d kept, in %d attempts", len(kept), config.count, outcomes.total())
        if len(kept) == config.count:
            break
    else:
        _log.warning("Only %d tasks were kept. Add documents, or raise attempts_per_task.", len(kept))
    if not kept:
        raise InputError(f"model: none of its tasks was kept: {dict(outcomes)}")
    text = "".join(json.dumps(_row(draft, config, out)) + "\n" for draft in kept)
    if out.exists() and not text.encode().startswith(out.read_bytes()):
        raise InputError(f"out: {out} was edited, or made with other settings; move it away and run the command again")
    write_atomically(out, text)
    return {"concepts": len(graph.parents), "attempts": outcomes.total(), **outcomes}


def _check(config: SynthesizeConfig) -> Path:
    check_bounds(config)
    if not config.out:
        raise InputError("out: name the file to write")
    if (out := Path(config.out)).is_dir() or (out.exists() and not _beside(out, "journal").exists()):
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


def _search(config: SynthesizeConfig, journal: Journal) -> Search:
    if not (url := config.search_url):
        return read_corpus(Path(str(config.corpus))).search

    def remembered(query: str, count: int) -> list[Passage]:
        asked = [(query, count)]
        (found,) = journal.recall(redacted(url), asked, lambda new: [web_search.search(url, config.timeout, *new[0])])
        return [Passage(*passage) for passage in found]

    return remembered


def _graph(config: SynthesizeConfig, author: Author, search: Search) -> Graph:
    def finer(lineages: list[list[str]]) -> list[list[str]]:
        material = [search(_keywords(lineage), _PASSAGES_PER_NODE) for lineage in lineages]
        cases = [(lineage[0], p) for lineage, passages in zip(lineages, material, strict=True) for p in passages]
        lists = iter(author.concepts(cases))
        return [[name for _ in passages for name in next(lists)] for passages in material]

    roots = config.topics
    if not roots:
        openings = list({p.title: p for p in reversed(read_corpus(Path(str(config.corpus))).passages)}.values())
        roots = author.subjects(seeds.stream(config.seed, "roots").sample(openings, min(_ROOTS, len(openings))))
    if not (roots := [root for root in roots if search(root, 1)]):
        raise InputError("topics: name some subjects that the search can find")
    return grow(roots, finer, config.depth, config.max_concepts)


def _attempts(
    config: SynthesizeConfig, author: Author, search: Search, graph: Graph, reserved: Lookalikes
) -> Iterator[tuple[Draft | None, str]]:
    """In rounds of a fixed size, so that asking for more tasks later only adds to the same ones."""
    rng, seen, facts = seeds.stream(config.seed, "synthesis"), Lookalikes(), set[tuple[Passage, str]]()
    for _ in range(0, config.count * config.attempts_per_task, _ROUND):
        lineages = [graph.lineage(node) for node in rng.choices(list(graph.parents), k=_ROUND)]
        material = [(lineage, search(_keywords(lineage), _PASSAGES_PER_NODE)) for lineage in lineages]
        plans = [(rng.choice(config.kinds), lineage, rng.choice(found)) for lineage, found in material if found]
        written = author.questions([(lineage[0], passage, rng.getrandbits(63)) for _, lineage, passage in plans])
        drafts = [Draft(*plan, *pair) for plan, pair in zip(plans, written, strict=True) if pair]
        yield from [(None, "ill_formed")] * (len(plans) - len(drafts))
        yield from ((draft, fault) for draft in drafts if (fault := filters.fault(draft)))
        sound = [draft for draft in drafts if not filters.fault(draft)]
        for draft, second in zip(sound, author.answers([(d.question, d.passage) for d in sound]), strict=True):
            fact = draft.passage, draft.answer.casefold()
            reasons = {
                "answered_otherwise": not filters.agree(draft.answer, second),
                "ungrounded": draft.kind == "research" and draft.passage not in search(draft.question, RESULTS),
                "in_evaluation_set": draft.question in reserved,
                "duplicate": fact in facts or draft.question in seen,
            }
            if (outcome := next((name for name, holds in reasons.items() if holds), "kept")) == "kept":
                seen.add(draft.question)
                facts.add(fact)
            yield draft, outcome


def _keywords(lineage: list[str]) -> str:
    return " ".join([lineage[0], *lineage])


def _row(draft: Draft, config: SynthesizeConfig, out: Path) -> dict[str, Any]:
    row = {"format": formats.SYNTHESIZED_TASK.version, "question": draft.question, "answer": draft.answer}
    if draft.kind == "research":
        row["corpus"] = os.path.relpath(Path(str(config.corpus)).resolve(), out.parent.resolve())
    else:
        row["context"] = draft.passage.text
    return row | {"source": draft.passage.title, "concepts": draft.lineage}


def _beside(out: Path, suffix: str) -> Path:
    return out.with_name(f"{out.name}.{suffix}")
