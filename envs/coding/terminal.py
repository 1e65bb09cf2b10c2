"""An environment that is a workspace and a real shell. Its sandbox is paused except while a command runs."""

import contextlib
from collections.abc import Mapping

from ninefold.envs.files import EDIT, MAX_FILE_CHARACTERS, READ, Editor, Files, normal
from ninefold.envs.sandboxes.base import Sandbox
from ninefold.envs.types import STRING, Call, Snapshot, Tool, ToolError

SHELL = Tool(
    "shell",
    "Run a bash command in /app. Only the files there outlast it, and there is no network.",
    {"command": STRING, "timeout": {"type": "number", "unit": "seconds"}},
    optional=("timeout",),
)


class SandboxFiles(Files):
    """A sandbox's text files, as a harness's file tools see them."""

    def __init__(self, sandbox: Sandbox) -> None:
        super().__init__(texts(sandbox.files()))
        self._sandbox = sandbox

    def read(self, path: str) -> str:
        return super().read(path.removeprefix("/app/"))

    def change(self, changes: Mapping[str, str | None]) -> None:
        inside, trial = {path.removeprefix("/app/"): text for path, text in changes.items()}, Files(self.texts)
        trial.change(inside)
        try:
            self._sandbox.write({path if path.startswith("/") else normal(path): text for path, text in inside.items()})
        except ValueError as error:
            raise ToolError(str(error)) from None
        self.texts = trial.texts


class TerminalEnv(Editor):
    tools: tuple[Tool, ...] = (READ, EDIT, SHELL)

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        self._rest()

    def call(self, call: Call) -> str:
        # A page or a program can make half of a surrogate pair, which no tokenizer takes.
        return super().call(call).encode(errors="replace").decode()

    def snapshot(self) -> Snapshot:
        return self._sandbox.snapshot()

    def restore(self, snapshot: Snapshot) -> None:
        self._sandbox.restore(snapshot)
        self._rest()

    def close(self) -> None:
        self._sandbox.close()

    def _shell(self, command: str, timeout: float | None = None) -> str:
        if len(command) > MAX_FILE_CHARACTERS or "\0" in command:
            raise ToolError(f"a command has at most {MAX_FILE_CHARACTERS} characters, and no NUL")
        self._sandbox.resume()
        result = self._sandbox.exec(command, timeout)
        self._rest()
        if result.limit == "sandbox":
            raise ToolError("the command broke the sandbox, whose files are now as they were before")
        if result.limit:
            return f"{result.output}[Stopped at the {result.limit} limit. No file was changed.]"
        return result.output + (f"[Exit status {result.status}.]" if result.status else "")

    def _rest(self) -> None:
        # A machine can be saved only while it runs.
        self._sandbox.snapshot()
        self._sandbox.pause()
        self.files = SandboxFiles(self._sandbox)


def texts(files: Mapping[str, bytes]) -> dict[str, str]:
    """Those whose names and contents are UTF-8."""
    found = {}
    for path, content in files.items():
        with contextlib.suppress(UnicodeError):
            found[path.encode().decode()] = content.decode()
    return found
