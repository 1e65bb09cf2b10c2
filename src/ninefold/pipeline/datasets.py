"""From the config to each domain's tasks, and to the cold start's conversations."""

import logging
import operator
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ninefold.core.errors import InputError
from ninefold.core.settings import known
from ninefold.data.reading.rows import Reader, check_source
from ninefold.data.reading.text import read_text
from ninefold.envs.catalog import can_be_shown, can_solve, families, has_bare_answer
from ninefold.envs.coding.programs import Programs
from ninefold.envs.general.answer_format import with_answer_format
from ninefold.envs.general.gym import Gym
from ninefold.envs.general.reasoning import Reasoning
from ninefold.envs.sources import HELD_OUT_ONE_IN, Generated, Listed, Mixed, Source, Split
from ninefold.envs.task_files import read_numbered_tasks
from ninefold.envs.types import Task, TaskFamily
from ninefold.harnesses.conversations import Conversation, conversation_from_row
from ninefold.pipeline.config import FILE_KEYS, Config
from ninefold.pipeline.tables import Table, TaskTable, count_repeats, leave_out_overlap
from ninefold.rl.algorithms import pretraining
from ninefold.rl.models.scratch import SCRATCH
from ninefold.rl.rollout.domains import Domain, DomainConfig, PartConfig

_log = logging.getLogger(__name__)


class Part(NamedTuple):
    """One environment of a domain, or its file."""

    key: str
    family: TaskFamily
    """For a file, each row may have its own."""
    config: PartConfig
    tables: list[TaskTable]
    """Empty for generated tasks; otherwise the file, and perhaps one for evaluation."""


class Sources(NamedTuple):
    tasks: Mixed
    shown: Mixed
    """The tasks that the cold start can be shown."""


