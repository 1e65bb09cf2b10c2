"""Trying the tasks and conversations before training: that they work, and that they fit. Nothing is cut to fit."""

import contextlib
import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ninefold import seeds
from ninefold.config import Config
from ninefold.data import Data, Part
from ninefold.envs.catalog import can_solve
from ninefold.envs.custom.family import blaming, is_custom
from ninefold.envs.general.questions import question_task
from ninefold.envs.sources import split_of
from ninefold.envs.trial import rehearse
from ninefold.envs.types import Family, Task, Tool, Unjudgeable
from ninefold.errors import InputError
from ninefold.harnesses.demonstrations import Demonstrator, TooLong, Unfit
from ninefold.harnesses.harness import Harness, characters
from ninefold.harnesses.messages import Opening
from ninefold.harnesses.rotation import Rotation
from ninefold.harnesses.tokens.codec import Codec
from ninefold.rl.domain import DomainConfig
from ninefold.rl.stages.pretraining import pieces
from ninefold.tables import TaskTable
from ninefold.targets import blamed

_TASKS_TO_TRY = 32
_DRAWS_FOR_BOTH_SIDES = 200
_SLOW_FACTOR = 100
_log = logging.getLogger(__name__)


class Examples(NamedTuple):
    """Some tasks of one family in one part of a domain."""

    family: Family
    tools: tuple[Tool, ...]
    tasks: list[Task]
    part: Part


