"""A few shell commands, emulated over virtual files. Nothing here starts a process or touches a disk."""

import contextlib
import fnmatch
import getopt
import math
import re
import shlex
import time

import regex

from ninefold.envs.files import normal
from ninefold.envs.sandboxes.embedded import QUICK, Embedded
from ninefold.envs.types import ToolError
from ninefold.harnesses.tools.tool_context import ToolContext

COMMANDS = {"cat": "n", "ls": "al1R", "grep": "EFHilnrRv", "head": "n:", "tail": "n:", "sed": "n", "python": ""}
"""With their flags, as `getopt` takes them."""
MAX_COMMAND_CHARACTERS = 1000
_MOST_COPIES = 5000
_GREP_SECONDS = 1.0
Flags = dict[str, str]


class Shell:
    def __init__(self, tool_context: ToolContext, seconds: float) -> None:
        self._tool_context, self._seconds = tool_context, seconds

    def run(self, command: str) -> str:
        if len(command) > MAX_COMMAND_CHARACTERS:
            raise ToolError(f"a command has at most {MAX_COMMAND_CHARACTERS} characters")
        try:
            # Without POSIX rules quotes stay on, which tells an operator from a quoted pattern.
            if any(word[0] in "|&;<>" for word in shlex.shlex(command, punctuation_chars=True)):
                raise ToolError("run one command at a time, with no pipes or redirection")
            name, *words = shlex.split(command) or [""]
            name = "python" if name == "python3" else name
            if name not in COMMANDS:
                raise ToolError(f"the commands are {', '.join(COMMANDS)}")
            if name in ("head", "tail"):
                words = [re.sub(r"^-(?=\d+$)", "-n", word) for word in words]
            flags, operands = getopt.getopt(words, COMMANDS[name])
        except (ValueError, getopt.GetoptError) as error:
            raise ToolError(str(error)) from None
        return str(getattr(self, f"_{name}")(dict(flags), operands))

    def _cat(self, flags: Flags, paths: list[str]) -> str:
        lines = self._lines(paths)
        return "".join(numbered(lines) if "-n" in flags else lines)

    def _head(self, flags: Flags, paths: list[str]) -> str:
        return "".join(self._lines(paths)[: _count(flags)])

    def _tail(self, flags: Flags, paths: list[str]) -> str:
        return "".join(self._lines(paths)[::-1][: _count(flags)][::-1])

    def _sed(self, flags: Flags, operands: list[str]) -> str:
        span = re.fullmatch(r"([1-9]\d*)(?:,(\d+|\$))?p", operands[0]) if operands and "-n" in flags else None
        if not span:
            raise ToolError("sed only prints lines, as in sed -n 1,20p FILE")
        last = None if span[2] == "$" else int(span[2] or span[1])
        return "".join(self._lines(operands[1:])[int(span[1]) - 1 : last])

    def _ls(self, flags: Flags, paths: list[str]) -> str:
        return "\n".join(self._matching(paths or ["."]))

    def _grep(self, flags: Flags, operands: list[str]) -> str:
        if not operands:
            raise ToolError("grep needs a pattern")
        paths, deadline, found = self._matching(operands[1:] or ["."]), time.monotonic() + _GREP_SECONDS, []
        named = "-H" in flags or list(map(normal, operands[1:])) != paths[:1]
        pattern = _compile(operands[0], flags)
        for path in paths:
            for number, line in enumerate(lines_of(self._tool_context.read(path)), 1):
                try:
                    hit = pattern.search(line.removesuffix("\n"), timeout=max(deadline - time.monotonic(), 1e-6))
                except TimeoutError:
                    raise ToolError("the search took too long") from None
                if bool(hit) != ("-v" in flags):
                    found.append((path, f"{path}:" * named + f"{number}:" * ("-n" in flags) + line.removesuffix("\n")))
        return "\n".join(dict(found) if "-l" in flags else (line for _, line in found))

    def _python(self, flags: Flags, paths: list[str]) -> str:
        if len(paths) != 1:
            raise ToolError("python takes one file")
        sandbox = Embedded(QUICK)
        sandbox.write({"main.py": self._tool_context.read(paths[0])})
        return sandbox.exec("python main.py", self._seconds).output

    def _lines(self, paths: list[str]) -> list[str]:
        if not paths:
            raise ToolError("name a file")
        return lines_of("".join(map(self._tool_context.read, self._matching(paths))))

    def _matching(self, patterns: list[str]) -> list[str]:
        """Each pattern is a file, a folder or a glob. Only one that starts with a dot sees the harness's own files."""
        found = []
        for pattern in map(normal, patterns):
            every = sorted(
                {*self._tool_context.files.texts, *(self._tool_context.own_files if pattern.startswith(".") else ())}
            )
            matches = [
                p for p in every if not pattern or p.startswith(f"{pattern}/") or fnmatch.fnmatchcase(p, pattern)
            ]
            if pattern and (pattern in every or not matches):
                self._tool_context.read(pattern)
                matches = [pattern]
            found += matches
        return list(dict.fromkeys(found))


def lines_of(text: str) -> list[str]:
    """Unlike `splitlines`, this breaks at newlines alone."""
    return re.findall(r"[^\n]*\n|[^\n]+", text)


def numbered(lines: list[str], first: int = 1) -> list[str]:
    return [f"{number}\t{line}" for number, line in enumerate(lines, first)]


def _count(flags: Flags) -> int:
    if not re.fullmatch(r"[0-9]+", count := flags.get("-n", "10")):
        raise ToolError("-n takes a number of lines")
    return int(count)


def _compile(pattern: str, flags: Flags) -> regex.Pattern:
    if "-F" in flags:
        pattern = regex.escape(pattern)
    elif "-E" not in flags:
        # In grep's basic syntax these are operators with a backslash, and plain text without.
        pattern = re.sub(r"\\.|[+?|(){}]", lambda m: _swapped(m[0]), pattern)
    # Compiling unrolls repeats, and the search's time limit does not cover that.
    operators = re.sub(r"\\.", "", pattern)
    copies = math.prod(int(count) + 1 for count in re.findall(r"\{\s*(\d+)", operators)) * 2 ** operators.count("+")
    if copies <= _MOST_COPIES and "(?" not in operators:
        with contextlib.suppress(regex.error, ValueError, RecursionError, OverflowError):
            return regex.compile(pattern, regex.IGNORECASE if "-i" in flags else 0)
    raise ToolError("grep cannot use this pattern")


def _swapped(token: str) -> str:
    if len(token) == 1:
        return f"\\{token}"
    return token[1] if token[1] in "+?|(){}" else token
