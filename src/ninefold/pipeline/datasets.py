"""From the config to each domain's tasks, and to the cold start's conversations."""

import logging
import operator
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ninefold.core.errors import InputError
from ninefold.core.settings import not_none
from ninefold.data.reading.reader import RowReader, check_source
from ninefold.data.reading.text import read_text
from ninefold.envs.catalog import DEFAULT_ENV, build_families
from ninefold.envs.custom.family import UNGRADED, UngradedPrompts
from ninefold.envs.general.answer_format import with_answer_format
from ninefold.envs.sources import (
    HELD_OUT_ONE_IN,
    GeneratedSource,
    ListedSource,
    MixedSource,
    Source,
    Split,
    is_for_validation,
)
from ninefold.envs.task_files import has_gradable_rows, read_numbered_tasks
from ninefold.envs.types import Task, TaskFamily
from ninefold.harnesses.conversations import Conversation, conversation_from_row
from ninefold.pipeline.config import FILE_KEYS, Config
from ninefold.pipeline.tables import Table, TaskTable, count_repeats, leave_out_overlap
from ninefold.rl.algorithms import pretraining
from ninefold.rl.models.scratch import SCRATCH_MODELS
from ninefold.rl.rollout.domains import Domain, DomainConfig, PartConfig

_log = logging.getLogger(__name__)


class Part(NamedTuple):
    """One source of a domain's tasks: an environment's generator, or a file."""

    key: str
    """The config key that messages name it by."""
    family: TaskFamily
    """For a file, each row may have its own."""
    config: PartConfig
    tables: list[TaskTable]
    """Empty for generated tasks; otherwise the file, and perhaps one for evaluation."""


class Sources(NamedTuple):
    """A domain's streams of tasks."""

    tasks: MixedSource
    shown: MixedSource
    """The tasks that the cold start can be shown."""


