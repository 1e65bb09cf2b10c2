"""`ninefold score`: grade ready-made responses with the verifiers that training uses."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ninefold.cli.launch import launch
from ninefold.core.errors import InputError
from ninefold.core.redaction import redacted
from ninefold.core.settings import check_bounds
from ninefold.data.reading.cells import text_field
from ninefold.data.reading.reader import ReadConfig, RowReader
from ninefold.envs.catalog import FAMILIES, build_families
from ninefold.envs.custom.family import check_envs_used, family_errors
from ninefold.envs.files import FileEnvironment
from ninefold.envs.general.grading.extraction import without_thinking
from ninefold.envs.sandboxes.shells import SandboxConfig
from ninefold.envs.task_files import read_numbered_tasks
from ninefold.envs.types import Snapshot, Task, TaskFamily, ToolError, Unjudgeable


@dataclass
class ScoreConfig:
    """The keys of `ninefold score`."""

    tasks: str | None = None
    """The file of tasks. It is required."""
    responses: str | None = None
    """The file of responses. It is required. A row has `task` (a row number in `tasks`, from 0) and `response`."""
    env: str | None = None
    """The entry of `envs` that reads and grades the tasks. With null, a row's columns decide how it is graded."""
    envs: dict[str, Any] = field(default_factory=dict)
    """Your own environments, verifiers and reward functions by name, as in a run."""
    data: ReadConfig = field(default_factory=ReadConfig)
    """How `tasks` is read. `encoding` and `skip_bad_rows` apply to `responses` too."""
    sandbox: SandboxConfig = field(default_factory=SandboxConfig)
    """Where the code in a response runs."""


def main(words: list[str]) -> None:
    """Run the command."""
    launch("plain", ScoreConfig, _print_scores, words)


def _print_scores(config: ScoreConfig) -> None:
    # All are graded before any is printed, so that bad input leaves standard output empty.
    lines = [json.dumps(score) for score in score_responses(config)]
    print(*lines, sep="\n")


def score_responses(config: ScoreConfig) -> Iterator[dict[str, Any]]:
    """Yield each response's task, reward and reason. The reward is None if the response cannot be graded."""
    if config.tasks is None:
        raise InputError("tasks: name a file")
    if config.responses is None:
        raise InputError("responses: name a file")
    check_bounds(config)
    known = build_families(config.sandbox, custom=config.envs)
    reader = RowReader(config.data)
    if config.env is not None and config.env not in config.envs:
        raise InputError("env: must be defined in `envs`")
    tasks = read_numbered_tasks(config.tasks, known, reader, config.env, training=False)
    reader.check_columns()
    check_envs_used(config.envs.keys() - FAMILIES.keys(), {task.env for task in tasks.values()}, "env")
    left_out = reader.left_out.get(config.tasks, {})
    count = len(tasks) + len(left_out)

    def read(row: dict[str, Any]) -> tuple[int, Snapshot | None]:
        index, response = _index_and_response(row, count)
        if index in left_out:
            return index, None
        family = known[tasks[index].env]
        with family_errors(family, f"{config.tasks}, row {index}"):
            return index, _final_state(family, tasks[index], response)

    # The other settings describe the task file's columns.
    responses = RowReader(ReadConfig(encoding=config.data.encoding, skip_bad_rows=config.data.skip_bad_rows))
    for index, state in list(responses.read(config.responses, read)):
        if state is None:
            yield {"task": index, "reward": None, "reason": f"its row is left out: {left_out[index]}"}
            continue
        try:
            family = known[tasks[index].env]
            with family_errors(family, f"{config.tasks}, row {index}"):
                verdict = family.verify(tasks[index], state)
        except Unjudgeable as error:
            yield {"task": index, "reward": None, "reason": str(error)}
            continue
        reward = None if verdict.provisional else verdict.score
        yield {"task": index, "reward": reward, "reason": redacted(verdict.reason)}


def _index_and_response(row: dict[str, Any], task_count: int) -> tuple[int, str]:
    index = row.get("task")
    if isinstance(index, str) and index.strip().isdecimal():
        index = int(index)
    response = row.get("response")
    if type(response) in (int, float):
        response = text_field(row, "response")
    if type(index) is not int or not 0 <= index < task_count:
        raise ValueError(f"`task` must be a row number from 0 to {task_count - 1}")
    if not isinstance(response, str):
        raise ValueError("`response` must be text")
    return index, response


def _final_state(family: TaskFamily, task: Task, response: str) -> Snapshot:
    """The environment's state after a response: the reply, or the text of the one file that the task asks for."""
    path = task.data.get("deliverable") or task.data.get("reported")
    with contextlib.closing(family.open(task)) as env:
        if family.has_user_tools:
            # In a user's tasks, those two keys mean nothing.
            path = None
        if (env.tools and not path) or family.has_user_turns:
            raise ValueError(f"a {task.env} task is judged on what the agent did, which a response cannot show")
        # In training, no verifier is given the thinking.
        env.submit(without_thinking(response))
        try:
            if path:
                assert isinstance(env, FileEnvironment)
                env.files.change({path: response})
        except ToolError as error:
            raise ValueError(str(error)) from None
        return env.snapshot()