def affordable(count: int, slow: bool) -> int:
    return max(1, count // _SLOW_FACTOR) if slow else count


def examples_of(data: Data) -> dict[str, list[Examples]]:
    """By domain: a file's first rows, or some of the hardest generated tasks. A user's code is tried on them."""
    return {name: [each for part in parts for each in _examples(data, part)] for name, parts in data.parts.items()}


def _examples(data: Data, part: Part) -> Iterator[Examples]:
    found: dict[str, list[tuple[str, Task]]] = {}
    for table in part.tables:
        for row, task in table.numbered():
            if len(own := found.setdefault(task.env, [])) < affordable(_TASKS_TO_TRY, data.families[task.env].slow):
                own.append((f"{table.source}, row {row}", task))
    if not part.tables:
        with blaming(part.family, f"envs.{part.family.name}"):
            found[part.family.name] = [(f"envs.{part.family.name}", task) for task in _generated(part)]
    for name, tried in found.items():
        family, tasks = data.families[name], [task for _, task in tried]
        if is_custom(family):
            _rehearse(family, tried)
        with blaming(family, tried[-1][0]), contextlib.closing(family.open(tasks[-1])) as env:
            tools = env.tools
        yield Examples(family, tools, tasks, part)


def _generated(part: Part) -> list[Task]:
    family, levels = part.family, [*(part.config.levels or ()), *(part.config.sft_levels or ())]

    def draw(count: int, levels: Sequence[int]) -> Iterator[Task]:
        rng = seeds.stream("examples")
        return (family.generate(rng, level) for level in itertools.islice(itertools.cycle(levels), count))

    tasks = list(draw(affordable(_TASKS_TO_TRY, family.slow), [max(levels)]))
    if is_custom(family):
        if tasks != list(draw(len(tasks), [max(levels)])):
            raise InputError(f"envs.{family.name}: generate() must take all its randomness from `rng`")
        for chosen in (part.config.levels or (), part.config.sft_levels or ()):
            sides = (split_of(task.key) for task in draw(_DRAWS_FOR_BOTH_SIDES, chosen))
            first = next(sides)
            if all(side == first for side in sides):
                raise InputError(f"envs.{family.name}: makes too few different tasks to both train and hold out")
        tasks[:0] = draw(len(set(levels)) - 1, sorted(set(levels)))
    return tasks


def _rehearse(family: Family, tried: list[tuple[str, Task]]) -> None:
    for where, task in tried:
        with blamed(where):
            rehearse(family, task, solved=can_solve(family, task), pausing=True)
    solved = sum(can_solve(family, task) for _, task in tried)
    solver = "its solver passes" if solved == len(tried) else f"{solved} have a solution for the cold start"
    _log.info("envs.%s, on %d tasks: %s, doing nothing fails, and snapshots restore", family.name, len(tried), solver)


class Fitting:
    def __init__(self, config: Config, codec: Codec, rotation: Rotation) -> None:
        self._config, self._codec, self._demonstrator = config, codec, Demonstrator(codec, config.max_context)
        self._harnesses, self._effort = rotation.examples(), max(config.efforts.values(), key=len)
        self._too_long = f"need more than max_context={config.max_context} tokens"

    def check(self, data: Data, examples: dict[str, list[Examples]]) -> None:
        """A file's rows that are too long are left out, and counted. Anything else that does not fit is refused."""
        config = self._config
        if data.text:
            longest, counts = max(config.pretrain.contexts), map(len, map(self._codec.plain, pieces(data.text)))
            if not any(total >= longest for total in itertools.accumulate(counts)):
                raise InputError(f"data.text: {config.data.text} is shorter than a context of {longest} tokens")
        for harness in self._harnesses:
            limit = characters(harness.truncation.limit, config.max_context)
            if long := [skill.name for skill in harness.skills.library if len(skill.body) > limit]:
                words = "Harness %s cuts results at %d characters, and the skill %s is longer."
                _log.warning(words, harness.name, limit, long[0])
        if table := data.conversations:
            table.leave_out(
                lambda _, talk: any(
                    len(talk.segment(harness, self._codec, self._effort).tokens) > config.max_context
                    for harness in self._harnesses
                ),
                self._too_long,
            )
            if not any(True for _ in table):
                raise InputError(f"data.sft: all rows of {table.source} {self._too_long}")
        for name, own in examples.items():
            for each in own:
                self._check_tasks(name, config.domains[name], each)

    def _check_tasks(self, name: str, domain: DomainConfig, examples: Examples) -> None:
        family, harnesses = examples.family, self._harnesses
        if not examples.tools:
            # With no tools, harnesses differ only in the length of their prompts.
            harnesses = [max(harnesses, key=self._prompt_length)]
        turns, (cap, reply_cap), over_cap = itertools.cycle(harnesses), domain.caps(family.name), list[int]()

        def try_task(where: str, task: Task, chosen: Sequence[Harness]) -> None:
            for harness in chosen:
                if (spent := self._spent(where, family, task, harness)) > cap:
                    over_cap.append(spent)
                if examples.tools and reply_cap and spent > reply_cap:
                    raise InputError(
                        f"domains.{name}.max_reply_tokens: is {reply_cap}, and calls count towards it. "
                        f"Solving a {family.name} task takes {spent}"
                    )

        def is_too_long(table: TaskTable, row: int, task: Task) -> bool:
            if task.env != family.name or (room > 0 and row >= _TASKS_TO_TRY and _size(task) <= room):
                return False
            try:
                try_task(f"{table.source}, row {row}", task, [next(turns)] if family.slow else harnesses)
            except TooLong:
                return True
            return False

        room = self._sure_room(family, harnesses[0])
        for table in examples.part.tables:
            table.leave_out(lambda row, task: is_too_long(table, row, task), self._too_long)  # noqa: B023
        if not examples.part.tables:
            where = f"{examples.part.key}.levels"
            try:
                for task in examples.tasks:
                    try_task(where, task, harnesses)
            except TooLong as error:
                raise InputError(f"{where}: {error}") from error
        if over_cap and (examples.part.tables or is_custom(family)):
            words = "domains.%s.max_tokens is %d, and solving a task can take %d. A longer episode gets -1."
            _log.warning(words, name, cap, max(over_cap))

    def _spent(self, where: str, family: Family, task: Task, harness: Harness) -> int:
        """The tokens that the solver writes."""
        with blamed(where, TooLong) if is_custom(family) or harness.modules else contextlib.nullcontext():
            try:
                if not can_solve(family, task):
                    self._demonstrator.check_opening(family, task, harness, self._effort)
                    return 0
                segments = self._demonstrator.demonstrate(family, task, harness, self._effort, 1.0)
            except TooLong:
                raise
            except (Unfit, Unjudgeable) as error:
                raise InputError(f"{where}: {error} (harness {harness.name})") from error
        return sum(len(segment.sampled) for segment in segments)

    def _prompt_length(self, harness: Harness) -> int:
        return len(self._codec.opening(Opening(f"{harness.prompt}\n\n{harness.instructions.text}", "")))

    def _sure_room(self, family: Family, harness: Harness) -> int:
        """A plain question of this many bytes fits, since no token is less than a byte. So most are never encoded."""
        if family.name != "reasoning" or is_custom(family) or harness.modules:
            return -1
        try:
            (frame,) = self._demonstrator.demonstrate(family, question_task("?", "0"), harness, self._effort, 1.0)
        except TooLong:
            return -1
        return self._config.max_context - len(frame.tokens) - 16


def _size(task: Task) -> int:
    return len("\n".join(map(str, [task.prompt, task.data["answer"], *task.data["steps"]])).encode())