class Data:
    """Reads every file once. Rows may be left out of the tables until `domains` is called."""

    def __init__(self, config: Config, *, training: bool = True) -> None:
        """Without `training`, a domain may have only a file to evaluate on. Each of its rows is then a task apart."""
        self._training = training
        self._bare_answers = config.model in SCRATCH if config.data.bare_answers is None else config.data.bare_answers
        self._config, self._reader = config, Reader(config.data)
        config.rollout.limit_calls()
        self.families = families(config.sandbox, config.gym, config.relay, config.repair, config.envs)
        self.parts = {name: list(self._parts(name)) for name in config.domains}
        self.conversations: Table[Conversation] | None = None
        if (source := config.data.sft) is not None:
            check_source("data.sft", source)
            self.conversations = self._read_conversations(source)
        self._reader.check_columns()
        self.text = _plain_text(config)
        leave_out_overlap(self.tables, self.conversations)

    @property
    def tables(self) -> list[TaskTable]:
        return [table for parts in self.parts.values() for part in parts for table in part.tables]

    def sources(self) -> dict[str, Sources]:
        """Each domain's, from the rows that are left so far."""
        return {name: self._sources(parts) for name, parts in self.parts.items()}

    def domains(self, configs: Mapping[str, DomainConfig], with_tools: frozenset[str]) -> dict[str, Domain]:
        """`configs` have their limits worked out. `with_tools` names the environments that have tools."""
        return {name: self._domain(name, configs[name], own, with_tools) for name, own in self.sources().items()}

    def withholds(self, family: TaskFamily, task: Task | None = None) -> bool:
        """Whether a solution is kept from the cold start, because it would teach the model to answer unthinkingly."""
        return not self._bare_answers and has_bare_answer(family, task)

    def _read_conversations(self, source: str) -> Table[Conversation]:
        table = Table("data.sft", source, dict(self._reader.numbered(source, conversation_from_row, quiet=False)))
        table.leave_out(lambda _, talk: not talk.trainable, "have no reply to train")
        if not any(table):
            raise InputError(f"data.sft: no row of {source} has a reply to train")
        count_repeats(table, lambda talk: hash(repr(talk)))
        return table

    def _parts(self, name: str) -> Iterator[Part]:
        own, key, by_name = self._config.domains[name], f"domains.{name}", self.families
        envs = [env for env in own.mix or [own.env] if env is not None]
        for env in envs:
            if env not in by_name:
                where = f"mix.{env}" if own.mix else "env"
                raise InputError(f"{key}.{where}: must be one of {', '.join(by_name)}, or be defined in `envs`")
        given = getattr(self._config.data, name) if name in FILE_KEYS else None
        if given is not None and own.file is not None:
            raise InputError(f"{key}.file: is the same as data.{name}, so set only one")
        whole = PartConfig(file=own.file if given is None else given, held_out=own.held_out)
        if whole.file is not None or whole.held_out is not None:
            kinds = {by_name[env].domain for env in envs or by_name}
            allowed = [env for env, family in by_name.items() if family.domain in kinds]
            first = envs[0] if envs else Reasoning.name
            yield self._listed(key, f"{key}.file" if given is None else f"data.{name}", first, whole, allowed)
            return
        for env, part in (own.mix or {str(own.env): whole}).items():
            where = f"{key}.mix.{env}" if own.mix else key
            if part.file is not None or part.held_out is not None:
                yield self._listed(where, f"{where}.file", env, part, [env])
            else:
                levels = own.levels if part.levels is None else part.levels
                shown = part.sft_levels if part.sft_levels is not None else part.levels or own.sft_levels
                generated = Part(where, by_name[env], replace(part, levels=levels, sft_levels=shown), [])
                _check_generator(generated)
                yield generated

    def _listed(self, where: str, file_key: str, env: str, part: PartConfig, allowed: list[str]) -> Part:
        sources: list[tuple[str, str, Split | None]] = []
        if part.file is not None:
            sources.append((file_key, part.file, None if part.held_out is None else "train"))
        elif self._training:
            raise InputError(f"{where}.held_out: needs a file to train on too")
        if part.held_out is not None:
            sources.append((f"{where}.held_out", part.held_out, "held_out"))
        tables = []
        for key, source, side in sources:
            check_source(key, source)
            trained = self._training and side != "held_out"
            tasks = read_numbered_tasks(source, self.families, self._reader, env, training=trained)
            for row, task in tasks.items():
                if task.env not in allowed:
                    raise InputError(f"{source}, row {row}: a {task.env} task, but {key} takes {', '.join(allowed)}")
                task = with_answer_format(task, self._config.answer_format)
                tasks[row] = task if part.file is not None else replace(task, key=f"{task.key} (row {row})")
            tables.append(TaskTable(key, source, tasks, side))
            count_repeats(tables[-1], operator.attrgetter("key"))
        return Part(file_key, self.families[env], part, tables)

    def _sources(self, parts: list[Part]) -> Sources:
        made = [self._from_tables(part) if part.tables else self._generated(part) for part in parts]
        tasks, shown = zip(*made, strict=True)
        weights = [part.config.weight for part in parts]
        return Sources(Mixed(tasks, weights), Mixed(shown, weights))

    def _from_tables(self, part: Part) -> tuple[Source, Source]:
        train, held_out = part.tables[0].side("train"), part.tables[-1].side("held_out")
        if not held_out or (self._training and not train):
            wanted = f"both train and hold out one in {HELD_OUT_ONE_IN}" if len(part.tables) == 1 else "use"
            table = part.tables[0 if held_out else -1]
            raise InputError(f"{table.key}: {table.source} has too few different rows left to {wanted}")
        present = {task.env: self.families[task.env] for side in (train, held_out) for task in side}
        shown = [task for task in train if not self.withholds(present[task.env], task)]
        shown = [task for task in shown if _may_be_shown(present[task.env], task)]
        return Listed(present, train, held_out), Listed(present, shown, usable=can_be_shown)

    def _generated(self, part: Part) -> tuple[Source, Source]:
        family, levels, sft_levels = part.family, part.config.levels or [], part.config.sft_levels or []
        tasks = Generated(family, levels, self._config.answer_format)
        if not can_solve(family) or self.withholds(family):
            return tasks, Listed({}, [])
        return tasks, replace(tasks, levels=sft_levels)

    def _domain(self, name: str, config: DomainConfig, sources: Sources, with_tools: frozenset[str]) -> Domain:
        file_key = next((part.key for part in self.parts[name] if part.tables), None)
        return Domain(name, config, *sources, with_tools, file_key)


def _check_generator(part: Part) -> None:
    """Refuse settings under which a part with no file cannot make its tasks."""
    family = part.family
    for name, chosen in (("levels", part.config.levels), ("sft_levels", part.config.sft_levels)):
        if not chosen or max(chosen) > family.max_level:
            raise InputError(f"{part.key}.{name}: needs one or more levels from 1 to {family.max_level}")
    if family.name == Gym.name:
        family.check()  # type: ignore[attr-defined]


def _may_be_shown(family: TaskFamily, task: Task) -> bool:
    """A program's solutions take seconds to try, so that waits until the cold start draws its row."""
    return bool(task.data["solutions"]) if task.env == Programs.name else can_be_shown(family, task)


def _plain_text(config: Config) -> str:
    """Empty if there is no `data.text`."""
    if (name := config.data.text) is None:
        return ""
    if config.model not in SCRATCH or config.lora.rank:
        raise InputError(f"data.text: is for {' or '.join(SCRATCH)}, without LoRA")
    if not config.pretrain.contexts or max(config.pretrain.contexts) > known(config.max_context):
        raise InputError(f"pretrain.contexts: needs one or more lengths, up to max_context={config.max_context}")
    if not Path(name).is_file():
        raise InputError(f"data.text: there is no file {name!r}")
    if Path(name).stat().st_size > pretraining.MAX_BYTES:
        raise InputError(f"data.text: {name} is over the limit of {pretraining.MAX_BYTES >> 20} MB")
    if not (text := read_text(Path(name))).strip():
        raise InputError(f"data.text: {name} is empty")
    return text
