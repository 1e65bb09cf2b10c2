"""The entries of the config's `envs`, as task families: a user's own `Env`, verifier or reward function."""

import contextlib
import copy
import functools
import json
import logging
import random
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ninefold.core import seeds
from ninefold.core.errors import InputError, ServiceLost
from ninefold.core.redaction import redacted
from ninefold.core.user_code.calls import call_user
from ninefold.core.user_code.digests import fingerprint_command
from ninefold.core.user_code.targets import Target, user_code_errors
from ninefold.data.keys import text_key
from ninefold.data.messages import as_message_list
from ninefold.data.pictures.rows import with_pictures
from ninefold.data.questions.earlier_messages import without_earlier_messages
from ninefold.data.questions.prompts import question_of, system_of, with_plain_columns
from ninefold.data.reading.cells import check_json, first_key, text_field
from ninefold.data.reading.columns import ACCEPTED, ANSWER, CHOICE_ANSWER, EXACT_ANSWER, QUESTION
from ninefold.envs.custom.mcp import McpEnv
from ninefold.envs.custom.methods import has_coroutines, overrides
from ninefold.envs.custom.verdicts import fields_of, run_grader
from ninefold.envs.custom.verifiers.family import VerifiersFamily
from ninefold.envs.env import Env
from ninefold.envs.types import EARLIER, Answer, Environment, Snapshot, Solution, Task, TaskFamily, TaskLists, Verdict
from ninefold.envs.validate import VerifierCrashed, validate_task

UNGRADED = "ungraded"
_GRADERS = ("verifier", "reward")
_TASKS_TO_TRY = 4
_log = logging.getLogger(__name__)


class UserFamily(TaskFamily):
    """The family of a user's `Env`; or, with no `target`, of a file's prompts that are answered in one reply.

    Every call into the `Env` has a time limit and gets a copy of the task, and what it returns is checked.
    """

    is_user_code = True
    reads_rows = True

    def __init__(self, name: str, target: Target | None) -> None:
        self.name = name
        self.domain = name
        self._target = target
        env = self._env
        if not isinstance(env, Env):
            raise InputError(f"envs.{name}._target_: must make a subclass of ninefold.Env")
        self.max_level = env.max_level
        self.words = tuple(env.words)
        self.slow = env.slow
        self.most_open = env.most_open
        # A pause would tear down what the saved state still refers to.
        self.can_pause = env.can_pause and not overrides(env, Env, "teardown")
        self.has_user_turns = overrides(env, Env, "user_turn")
        self.is_async = has_coroutines(env, "user_turn")
        self._system = env.system_prompt if isinstance(env.system_prompt, str) else ""
        if isinstance(env, McpEnv) and (self.has_user_turns or overrides(env, Env, "teardown")):
            raise InputError(f"envs.{name}: an McpEnv's state is its server's, so it takes no user_turn or teardown")
        # An `Env` may have an option or a tool of its own by this name.
        self.uses_judge = type(env).uses_judge is True and env.uses_judge
        if target:
            self.has_user_tools = True
            command = env.server_command if isinstance(env, McpEnv) else ()
            self.fingerprint = target.fingerprint | fingerprint_command(target.key, command)

    @property
    def _env(self) -> Env:
        return self._target.value if self._target else Env()

    @property
    def uses_sandbox(self) -> bool:
        return False

    def generate(self, rng: random.Random, level: int) -> Task:
        with user_code_errors(f"envs.{self.name}", ServiceLost):
            fields = call_user("generate()", functools.partial(self._env.generate, rng, level))
        prompt = fields.get("prompt") if isinstance(fields, dict) else None
        if not (isinstance(prompt, str) or as_message_list(prompt)):
            raise TypeError("generate() must return a dict with text or messages in `prompt`")
        fields, pictures = with_pictures(fields, Path(), key="prompt")
        if pictures:
            fields["images"] = list(map(repr, pictures))
        text = json.dumps(fields, sort_keys=True)
        if json.loads(text) != fields:
            raise TypeError("generate() must return only what JSON can hold: no tuples, and keys that are text")
        check_json(fields)
        # The key is stored, and decides the split, so no secret may be part of it.
        key = redacted(str(fields.get("task_key", text)))
        if not isinstance(prompt, str):
            fields |= _fields_of_messages(fields["prompt"], fields.get("system"))
        return self._with_system(Task(self.name, key, fields["prompt"], fields, level))

    def read(self, row: Mapping[str, Any]) -> Task:
        """The task is the row, with `prompt` and `answer` filled in from whatever the file calls them."""
        row, earlier = without_earlier_messages(dict(row))
        row = with_plain_columns(row)
        shown = row
        if self._target:
            # An Env's other columns may be secrets, so it shows only the prompt.
            public = (first_key(row, *QUESTION), "system")
            shown = {column: value for column, value in row.items() if column in public}
        data = json.loads(json.dumps(row, default=str))
        data["prompt"] = question_of(shown or row)
        column = first_key(row, *ANSWER, *EXACT_ANSWER, *ACCEPTED, *CHOICE_ANSWER)
        if column and row[column] not in (None, ""):
            is_nested = isinstance(row[column], dict | list)
            data["answer"] = data[column] if is_nested else text_field(row, column).strip()
        data.pop(EARLIER, None)
        if earlier:
            data[EARLIER] = earlier
        said = "\n".join([*(message["content"] for message in earlier), data["prompt"]])
        key = text_field(row, "task_key") if "task_key" in row else text_key(said)
        return self._with_system(Task(self.name, key, data["prompt"], data).with_system(system_of(shown)))

    def _with_system(self, task: Task) -> Task:
        return task if task.system else task.with_system(self._system)

    def open(self, task: Task) -> Environment:
        return self._env.open(fields_of(task))

    def verify(self, task: Task, snapshot: Snapshot) -> Verdict:
        verdict = run_grader("verify()", self._env.verify, task, snapshot, idle=not snapshot.get("reply"))
        _check_judge(self, verdict, f"envs.{self.name}")
        return verdict

    def can_solve(self, task: Task | None = None) -> bool:
        """An `Env` may have no solver, and a row for a reward function no answer."""
        if self._target:
            return type(self._env).solve is not Env.solve
        return task is not None and isinstance(task.data.get("answer"), str)

    def has_bare_answer(self, task: Task | None = None) -> bool:
        return self._target is None

    def solve(self, task: Task, care: float) -> Solution:
        if not self._target:
            yield Answer(task.data["answer"])
            return
        solution = call_user("solve()", functools.partial(self._env.solve, fields_of(task), care))
        observation: Any = None
        while True:
            try:
                action = call_user("solve()", functools.partial(solution.send, observation))
            except StopIteration:
                raise TypeError("solve() must end by yielding an Answer, to which the user says no more") from None
            observation = yield action


