"""A few shell commands, emulated over virtual files. Nothing here starts a process or touches a disk."""

import contextlib
import fnmatch
import getopt
import math
import re
import shlex
import time

import regex

from ninefold.envs.files import normalize_path
from ninefold.envs.sandboxes.embedded import QUICK_LIMITS, EmbeddedSandbox
from ninefold.envs.types import ToolError
from ninefold.harnesses.tools.tool_context import ToolContext

COMMANDS = {"cat": "n", "ls": "al1R", "grep": "EFHilnrRv", "head": "n:", "tail": "n:", "sed": "n", "python": ""}
"""Each command with its flags, as `getopt` takes them."""
MAX_COMMAND_CHARACTERS = 1000
_MAX_UNROLLED_REPEATS = 5000
_GREP_SECONDS = 1.0
_SED_RANGE = re.compile(r"(?P<first>[1-9]\d*)(?:,(?P<last>\d+|\$))?p")
Flags = dict[str, str]


class EmulatedShell:
    """Runs one of `COMMANDS` on an episode's files. The command NAME is the method `_NAME`."""

    def __init__(self, context: ToolContext, timeout: float) -> None:
        """`timeout` is the seconds that `python` may run for."""
        self._context = context
        self._timeout = timeout

    def run(self, command: str) -> str:
        """Run a command line and return its output, or raise ToolError."""
        if len(command) > MAX_COMMAND_CHARACTERS:
            raise ToolError(f"a command has at most {MAX_COMMAND_CHARACTERS} characters")
        try:
            name, flags, operands = _parse_command(command)
        except (ValueError, getopt.GetoptError) as error:
            raise ToolError(str(error)) from None
        return str(getattr(self, f"_{name}")(flags, operands))

    def _cat(self, flags: Flags, paths: list[str]) -> str:
        lines = self._read_lines(paths)
        return "".join(number_lines(lines) if "-n" in flags else lines)

    def _head(self, flags: Flags, paths: list[str]) -> str:
        return "".join(self._read_lines(paths)[: _line_count(flags)])

    def _tail(self, flags: Flags, paths: list[str]) -> str:
        lines = self._read_lines(paths)
        start = max(len(lines) - _line_count(flags), 0)
        return "".join(lines[start:])

    def _sed(self, flags: Flags, operands: list[str]) -> str:
        span = _SED_RANGE.fullmatch(operands[0]) if operands and "-n" in flags else None
        if not span:
            raise ToolError("sed only prints lines, as in sed -n 1,20p FILE")
        first = int(span["first"])
        last = None if span["last"] == "$" else int(span["last"] or first)
        return "".join(self._read_lines(operands[1:])[first - 1 : last])

    def _ls(self, flags: Flags, paths: list[str]) -> str:
        return "\n".join(self._expand(paths or ["."]))

    def _grep(self, flags: Flags, operands: list[str]) -> str:
        if not operands:
            raise ToolError("grep needs a pattern")
        pattern_text, *targets = operands
        paths = self._expand(targets or ["."])
        deadline = time.monotonic() + _GREP_SECONDS
        # As in grep, the file's name is left out only where just one file was named.
        shows_path = "-H" in flags or list(map(normalize_path, targets)) != paths[:1]
        pattern = _compile_grep_pattern(pattern_text, flags)
        output = []
        for path in paths:
            for number, line in enumerate(split_lines(self._context.read(path)), 1):
                line = line.removesuffix("\n")
                if _search(pattern, line, deadline) == ("-v" in flags):
                    continue
                if "-l" in flags:
                    output.append(path)
                    continue
                path_prefix = f"{path}:" if shows_path else ""
                number_prefix = f"{number}:" if "-n" in flags else ""
                output.append(path_prefix + number_prefix + line)
        return "\n".join(dict.fromkeys(output) if "-l" in flags else output)

    def _python(self, flags: Flags, paths: list[str]) -> str:
        if len(paths) != 1:
            raise ToolError("python takes one file")
        sandbox = EmbeddedSandbox(QUICK_LIMITS)
        sandbox.write({"main.py": self._context.read(paths[0])})
        return sandbox.exec("python main.py", self._timeout).output

    def _read_lines(self, paths: list[str]) -> list[str]:
        if not paths:
            raise ToolError("name a file")
        return split_lines("".join(map(self._context.read, self._expand(paths))))

    def _expand(self, patterns: list[str]) -> list[str]:
        """Return the files that some paths, folders or globs name. Only a leading dot finds the harness's files."""
        found = []
        for pattern in map(normalize_path, patterns):
            visible = set(self._context.files.texts)
            if pattern.startswith("."):
                visible.update(self._context.harness_files)
            matches = [path for path in sorted(visible) if _path_matches(path, pattern)]
            if pattern and (pattern in visible or not matches):
                self._context.read(pattern)  # Raises if there is no such file.
                matches = [pattern]
            found += matches
        return list(dict.fromkeys(found))


