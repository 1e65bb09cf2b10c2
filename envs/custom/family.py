"""The entries of `envs`, as families of tasks."""

import contextlib
import functools
import inspect
import json
import logging
import random
import re
from collections.abc import Collection, Mapping
from typing import Any

from ninefold.core import seeds
from ninefold.core.errors import InputError, ServiceLost
from ninefold.core.redaction import redacted
from ninefold.core.user_code.calls import call_user
from ninefold.core.user_code.digests import identify_command
from ninefold.core.user_code.targets import Target, user_code_errors
from ninefold.data.keys import key_of
from ninefold.data.reading.columns import ACCEPTED, ANSWER, CHOICE_ANSWER, EXACT_ANSWER, QUESTION
from ninefold.data.reading.values import Row, check_json, first_key, text_field
from ninefold.data.shapes import question_of, system_of, unpacked
from ninefold.envs.custom.env import Env
from ninefold.envs.custom.verdicts import fields_of, graded
from ninefold.envs.types import Answer, Environment, Snapshot, Solution, Task, TaskFamily, Verdict
from ninefold.envs.validate import VerifierCrashed, validate_task

_GRADERS = ("verifier", "reward")
_TASKS_TO_TRY = 4
_log = logging.getLogger(__name__)


class Custom:
    """A user's `Env`; or, with none, prompts from a file that are answered in one reply."""

    def __init__(self, name: str, target: Target | None) -> None:
        self.name = self.domain = name
        self._target, env = target, target.value if target else Env()
        if not isinstance(env, Env):
            raise InputError(f"envs.{name}._target_: must make a subclass of ninefold.Env")
        self.slow, self.max_level, self.words = env.slow, env.max_level, tuple(env.words)
        self.most_open = env.most_open
        self.can_pause = env.can_pause
        self.answers_from_rows = target is None
        self.identity = target and target.identity | identify_command(target.key, getattr(env, "server_command", ()))

    @property
    def _env(self) -> Env:
        return self._target.value if self._target else Env()

    def generate(self, rng: random.Random, level: int) -> Task:
        with user_code_errors(f"envs.{self.name}", ServiceLost):
            made = call_user("generate()", functools.partial(self._env.generate, rng, level))
        if not isinstance(made, dict) or not isinstance(made.get("prompt"), str):
            raise TypeError("generate() must return a dict with text in `prompt`")
        text = json.dumps(made, sort_keys=True)
        if json.loads(text) != made:
            raise TypeError("generate() must return only what JSON can hold: no tuples, and keys that are text")
        check_json(made)
        # The key is stored, and decides the split, so no secret may be part of it.
        key = redacted(str(made.get("task_key", text)))
        return Task(self.name, key, made["prompt"], made, level)

    def read(self, row: Row) -> Task:
        """The task is the row, with `prompt` and `answer` filled in from whatever the file calls them."""
        row = unpacked(row)
        # An Env's other columns may be secrets, so it shows only the prompt.
        shown = {key: row[key] for key in row if not self._target or key in (first_key(row, *QUESTION), "system")}
        data = json.loads(json.dumps(row, default=str)) | {"prompt": question_of(shown or row)}
        key = first_key(row, *ANSWER, *EXACT_ANSWER, *ACCEPTED, *CHOICE_ANSWER)
        if key and row[key] not in (None, ""):
            data["answer"] = data[key] if isinstance(row[key], dict | list) else text_field(row, key).strip()
        key = text_field(row, "task_key") if "task_key" in row else key_of(data["prompt"])
        return Task(self.name, key, data["prompt"], data).with_system(system_of(shown))

    def open(self, task: Task) -> Environment:
        return self._env.open(fields_of(task))

    def verify(self, task: Task, snapshot: Snapshot) -> Verdict:
        return graded("verify()", self._env.verify, task, snapshot, idle=not snapshot.get("reply"))

    def can_solve(self, task: Task | None) -> bool:
        """For `None`, any task that it generates."""
        if self._target:
            return type(self._env).solve is not Env.solve
        return task is not None and isinstance(task.data.get("answer"), str)

    def solve(self, task: Task, care: float) -> Solution:
        if not self._target:
            yield Answer(task.data["answer"])
            return
        solution = call_user("solve()", functools.partial(self._env.solve, fields_of(task), care))
        result: Any = None
        while True:
            try:
                action = call_user("solve()", functools.partial(solution.send, result))
            except StopIteration:
                raise TypeError("solve() must end by yielding an Answer") from None
            result = yield action