class RunData:
    """A run's task families, tasks, conversations and plain text.

    Every file is read once. Rows may be left out of the tables until `domains` is called.
    """

    def __init__(self, config: Config, *, training: bool = True) -> None:
        """Without `training`, a domain may have only a file to evaluate on. Each of its rows is then a task apart."""
        self._config = config
        self._training = training
        self._reader = RowReader(config.data)
        self._bare_answers = (
            config.model in SCRATCH_MODELS if config.data.bare_answers is None else config.data.bare_answers
        )
        config.rollout.limit_calls()
        self.families = build_families(
            config.sandbox,
            config.gym,
            config.reasoning,
            config.relay,
            config.repair,
            config.envs,
            config.visual,
            config.research,
        )
        self._only_distils = bool(config.mopd.teacher) and set(config.stages) <= {"warmup", "mopd"}
        if self._only_distils:
            self.families.setdefault(UNGRADED, UngradedPrompts())
        self.parts = {name: list(self._parts(name)) for name in config.domains}
        self.conversations: Table[Conversation] | None = None
        if config.data.sft is not None:
            self.conversations = self._read_conversations(config.data.sft)
        self._reader.check_columns()
        if config.pretrains:
            _check_pretraining(config)
        self.text = _plain_text(config)
        leave_out_overlap(self.tables, self.conversations, config.has_validation)

    @property
    def tables(self) -> list[TaskTable]:
        """Every domain's task files."""
        return [table for parts in self.parts.values() for part in parts for table in part.tables]

    def sources(self) -> dict[str, Sources]:
        """Return each domain's streams of tasks, from the rows that are left so far."""
        return {name: self._sources(parts) for name, parts in self.parts.items()}

    def domains(self, configs: Mapping[str, DomainConfig], with_tools: frozenset[str]) -> dict[str, Domain]:
        """Build the domains. `configs` have their limits worked out, and `with_tools` names environments with tools."""
        domains = {}
        for name, sources in self.sources().items():
            file_key = next((part.key for part in self.parts[name] if part.tables), None)
            domains[name] = Domain(name, configs[name], sources.tasks, sources.shown, with_tools, file_key)
        return domains

    def levels(self, domains: Iterable[str]) -> dict[str, list[int]]:
        """Return the levels that RL draws, ascending, for each environment that generates tasks in these domains."""
        found: dict[str, list[int]] = {}
        for name in domains:
            for part in self.parts[name]:
                if not part.tables:
                    found[part.family.name] = sorted({*found.get(part.family.name, ()), *(part.config.levels or ())})
        return found

    def withholds(self, family: TaskFamily, task: Task | None = None) -> bool:
        """Whether a solution is kept from the cold start, because it would teach the model to answer unthinkingly."""
        return not self._bare_answers and family.has_bare_answer(task)

    def _read_conversations(self, source: str) -> Table[Conversation]:
        check_source("data.sft", source)
        table = Table("data.sft", source, dict(self._reader.numbered(source, conversation_from_row, quiet=False)))
        table.leave_out(lambda _, conversation: not conversation.trainable, "have no reply to train")
        if not any(table):
            raise InputError(f"data.sft: no row of {source} has a reply to train")
        count_repeats(table, lambda conversation: hash(repr(conversation)))
        return table

    def _parts(self, name: str) -> Iterator[Part]:
        """Yield a domain's parts: its one file, or else each environment of its mix."""
        domain = self._config.domains[name]
        key = f"domains.{name}"
        envs = [env for env in domain.mix or [domain.env] if env is not None]
        for env in envs:
            if env not in self.families:
                where = f"mix.{env}" if domain.mix else "env"
                raise InputError(f"{key}.{where}: must be one of {', '.join(self.families)}, or be defined in `envs`")

        data_file = getattr(self._config.data, name) if name in FILE_KEYS else None
        if data_file is not None and domain.file is not None:
            raise InputError(f"{key}.file: is the same as data.{name}, so set only one")
        whole = PartConfig(file=domain.file if data_file is None else data_file, held_out=domain.held_out)
        if _has_files(whole):
            kinds = {self.families[env].domain for env in envs or self.families}
            allowed = [env for env, family in self.families.items() if family.domain in kinds]
            file_key = f"{key}.file" if data_file is None else f"data.{name}"
            env = envs[0] if envs else DEFAULT_ENV
            if not envs and self._is_ungraded(file_key, whole.file):
                env = UNGRADED
                allowed = [env]
            yield self._file_part(key, file_key, env, whole, allowed)
            return

        for env, part in (domain.mix or {str(domain.env): whole}).items():
            where = f"{key}.mix.{env}" if domain.mix else key
            if _has_files(part):
                yield self._file_part(where, f"{where}.file", env, part, [env])
            elif self.families[env].lists_tasks:
                yield self._listed_part(self.families[env], part)
            else:
                yield _generated_part(where, self.families[env], part, domain)

    def _is_ungraded(self, key: str, source: str | None) -> bool:
        """Whether a file has only prompts, in a run that only distils and so can do without scores."""
        config = self._config
        if not (source and self._only_distils):
            return False
        check_source(key, source)
        if has_gradable_rows(source, self.families, self._reader):
            return False
        if config.has_validation:
            raise InputError(f"{key}: has too few answers to grade, and snapshots.best needs scores")
        _log.warning("%s: has too few answers to grade, so every score is 0. The KL to the teacher still tells.", key)
        return True

    def _file_part(self, where: str, file_key: str, env: str, part: PartConfig, allowed: list[str]) -> Part:
        """Read a part's files, whose rows must be tasks of the `allowed` environments."""
        # Each file's key, its source, and the split that all of it is in, if it is not split by row.
        files: list[tuple[str, str, Split | None]] = []
        if part.file is not None:
            files.append((file_key, part.file, None if part.held_out is None else "train"))
        elif self._training:
            raise InputError(f"{where}.held_out: needs a file to train on too")
        if part.held_out is not None:
            files.append((f"{where}.held_out", part.held_out, "held_out"))
        tables = []
        for key, source, split in files:
            check_source(key, source)
            is_trained = self._training and split != "held_out"
            tasks = read_numbered_tasks(source, self.families, self._reader, env, training=is_trained)
            for row, task in tasks.items():
                if task.env not in allowed:
                    raise InputError(f"{source}, row {row}: a {task.env} task, but {key} takes {', '.join(allowed)}")
                task = with_answer_format(task, self._config.answer_format)
                tasks[row] = task if part.file is not None else replace(task, key=f"{task.key} (row {row})")
            table = TaskTable(key, source, tasks, split, self.families)
            count_repeats(table, operator.attrgetter("key"))
            tables.append(table)
        return Part(file_key, self.families[env], part, tables)

    def _listed_part(self, family: TaskFamily, part: PartConfig) -> Part:
        """Make a part of a family's own tasks, whose lists are then treated as files."""
        key = f"envs.{family.name}"
        train, held_out = family.listed_tasks()
        if not train and (self._training or not held_out):
            raise InputError(f"{key}: has no tasks{' to train on, only to evaluate on' if held_out else ''}")
        tables = []
        if train:
            split: Split | None = "train" if held_out else None
            tables.append(TaskTable(key, f"{family.name}'s dataset", dict(enumerate(train)), split, self.families))
        if held_out:
            source = f"{family.name}'s eval dataset"
            tables.append(TaskTable(key, source, dict(enumerate(held_out)), "held_out", self.families))
        return Part(key, family, part, tables)

    def _sources(self, parts: list[Part]) -> Sources:
        pairs = [self._file_sources(part) if part.tables else self._generated_sources(part) for part in parts]
        tasks, shown = zip(*pairs, strict=True)
        weights = [part.config.weight for part in parts]
        return Sources(MixedSource(tasks, weights), MixedSource(shown, weights))

    def _file_sources(self, part: Part) -> tuple[Source, Source]:
        """Return a part's tasks, and those that the cold start can be shown."""
        train = part.tables[0].side("train")
        held_out = part.tables[-1].side("held_out")
        if not held_out or (self._training and not train):
            wanted = f"both train and hold out one in {HELD_OUT_ONE_IN}" if len(part.tables) == 1 else "use"
            table = part.tables[0 if held_out else -1]
            raise InputError(f"{table.key}: {table.source} has too few different rows left to {wanted}")
        present = {task.env: self.families[task.env] for task in (*train, *held_out)}
        validation = []
        if self._config.has_validation:
            validation = [task for task in train if is_for_validation(task.key)]
            train = [task for task in train if not is_for_validation(task.key)]
            if self._training and not train:
                raise InputError(f"{part.key}: has too few rows to set some aside for snapshots.best")
        shown = [task for task in train if self._may_be_shown(present[task.env], task)]
        tasks = ListedSource(present, train, held_out, validation=validation)
        return tasks, ListedSource(present, shown, usable=_can_be_shown)

    def _generated_sources(self, part: Part) -> tuple[Source, Source]:
        """Return a part's tasks, and those that the cold start can be shown."""
        config = self._config
        tasks = GeneratedSource(part.family, part.config.levels or [], config.answer_format, config.has_validation)
        if not part.family.can_solve() or self.withholds(part.family):
            return tasks, ListedSource({}, [])
        return tasks, replace(tasks, family=part.family.for_demonstrations(), levels=part.config.sft_levels or [])

    def _may_be_shown(self, family: TaskFamily, task: Task) -> bool:
        """Whether a row is kept for the cold start. Solutions that take seconds to try wait until the row is drawn."""
        if self.withholds(family, task):
            return False
        return bool(family.listed_solutions(task)) if family.defers_solving else family.can_be_shown(task)