class UngradedPrompts(UserFamily):
    """The family of a file that has no answers. That does for distillation, which needs no scores."""

    is_user_code = False

    def __init__(self) -> None:
        super().__init__(UNGRADED, None)

    def verify(self, task: Task, snapshot: Snapshot) -> Verdict:
        return Verdict(0.0, "there is no answer to grade it by")

    def can_solve(self, task: Task | None = None) -> bool:
        return False

    def check_config(self) -> None:
        raise InputError(f"data.general: {UNGRADED} generates no tasks, so it needs a file of prompts")


class UserGradedFamily(TaskFamily):
    """A family with a user's verifier, or reward function, in place of its own. All else is the wrapped family's."""

    is_user_code = True
    has_user_grader = True

    def __init__(self, family: TaskFamily, kind: str, grader: Target) -> None:
        """`kind` is "verifier" or "reward"."""
        grader.check_signature("task", "reply" if kind == "reward" else "state")
        self._family = family
        self._kind = kind
        self._grader = grader
        # The checks ask of each row under every harness, and a user's grader may be slow or paid for.
        self._solvable: dict[int, bool] = {}
        self._warned = False

        self.name = family.name
        self.domain = family.domain
        self.max_level = family.max_level
        self.words = family.words
        self.slow = family.slow
        self.most_open = family.most_open
        self.can_pause = family.can_pause
        self.has_user_turns = family.has_user_turns
        self.is_async = family.is_async
        self.has_user_tools = family.has_user_tools
        self.config = family.config
        self.brings_agent = family.brings_agent
        self.lists_tasks = family.lists_tasks
        self.reads_rows = family.reads_rows
        self.defers_solving = family.defers_solving
        # The grader replaces a built-in environment's judge too. A user's Env that asks for the judge keeps it.
        self.uses_judge = family.uses_judge and family.is_user_code
        self.fingerprint = {**family.fingerprint, **grader.fingerprint}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_solvable": {}}

    def verify(self, task: Task, snapshot: Snapshot) -> Verdict:
        if self._kind == "reward" and "reply" not in snapshot:
            raise InputError(f"{self._grader.key}: {task.env} is not judged on a reply, so give it a `verifier`")
        work = snapshot["reply"] if self._kind == "reward" else snapshot
        verdict = run_grader(self._grader.key, self._grader.value, task, work, idle=not snapshot.get("reply"))
        _check_judge(self, verdict, self._grader.key)
        return verdict

    def can_solve(self, task: Task | None = None) -> bool:
        """The solver was not written for this grader, so it counts only where it passes."""
        if not self._family.can_solve(task):
            return False
        digest = seeds.derive(task)
        if digest not in self._solvable:
            self._solvable[digest] = self._solver_passes(task)
        return self._solvable[digest]

    def _solver_passes(self, task: Task | None) -> bool:
        """With no task, a generated one stands for them all, unless the grader happens to crash on it."""
        generated = (self._family.generate(random.Random(seed), 1) for seed in range(_TASKS_TO_TRY))
        with user_code_errors(self._grader.key):
            for each in [task] if task else generated:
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

    @property
    def uses_sandbox(self) -> bool:
        return self._family.uses_sandbox

    def generate(self, rng: random.Random, level: int) -> Task:
        return self._family.generate(rng, level)

    def open(self, task: Task) -> Environment:
        return self._family.open(task)

    def solve(self, task: Task, care: float) -> Solution:
        return self._family.solve(task, care)

    def for_demonstrations(self) -> TaskFamily:
        wrapper = copy.copy(self)
        wrapper._family = self._family.for_demonstrations()
        return wrapper

    def solution_is_worth_imitating(self, task: Task) -> bool:
        return self._family.solution_is_worth_imitating(task)

    def has_bare_answer(self, task: Task | None = None) -> bool:
        return self._family.has_bare_answer(task)

    def check_config(self) -> None:
        self._family.check_config()

    def listed_tasks(self) -> TaskLists:
        return self._family.listed_tasks()

    def read(self, row: Mapping[str, Any]) -> Task:
        return self._family.read(row)

    def check_data(self, task: Task) -> None:
        self._family.check_data(task)

    def listed_solutions(self, task: Task) -> list[str]:
        return self._family.listed_solutions(task)

    def portable(self, task: Task) -> Task:
        return self._family.portable(task)