class Regraded:
    """A family with a user's verifier, or reward function, in place of its own."""

    def __init__(self, family: TaskFamily, kind: str, grader: Target) -> None:
        self._family, self._kind, self._grader = family, kind, grader
        _check_signature(grader, "reply" if kind == "reward" else "state")
        self.identity = [getattr(family, "identity", None), kind, grader.identity]
        # The checks ask of each row under every harness, and a user's grader may be slow or paid for.
        self._solvable: dict[int, bool] = {}
        self._warned = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_solvable": {}}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._family, name)

    def can_solve(self, task: Task | None) -> bool:
        """The solver was not written for this grader, so it counts only where it passes."""
        if hasattr(self._family, "can_solve") and not self._family.can_solve(task):
            return False
        if (digest := seeds.derive(task)) not in self._solvable:
            self._solvable[digest] = self._passes(task)
        return self._solvable[digest]

    def _passes(self, task: Task | None) -> bool:
        """With no task, a generated one stands for them all, unless the grader happens to crash on it."""
        tasks = [task] if task else (self._family.generate(random.Random(seed), 1) for seed in range(_TASKS_TO_TRY))
        with user_code_errors(self._grader.key):
            for each in tasks:
                try:
                    validate_task(self, each, solved=True)
                except VerifierCrashed as error:
                    if not self._warned:
                        _log.warning("%s, on the task %.80r: %s", self._grader.key, each.prompt, error)
                        self._warned = True
                    continue
                except ValueError:
                    return False
                return True
        return False

    def verify(self, task: Task, snapshot: Snapshot) -> Verdict:
        if self._kind == "reward" and "reply" not in snapshot:
            raise InputError(f"{self._grader.key}: {task.env} is not judged on a reply, so give it a `verifier`")
        work = snapshot["reply"] if self._kind == "reward" else snapshot
        return graded(self._grader.key, self._grader.value, task, work, idle=not snapshot.get("reply"))


def customized(built_in: Mapping[str, TaskFamily], entries: Mapping[str, Any]) -> dict[str, TaskFamily]:
    families = dict(built_in)
    for name, entry in entries.items():
        key = f"envs.{name}"
        if not re.fullmatch(r"[\w-]+", name) or not isinstance(entry, dict) or not entry:
            raise InputError(f"{key}: needs a plain name, and a `_target_`, a `verifier` or a `reward`")
        graders = [kind for kind in _GRADERS if kind in entry]
        own = {part: value for part, value in entry.items() if part not in _GRADERS}
        if len(graders) > 1:
            raise InputError(f"{key}: takes a `verifier` or a `reward`, not both")
        if own and name in built_in:
            raise InputError(f"{key}: is built in, so it takes only a `verifier` or a `reward`; or choose a new name")
        if name not in built_in:
            families[name] = Custom(name, Target(key, own) if own else None)
        for kind in graders:
            families[name] = Regraded(families[name], kind, Target(f"{key}.{kind}", entry[kind], called=True))
    return families


def check_used(entries: Collection[str], used: Collection[str | None], key: str) -> None:
    """Refuse `envs` of which none is used, since a built-in grader would stand in for the user's unnoticed.

    An entry with a built-in name needs no choosing, so it is not among `entries`. `key` is the setting that chooses.
    """
    if entries and not any(name in used for name in entries):
        name = next(iter(entries))
        raise InputError(f"envs.{name}: nothing uses it; set {key}={name}")


def is_custom(family: TaskFamily) -> bool:
    return isinstance(family, Custom | Regraded)


def blaming(family: TaskFamily, where: str) -> contextlib.AbstractContextManager[None]:
    """A fault in a user's code is bad input. One in ours keeps its traceback."""
    return user_code_errors(where) if is_custom(family) else contextlib.nullcontext()


def _check_signature(grader: Target, work: str) -> None:
    try:
        inspect.signature(grader.value).bind("task", work)
    except TypeError as error:
        raise InputError(f"{grader.key}: is called as f(task, {work}): {error}") from None
