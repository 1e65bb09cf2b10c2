"""Measuring the tasks and conversations before training, and checking that they fit. Nothing is cut to fit."""

import contextlib
import itertools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ninefold.core import seeds
from ninefold.core.errors import InputError
from ninefold.core.user_code.targets import user_code_errors
from ninefold.envs.general.answer_format import with_answer_format
from ninefold.envs.types import Task, TaskFamily, Unjudgeable
from ninefold.harnesses.conversations import Conversation
from ninefold.harnesses.demonstrations import Demonstrator, SolverFailed, TooLong
from ninefold.harnesses.harness import Harness, character_limit
from ninefold.harnesses.messages import END_THINK, THINK, Opening
from ninefold.harnesses.rotation import Rotation
from ninefold.harnesses.tokens.segments import Segment
from ninefold.pipeline.checks.examples import TASKS_TO_TRY, Examples
from ninefold.pipeline.config import Config
from ninefold.pipeline.datasets import RunData
from ninefold.pipeline.tables import Table, TaskTable, name_rows
from ninefold.rl.algorithms.pretraining import gathering_window, pieces
from ninefold.rl.models.storage.base import StartingModel
from ninefold.rl.rollout.gateway.trial import first_prompt

SHORT_BYTES = 1024
"""A question's prompt and solution need not be measured if each has fewer bytes than this, and than its limits."""
_FRAMING = 32
"""More than the tokens that an answer's marker and a turn's boundaries take."""
_log = logging.getLogger(__name__)


class Size(NamedTuple):
    """An episode's lengths, in tokens."""

    read: int = 0
    """What its longest context holds, but for what the policy writes."""
    written: int = 0
    reply: int = 0
    """The part of `written` that is outside thinking."""


@dataclass
class Measurements:
    """The sizes in a run's data."""

    tasks: dict[tuple[str, str], Size] = field(default_factory=dict)
    """The largest, by domain and environment."""
    episodes: list[Size] = field(default_factory=list)
    """Each task that was measured, under each harness."""
    conversation: int = 0
    outside_agents: set[str] = field(default_factory=set)
    """The environments that an outside agent may play. A solver's episode says little of how long those will be."""


class _Cap(NamedTuple):
    """A limit that training would put on what the policy writes."""

    key: str
    tokens: int
    reply_only: bool
    """Whether it leaves thinking out."""

    def counted(self, size: Size) -> int:
        return size.reply if self.reply_only else size.written