def split_lines(text: str) -> list[str]:
    """Split text into lines that keep their newlines. Unlike `splitlines`, this breaks at nothing else."""
    return re.findall(r"[^\n]*\n|[^\n]+", text)


def number_lines(lines: list[str], first: int = 1) -> list[str]:
    """Put its number and a tab before each line."""
    return [f"{number}\t{line}" for number, line in enumerate(lines, first)]


def _parse_command(command: str) -> tuple[str, Flags, list[str]]:
    """Split a command line into its name, flags and operands."""
    # Without POSIX rules quotes stay on, which tells an operator from a quoted pattern.
    if any(word[0] in "|&;<>" for word in shlex.shlex(command, punctuation_chars=True)):
        raise ToolError("run one command at a time, with no pipes or redirection")
    name, *words = shlex.split(command) or [""]
    if name == "python3":
        name = "python"
    if name not in COMMANDS:
        raise ToolError(f"the commands are {', '.join(COMMANDS)}")
    if name in ("head", "tail"):
        # `-5` is short for `-n5`.
        words = [re.sub(r"^-(?=\d+$)", "-n", word) for word in words]
    flags, operands = getopt.getopt(words, COMMANDS[name])
    return name, dict(flags), operands


def _path_matches(path: str, pattern: str) -> bool:
    """Whether a path is inside the folder `pattern`, or fits it as a glob. The empty pattern is the top folder."""
    return not pattern or path.startswith(f"{pattern}/") or fnmatch.fnmatchcase(path, pattern)


def _line_count(flags: Flags) -> int:
    count = flags.get("-n", "10")
    if not re.fullmatch(r"[0-9]+", count):
        raise ToolError("-n takes a number of lines")
    return int(count)


def _search(pattern: regex.Pattern, line: str, deadline: float) -> bool:
    try:
        return bool(pattern.search(line, timeout=max(deadline - time.monotonic(), 1e-6)))
    except TimeoutError:
        raise ToolError("the search took too long") from None


def _compile_grep_pattern(pattern: str, flags: Flags) -> regex.Pattern:
    if "-F" in flags:
        pattern = regex.escape(pattern)
    elif "-E" not in flags:
        pattern = re.sub(r"\\.|[+?|(){}]", _basic_to_extended, pattern)
    # Compiling unrolls repeats, and the search's time limit does not cover that.
    operators = re.sub(r"\\.", "", pattern)
    counted_repeats = math.prod(int(count) + 1 for count in re.findall(r"\{\s*(\d+)", operators))
    unrolled = counted_repeats * 2 ** operators.count("+")
    if unrolled <= _MAX_UNROLLED_REPEATS and "(?" not in operators:
        with contextlib.suppress(regex.error, ValueError, RecursionError, OverflowError):
            return regex.compile(pattern, regex.IGNORECASE if "-i" in flags else 0)
    raise ToolError("grep cannot use this pattern")


def _basic_to_extended(match: re.Match[str]) -> str:
    """Swap the escaping of `+?|(){}`. In grep's basic syntax they are operators with a backslash, and text without."""
    token = match[0]
    if len(token) == 1:
        return f"\\{token}"
    return token[1] if token[1] in "+?|(){}" else token
