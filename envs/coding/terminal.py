"""An environment that is a workspace and a real shell. Its sandbox is paused except while a command runs."""

import contextlib
from collections.abc import Mapping
from typing import Annotated

from ninefold.envs.files import MAX_FILE_CHARACTERS, FileEnvironment, Files, normalize_path
from ninefold.envs.outside_agent import Gateway
from ninefold.envs.sandboxes.base import ExecResult, Sandbox, SandboxMissing
from ninefold.envs.sandboxes.bubblewrap import BubblewrapSandbox
from ninefold.envs.sandboxes.programs import Launch
from ninefold.envs.tools import Schema, declaration, tool
from ninefold.envs.types import Call, Snapshot, ToolError

Seconds = Annotated[float, Schema(type="number", unit="seconds")]


class SandboxFiles(Files):
    """A sandbox's text files, as a harness's file tools see them."""

    def __init__(self, sandbox: Sandbox) -> None:
        super().__init__(text_files(sandbox.files()))
        self._sandbox = sandbox

    def read(self, path: str) -> str:
        return super().read(path.removeprefix("/app/"))

    def change(self, changes: Mapping[str, str | None]) -> None:
        inside = {path.removeprefix("/app/"): text for path, text in changes.items()}
        # On a copy first, so that a change which breaks a limit never reaches the sandbox.
        changed = Files(self.texts)
        changed.change(inside)
        try:
            self._sandbox.write(
                {path if path.startswith("/") else normalize_path(path): text for path, text in inside.items()}
            )
        except ValueError as error:
            raise ToolError(str(error)) from None
        self.texts = changed.texts


class TerminalEnv(FileEnvironment):
    """File tools and a shell, on the workspace of a sandbox that it owns."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        self._save_and_pause()

    def call(self, call: Call) -> str:
        # A page or a program can make half of a surrogate pair, which no tokenizer takes.
        return super().call(call).encode(errors="replace").decode()

    def snapshot(self) -> Snapshot:
        return self._sandbox.snapshot()

    def restore(self, snapshot: Snapshot) -> None:
        self._sandbox.restore(snapshot)
        self._save_and_pause()

    def close(self) -> None:
        self._sandbox.close()

    def run_program(self, launch: Launch, gateway: Gateway) -> ExecResult:
        """Run an outside agent on the workspace, to its end. One that breaks a limit changes no file."""
        if not isinstance(self._sandbox, BubblewrapSandbox):
            raise SandboxMissing("sandbox.shell: a harness with a program needs bubblewrap")
        result = self._sandbox.run_program(launch, gateway)
        self._save_and_pause()
        return result

    @tool
    def shell(self, command: str, timeout: Seconds | None = None) -> str:
        """Run a bash command in /app. Only the files there outlast it, and there is no network."""
        if len(command) > MAX_FILE_CHARACTERS or "\0" in command:
            raise ToolError(f"a command has at most {MAX_FILE_CHARACTERS} characters, and no NUL")
        self._sandbox.resume()
        result = self._sandbox.exec(command, timeout)
        self._save_and_pause()
        if result.limit == "sandbox":
            raise ToolError("the command broke the sandbox, whose files are now as they were before")
        if result.limit:
            return f"{result.output}[Stopped at the {result.limit} limit. No file was changed.]"
        if result.status:
            return f"{result.output}[Exit status {result.status}.]"
        return result.output

    def _save_and_pause(self) -> None:
        # A machine can be saved only while it runs.
        self._sandbox.snapshot()
        self._sandbox.pause()
        self.files = SandboxFiles(self._sandbox)


SHELL = declaration(TerminalEnv.shell)


def text_files(files: Mapping[str, bytes]) -> dict[str, str]:
    """Decode the files whose names and contents are UTF-8, and leave out the rest."""
    found = {}
    for path, content in files.items():
        with contextlib.suppress(UnicodeError):
            found[path.encode().decode()] = content.decode()
    return found
