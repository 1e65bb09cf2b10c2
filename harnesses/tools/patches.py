"""Codex's patch format, which adds, deletes, moves and updates files, with context lines in place of line numbers.

For example:

    *** Begin Patch
    *** Update File: a.py
    @@ def g():
    -    return 1
    +    return 2
    *** End Patch
"""

import re
from collections.abc import Mapping

from ninefold.envs.files import normalize_path
from ninefold.envs.types import ToolError
from ninefold.harnesses.tools.edits import NORMALIZERS, find_lines

_BEGIN = "*** Begin Patch"
_END = "*** End Patch"
_END_OF_FILE = "*** End of File\n"
_MOVE = "*** Move to: "
_OPERATION = re.compile(r"^\*\*\* (Add|Delete|Update) File: (.*)\n", re.MULTILINE)
_HUNK_HEADER = re.compile(r"^@@(.*)\n", re.MULTILINE)


def apply_patch(patch: str, files: Mapping[str, str]) -> dict[str, str | None]:
    """Return the new text of each file that the patch touches, or None for one that it deletes."""
    changes: dict[str, str | None] = {}

    def take(path: str, *, must_exist: bool) -> str:
        """Return a file's text as the patch has left it so far, and mark the file as deleted until it is written."""
        text = changes.get(path, files.get(path))
        if must_exist and text is None:
            raise ToolError(f"{path} does not exist")
        if not must_exist and text is not None:
            raise ToolError(f"{path} already exists")
        changes[path] = None
        return text or ""

    for verb, name, body in _split_operations(patch):
        path = normalize_path(name.strip())
        text = take(path, must_exist=verb != "Add")
        if verb == "Add":
            changes[path] = "".join(f"{line}\n" for _, line in _marked_lines(body, "+"))
        elif verb == "Delete":
            if body:
                raise ToolError("Delete takes no lines")
        else:
            if body.startswith(_MOVE):
                target, _, body = body.removeprefix(_MOVE).partition("\n")
                path = normalize_path(target.strip())
                take(path, must_exist=False)
            changes[path] = _apply_hunks(text, body)
    return changes


def write_patch(path: str, before: str, after: str) -> str:
    """Write a patch of one hunk, with as little context as makes its first match the right one."""
    old = _lines(before)
    new = _lines(after)
    start = _common_prefix_length(old, new)
    common_suffix = _common_prefix_length(old[start:][::-1], new[start:][::-1])
    old_end = len(old) - common_suffix
    new_end = len(new) - common_suffix
    context_start = start
    while context_start > 0 and next(find_lines(old, old[context_start:old_end], str)) != context_start:
        context_start -= 1

    hunk = [f" {line}" for line in old[context_start:start]]
    hunk += [f"-{line}" for line in old[start:old_end]]
    hunk += [f"+{line}" for line in new[start:new_end]]
    # A hunk with no old lines would go to the end of the file, so it gets the line after it as context.
    if context_start == old_end:
        hunk += [f" {line}" for line in old[old_end : old_end + 1]]
    return "\n".join([_BEGIN, f"*** Update File: {path}", *hunk, _END])


def _common_prefix_length(old: list[str], new: list[str]) -> int:
    shortest = min(len(old), len(new))
    return next((index for index in range(shortest) if old[index] != new[index]), shortest)


def _split_operations(patch: str) -> list[tuple[str, str, str]]:
    """Return the verb, the file name and the body of each operation in a patch."""
    patch = patch.strip().removeprefix("<<'EOF'\n").removesuffix("\nEOF")
    if not patch.startswith(f"{_BEGIN}\n") or not patch.endswith(f"\n{_END}"):
        raise ToolError(f"a patch starts with {_BEGIN} and ends with {_END}")
    preamble, *parts = _OPERATION.split(patch[len(_BEGIN) + 1 : -len(_END)])
    if preamble.strip() or not parts:
        raise ToolError("a patch holds one or more of Add File, Delete File and Update File")
    return list(zip(parts[::3], parts[1::3], parts[2::3], strict=True))


def _split_hunks(body: str) -> list[tuple[str, str]]:
    """Return each hunk of an update, after its anchor: the line that its `@@` names. The first needs no `@@`."""
    first, *rest = _HUNK_HEADER.split(body)
    hunks = [(anchor.strip(), hunk) for anchor, hunk in zip(rest[::2], rest[1::2], strict=True)]
    if first or not hunks:
        hunks.insert(0, ("", first))
    return hunks


def _apply_hunks(text: str, body: str) -> str:
    """Apply an update's hunks in order. Each is looked for after the one before."""
    lines = _lines(text)
    position = 0
    for anchor, hunk in _split_hunks(body):
        marked = _marked_lines(hunk.removesuffix(_END_OF_FILE), " -+")
        if not marked:
            raise ToolError("an update needs lines to change")
        old = [line for mark, line in marked if mark != "+"]
        if anchor:
            position = _first_match(lines, [anchor], position) + 1
        if hunk.endswith(_END_OF_FILE) or not (old or anchor):
            position = max(position, len(lines) - len(old))
        start = _first_match(lines, old, position)

        # Context keeps the file's own spelling, which a loose match may differ from.
        matched = iter(lines[start : start + len(old)])
        new = []
        for mark, line in marked:
            if mark == "+":
                new.append(line)
            elif mark == " ":
                new.append(next(matched))
            else:
                next(matched)
        lines[start : start + len(old)] = new
        position = start + len(new)

    result = "\n".join(lines)
    if lines and (text.endswith("\n") or not text):
        result += "\n"
    return result


def _first_match(lines: list[str], wanted: list[str], first: int) -> int:
    for normalize in NORMALIZERS:
        start = next(find_lines(lines, wanted, normalize, first), None)
        if start is not None:
            return start
    raise ToolError("the patch's old lines are not in the file")


def _marked_lines(body: str, marks: str) -> list[tuple[str, str]]:
    """Split each line into its first character, which must be one of `marks`, and the rest. A blank line is context."""
    lines = [line or " " for line in _lines(body)]
    if any(line[0] not in marks for line in lines):
        raise ToolError(f"each line here must start with one of {list(marks)}")
    return [(line[0], line[1:]) for line in lines]


def _lines(text: str) -> list[str]:
    return text.removesuffix("\n").split("\n") if text else []