class DryRun:
    """Plays each task with its solver, in a context of `window` tokens, to measure it."""

    def __init__(self, config: Config, base: StartingModel, rotation: Rotation, window: int, *, training: bool) -> None:
        self._config = config
        self._renderer = base.renderer
        self._window = window
        self._training = training
        self._demonstrator = Demonstrator(base.renderer, window, recorded=True)
        self._harnesses = rotation.examples()
        self._rotation = rotation
        self._measured: list[Size] = []
        self._effort = max(config.efforts.values(), key=len)
        # A model that nothing has taught to think does its working in the reply.
        self._can_think = "sft" in config.stages or THINK not in base.new_markers
        limit = f"max_context={window}" if config.max_context else f"the model's context of {window}"
        self._too_long = f"need more than {limit} tokens"

    def check(self, data: RunData, examples: Mapping[str, list[Examples]]) -> Measurements:
        """Measure the data. Rows that are too long are left out of training, and any other misfit is refused."""
        self._check_text(data.text)
        self._check_skills()
        found = Measurements(episodes=self._measured)
        if data.conversations:
            found.conversation = self._longest_conversation(data.conversations)
        for domain, domain_examples in examples.items():
            for each in domain_examples:
                key = (domain, each.family.name)
                sizes = self._try_outside_agents(each)
                if sizes:
                    found.outside_agents.add(each.family.name)
                if not each.family.brings_agent:
                    sizes.append(self._measure_tasks(domain, each))
                found.tasks[key] = _largest([found.tasks.get(key, Size()), *sizes])
        return found

    def _check_text(self, text: str) -> None:
        pretrain = self._config.pretrain
        if pretrain.gathering:
            shortest = len(gathering_window(seeds.stream(), self._renderer, 0).tokens)
            if min(pretrain.contexts) < shortest:
                raise InputError(f"pretrain.contexts: with pretrain.gathering, each must be at least {shortest} tokens")
        if not text:
            return
        longest = max(self._config.pretrain.contexts)
        counts = (len(self._renderer.plain(piece)) for piece in pieces(text))
        if not any(total >= longest for total in itertools.accumulate(counts)):
            raise InputError(f"data.text: {self._config.data.text} is shorter than a context of {longest} tokens")

    def _check_skills(self) -> None:
        for harness in self._harnesses:
            limit = character_limit(harness.truncation.limit, self._window)
            too_long = [skill.name for skill in harness.skills.library if len(skill.body) > limit]
            if too_long:
                message = "Harness %s cuts results at %d characters, and the skill %s is longer."
                _log.warning(message, harness.name, limit, too_long[0])

    def _longest_conversation(self, table: Table[Conversation]) -> int:
        """Leave out the conversations that do not fit, and return the length of the longest that does."""
        lengths = {}
        for row, conversation in table.numbered():
            segments = (conversation.segment(harness, self._renderer, self._effort) for harness in self._harnesses)
            lengths[row] = max(len(segment.tokens) for segment in segments)
        table.leave_out(lambda row, _: lengths[row] > self._window, self._too_long)
        kept = [lengths[row] for row, _ in table.numbered()]
        if not kept:
            raise InputError(f"data.sft: all rows of {table.source} {self._too_long}")
        return max(kept)

    def _try_outside_agents(self, examples: Examples) -> list[Size]:
        """Start each agent that may play a family's tasks, on the longest, and measure its first request."""
        family = examples.family
        tasks = examples.tasks
        if family.lists_tasks:
            # No other check measures its rows. One that may not fit is left to be cut off.
            rows = itertools.chain(*examples.part.tables)
            tasks = tasks + [row for row in rows if 2 * len(row.full_prompt.encode()) < self._window]
        task = max(tasks, key=lambda task: len(task.full_prompt))
        sizes = []
        for harness in self._rotation.for_gateway(family.name):
            length = len(first_prompt(family, task, harness, self._renderer, self._effort, self._window))
            if length >= self._window:
                raise InputError(
                    f"max_context: is {self._window}, and under the harness {harness.name} the first request for a "
                    f"{family.name} task has {length} tokens"
                )
            sizes.append(Size(length))
        self._measured += sizes
        return sizes

    def _measure_tasks(self, domain: str, examples: Examples) -> Size:
        """Return the largest size of a family's tasks: a file's every row, or the generated examples."""
        harnesses = self._harnesses
        if not examples.tools:
            # With no tools, harnesses differ only in the length of their prompts.
            harnesses = [max(harnesses, key=self._prompt_length)]
        if examples.part.tables:
            return _largest([self._measure_table(domain, examples, table, harnesses) for table in examples.part.tables])
        family = examples.family
        where = f"{examples.part.key}.levels"
        tasks = [with_answer_format(task, self._config.answer_format) for task in examples.tasks]
        try:
            largest = _largest([self._size(where, family, task, harnesses) for task in tasks])
        except TooLong as error:
            raise InputError(f"{where}: {error}") from error
        for cap in self._caps(domain, family):
            # A built-in environment may be capped below its most careful solution, but not below its calls.
            binding = family.is_user_code or (examples.tools and cap.reply_only)
            if binding and cap.counted(largest) > cap.tokens:
                raise InputError(
                    f"{cap.key}: is {cap.tokens}, and solving a {family.name} task takes {cap.counted(largest)} "
                    "tokens. Raise it, or set it to null"
                )
        return largest

    def _measure_table(self, domain: str, examples: Examples, table: TaskTable, harnesses: list[Harness]) -> Size:
        """Return the largest size among a file's rows of one family, and deal with those that do not fit."""
        family = examples.family
        caps = self._caps(domain, family)
        frame = self._prompt_length(harnesses[0]) + len(self._effort.encode()) + _FRAMING
        can_skip = family.solves_by_quoting and not harnesses[0].modules
        # Each row of a slow family is played under only one harness, in turn.
        harness_cycle = itertools.cycle(harnesses)
        sizes: dict[int, Size] = {}
        too_long = set()
        for row, task in table.numbered():
            if task.env != family.name:
                continue
            if can_skip and row >= TASKS_TO_TRY and self._surely_fits(family, task, frame, caps):
                continue
            try:
                chosen = [next(harness_cycle)] if family.slow else harnesses
                sizes[row] = self._size(f"{table.source}, row {row}", family, task, chosen)
            except TooLong:
                too_long.add(row)
        largest = _largest([Size(frame + SHORT_BYTES if can_skip else 0), *sizes.values()])
        if too_long and examples.part.config.file is None:
            # A file that is only scored loses no row. What does not fit is cut off, and scores 0.
            return largest._replace(read=self._window)
        if too_long and "sft" not in self._config.stages and not examples.tools:
            # With no cold start a solution is never trained, and leaving its row out would make the file easier.
            largest = largest._replace(written=self._window)
            too_long = {row for row in too_long if not self._prompt_fits(family, table[row], harnesses[0])}
        self._leave_out(table, too_long)
        for cap in caps:
            cut = [row for row, size in sizes.items() if cap.counted(size) > cap.tokens]
            if cut:
                raise InputError(
                    f"{cap.key}: is {cap.tokens}, which would cut the answers that {len(cut)} of the {table.size} rows "
                    f"of {table.source} give ({name_rows(cut)}). The longest takes {cap.counted(largest)} tokens. "
                    "Raise it, or set it to null"
                )
        return largest

    def _leave_out(self, table: TaskTable, too_long: set[int]) -> None:
        """Leave these rows out of training. Held-out ones stay, since losing the longest would raise the score."""
        table.leave_out(lambda row, _: row in too_long and table.is_trained(row), self._too_long)
        held_out = sorted(row for row in too_long if not table.is_trained(row))
        if held_out:
            table.warn(held_out, f"{self._too_long}, and are held out, so they are scored even if cut off")

    def _prompt_fits(self, family: TaskFamily, task: Task, harness: Harness) -> bool:
        try:
            self._demonstrator.opening(family, task, harness, self._effort)
        except TooLong:
            return False
        return True

    def _caps(self, domain: str, family: TaskFamily) -> list[_Cap]:
        if not self._training:
            return []
        config = self._config.domains[domain]
        max_tokens, max_reply_tokens = config.caps(family.name)
        caps = []
        if max_tokens:
            caps.append(_Cap(config.cap_key(domain, family.name, "max_tokens"), max_tokens, False))
        if max_reply_tokens:
            caps.append(_Cap(config.cap_key(domain, family.name, "max_reply_tokens"), max_reply_tokens, True))
        return caps

    def _surely_fits(self, family: TaskFamily, task: Task, frame: int, caps: list[_Cap]) -> bool:
        """Whether a task fits by its bytes alone. No token is less than a byte, so most need never be encoded."""
        prompt = len(task.full_prompt.encode())
        solution = max(len(text.encode()) for text in family.listed_solutions(task)) + _FRAMING
        room = min(SHORT_BYTES, *(cap.tokens for cap in caps), self._window - frame - prompt)
        return prompt <= SHORT_BYTES and solution <= room and not task.pictures

    def _size(self, where: str, family: TaskFamily, task: Task, harnesses: Sequence[Harness]) -> Size:
        """Measure a task under each harness. Raises TooLong if it does not fit the window."""
        if family.defers_solving:
            sizes = [self._untried_size(family, task, harnesses[0])]
        else:
            sizes = [self._count(self._episode(where, family, task, harness)) for harness in harnesses]
        self._measured += sizes
        return _largest(sizes)

    def _untried_size(self, family: TaskFamily, task: Task, harness: Harness) -> Size:
        """Measure a task by its shortest listed solution, since running every row's tests would take hours."""
        (opening,) = self._demonstrator.opening(family, task, harness, self._effort)
        written = min((len(self._renderer.plain(text)) + 1 for text in family.listed_solutions(task)), default=0)
        if len(opening.tokens) + written > self._window:
            raise TooLong
        return Size(len(opening.tokens), written, written)

    def _episode(self, where: str, family: TaskFamily, task: Task, harness: Harness) -> list[Segment]:
        """Return the solver's episode at full care; or, if there is no solver, the prompt alone."""
        has_user_code = family.is_user_code or harness.modules
        with user_code_errors(where, TooLong) if has_user_code else contextlib.nullcontext():
            try:
                if not family.can_solve(task):
                    return self._demonstrator.opening(family, task, harness, self._effort)
                return self._demonstrator.demonstrate(family, task, harness, self._effort, 1.0)
            except TooLong:
                raise
            except (SolverFailed, Unjudgeable) as error:
                raise InputError(f"{where}: {error} (harness {harness.name})") from error

    def _count(self, segments: Sequence[Segment]) -> Size:
        read = max(len(segment.tokens) - len(segment.sampled) for segment in segments)
        written = sum(len(segment.sampled) for segment in segments)
        return Size(read, written, sum(map(self._reply_length, segments)))

    def _reply_length(self, segment: Segment) -> int:
        """Count the tokens that the policy writes outside thinking."""
        length = 0
        thinking = False
        for token, written in zip(segment.tokens, segment.kinds, strict=True):
            marker = self._renderer.marker(token)
            if marker in (THINK, END_THINK):
                thinking = marker == THINK and self._can_think
            elif written and not thinking and token not in self._renderer.stop_ids:
                length += 1
        return length

    def _prompt_length(self, harness: Harness) -> int:
        return len(self._renderer.opening(Opening(f"{harness.prompt}\n\n{harness.instructions.text}".strip(), "")))


def _largest(sizes: Sequence[Size]) -> Size:
    """Return the largest of each length."""
    return Size(*map(max, zip(*sizes, strict=True)))