def with_user_families(built_in: Mapping[str, TaskFamily], entries: Mapping[str, Any]) -> dict[str, TaskFamily]:
    """Return the built-in families, with the entries of `envs` added to them or wrapped round them."""
    families = dict(built_in)
    for name, entry in entries.items():
        key = f"envs.{name}"
        if not re.fullmatch(r"[\w-]+", name) or not isinstance(entry, dict) or not entry:
            raise InputError(f"{key}: needs a plain name, and a `_target_`, a `verifier`, a `reward` or `verifiers`")
        graders = [kind for kind in _GRADERS if kind in entry]
        env_spec = {part: value for part, value in entry.items() if part not in _GRADERS}
        if len(graders) > 1:
            raise InputError(f"{key}: takes a `verifier` or a `reward`, not both")
        if env_spec and name in built_in:
            raise InputError(f"{key}: is built in, so it takes only a `verifier` or a `reward`; or choose a new name")
        if "verifiers" in entry:
            families[name] = VerifiersFamily(name, entry)
        elif name not in built_in:
            families[name] = UserFamily(name, Target(key, env_spec) if env_spec else None)
        for kind in graders:
            families[name] = UserGradedFamily(families[name], kind, Target(f"{key}.{kind}", entry[kind], called=True))
    return families


def check_envs_used(entries: Collection[str], used: Collection[str | None], key: str) -> None:
    """Refuse `envs` of which none is used, since a built-in grader would stand in for the user's unnoticed.

    An entry with a built-in name needs no choosing, so it is not among `entries`. `key` is the setting that chooses.
    """
    if entries and not any(name in used for name in entries):
        name = next(iter(entries))
        raise InputError(f"envs.{name}: nothing uses it; set {key}={name}")


def family_errors(family: TaskFamily, where: str) -> contextlib.AbstractContextManager[None]:
    """Report an error in a user's family as bad input at `where`. One in a built-in family keeps its traceback."""
    return user_code_errors(where) if family.is_user_code else contextlib.nullcontext()


def _fields_of_messages(messages: Any, system: Any) -> dict[str, Any]:
    """Return the `prompt`, `system` and earlier messages of a task whose prompt is a list of messages."""
    row, earlier = without_earlier_messages({"prompt": messages, "system": system})
    row = with_plain_columns(row)
    if "completion" in row:
        raise TypeError("the last message of a `prompt` must be the user's")
    return {"prompt": row["question"], "system": row["system"] or "", EARLIER: earlier}


def _check_judge(family: TaskFamily, verdict: Verdict, key: str) -> None:
    """Refuse a provisional verdict that no judge will replace, since it would count as a pass."""
    if verdict.provisional and not family.uses_judge:
        raise InputError(
            f"{key}: returned a provisional Verdict, which needs the judge; set `uses_judge = True` on your Env class"
        )