def _can_be_shown(family: TaskFamily, task: Task) -> bool:
    return family.can_be_shown(task)


def _has_files(part: PartConfig) -> bool:
    return part.file is not None or part.held_out is not None


def _generated_part(key: str, family: TaskFamily, part: PartConfig, domain: DomainConfig) -> Part:
    """Make a part with no file, refusing settings under which it cannot generate. Unset levels are the domain's."""
    levels = domain.levels if part.levels is None else part.levels
    sft_levels = part.sft_levels
    if sft_levels is None:
        sft_levels = part.levels or domain.sft_levels
    for name, chosen in (("levels", levels), ("sft_levels", sft_levels)):
        if not chosen or max(chosen) > family.max_level:
            raise InputError(f"{key}.{name}: needs one or more levels from 1 to {family.max_level}")
    family.check_config()
    return Part(key, family, replace(part, levels=levels, sft_levels=sft_levels), [])


def _check_pretraining(config: Config) -> None:
    pretrain = config.pretrain
    if config.model not in SCRATCH_MODELS or config.lora.rank:
        key = "data.text" if config.data.text else "pretrain.gathering"
        raise InputError(f"{key}: is for {' or '.join(SCRATCH_MODELS)}, without LoRA")
    if not pretrain.contexts or max(pretrain.contexts) > not_none(config.max_context):
        raise InputError(f"pretrain.contexts: needs one or more lengths, up to max_context={config.max_context}")
    if pretrain.steps < len(pretrain.contexts):
        raise InputError(f"pretrain.steps: needs one for each of the {len(pretrain.contexts)} pretrain.contexts")
    if pretrain.shares is not None and len(pretrain.shares) != len(pretrain.contexts):
        raise InputError(f"pretrain.shares: needs one for each of the {len(pretrain.contexts)} pretrain.contexts")
    if pretrain.gathering < 1 and not config.data.text:
        raise InputError("pretrain.gathering: below 1, it needs data.text for the other windows")


def _plain_text(config: Config) -> str:
    """Read `data.text`. It is empty if that is not set."""
    name = config.data.text
    if name is None:
        return ""
    if not Path(name).is_file():
        raise InputError(f"data.text: there is no file {name!r}")
    if Path(name).stat().st_size > pretraining.MAX_BYTES:
        raise InputError(f"data.text: {name} is over the limit of {pretraining.MAX_BYTES >> 20} MB")
    text = read_text(Path(name))
    if not text.strip():
        raise InputError(f"data.text: {name} is empty")
    return text
