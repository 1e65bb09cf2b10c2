"""The outside agent of a harness that has a `program`."""

import re
from collections.abc import Mapping

from ninefold.core.user_code.calls import CallFailed
from ninefold.data.pictures.text import without_pictures
from ninefold.envs.coding.terminal import TerminalEnv
from ninefold.envs.outside_agent import AgentCutOff, Gateway, OutsideAgent
from ninefold.envs.sandboxes.base import SandboxLimits, SandboxMissing
from ninefold.envs.sandboxes.installations import find_installation
from ninefold.envs.sandboxes.programs import PORT, Launch
from ninefold.envs.types import Task
from ninefold.harnesses.harness import PLACEHOLDER, Program

_HOME = "/home/agent"
"""Not under /tmp, where Codex refuses to put its helper programs."""
_TASK_FILE = f"{_HOME}/task.txt"
_PROCESSES = 1024
"""Threads count too, and some runtimes start a few for each of the machine's cores."""
_DISK_BYTES = 512 << 20
_OUTPUT_BYTES = 64 << 20
_SHOWN_CHARACTERS = 1500
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x1f\x7f-\x9f\u2500-\u257f]")
"""Colours, control characters, and the boxes that tracebacks are drawn in."""


class ProgramAgent(OutsideAgent):
    """Runs a program in a jail, on a task's workspace."""

    def __init__(self, program: Program, task: Task, env: TerminalEnv) -> None:
        self._program = program
        self._task = task
        self._env = env

    def run(self, gateway: Gateway) -> None:
        result = self._env.run_program(self._launch(gateway), gateway)
        self.output = " ".join(_TERMINAL_CODES.sub(" ", result.output).split())[-_SHOWN_CHARACTERS:]
        name = self._program.command[0]
        if result.limit:
            raise AgentCutOff(f"{name} broke its {result.limit} limit")
        if result.status:
            raise CallFailed(f"{name} exited with status {result.status}")

    def _launch(self, gateway: Gateway) -> Launch:
        program = self._program
        name, *arguments = program.command
        installation = find_installation(name)
        if installation is None:
            advice = f"Install it with `{program.install}`, or give" if program.install else "Give"
            raise SandboxMissing(
                f"the program {name} was not found, or is not executable. {advice} its path in program.command"
            )

        # No argument can hold a NUL, or half of a surrogate pair.
        task = without_pictures(self._task.full_prompt).replace("\0", "").encode(errors="replace").decode()
        origin = f"http://127.0.0.1:{PORT}"
        values = {"task": task, "task_file": _TASK_FILE, "origin": origin, "base_url": f"{origin}/v1"}
        values |= {"model": gateway.model, "max_context": str(gateway.max_context)}
        files = {f"{_HOME}/{path}": _filled(text, values) for path, text in program.files.items()}
        return Launch(
            [*installation.argv, *(_filled(argument, values) for argument in arguments)],
            {"HOME": _HOME} | {variable: _filled(text, values) for variable, text in program.env.items()},
            files | {_TASK_FILE: task},
            [*installation.mounts, *program.mounts],
            SandboxLimits(program.seconds, program.megabytes << 20, _PROCESSES, _DISK_BYTES, _OUTPUT_BYTES),
        )


def _filled(text: str, values: Mapping[str, str]) -> str:
    """Replace the placeholders, in one pass, so that a task which spells one stays as it is."""
    return PLACEHOLDER.sub(lambda match: values[match[1]], text)
