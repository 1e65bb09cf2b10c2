"""The patch envelope: files added, deleted, moved or updated, with context in place of line numbers."""

import re
from collections.abc import Mapping

from ninefold.envs.files import normal
from ninefold.envs.types import ToolError
from ninefold.harnesses.tools.edits import LOOSENINGS, places

_BEGIN, _END, _END_OF_FILE, _MOVE = "*** Begin Patch", "*** End Patch", "*** End of File", "*** Move to: "
_OPERATION = re.compile(r"^\*\*\* (Add|Delete|Update) File: (.*)\n", re.MULTILINE)
_CHUNK = re.compile(r"^@@(.*)\n", re.MULTILINE)


def apply(patch: str, files: Mapping[str, str]) -> dict[str, str | None]:
    """The new text of each file that the patch touches, or None for one that goes."""
    patch = patch.strip().removeprefix("<<'EOF'\n").removesuffix("\nEOF")
    if not patch.startswith(f"{_BEGIN}\n") or not patch.endswith(f"\n{_END}"):
        raise ToolError(f"a patch starts with {_BEGIN} and ends with {_END}")
    stray, *parts = _OPERATION.split(patch[len(_BEGIN) + 1 : -len(_END)])
    if stray.strip() or not parts:
        raise ToolError("a patch holds one or more of Add File, Delete File and Update File")
    changes: dict[str, str | None] = {}

    def take(path: str, *, exists: bool) -> str:
        text = changes.get(path, files.get(path))
        if (text is not None) != exists:
            raise ToolError(f"{path} {'does not exist' if exists else 'already exists'}")
        changes[path] = None
        return text or ""

    for verb, name, body in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        path = normal(name.strip())
        text = take(path, exists=verb != "Add")
        if verb == "Add":
            changes[path] = "".join(f"{line[1:]}\n" for line in _marked(body, "+"))
        elif verb == "Delete":
            _marked(body, "")
        else:
            if body.startswith(_MOVE):
                target, _, body = body.removeprefix(_MOVE).partition("\n")
                take(path := normal(target.strip()), exists=False)
            changes[path] = _update(text, body)
    return changes


def write(path: str, before: str, after: str) -> str:
    """A patch of one chunk, with as little context as makes its first match the right one."""
    old, new = _lines(before), _lines(after)
    start = _alike(old, new)
    same = _alike(old[start:][::-1], new[start:][::-1])
    first, end = start, len(old) - same
    while first > 0 and next(places(old, old[first:end], str)) != first:
        first -= 1
    # A chunk with no old lines would go to the end of the file.
    following = old[end : end + 1] if first == end else []
    marked = {" ": old[first:start], "-": old[start:end], "+": new[start : len(new) - same]}
    body = [mark + line for mark, lines in marked.items() for line in lines] + [f" {line}" for line in following]
    return "\n".join([_BEGIN, f"*** Update File: {path}", *body, _END])


def _alike(old: list[str], new: list[str]) -> int:
    shortest = min(len(old), len(new))
    return next((index for index in range(shortest) if old[index] != new[index]), shortest)


def _update(text: str, body: str) -> str:
    first, *rest = _CHUNK.split(body)
    chunks = [("", first)] * bool(first or not rest) + list(zip(rest[::2], rest[1::2], strict=True))
    lines, position = _lines(text), 0
    for anchor, chunk in chunks:
        marked = _marked(chunk.removesuffix(f"{_END_OF_FILE}\n"), " -+")
        if not marked:
            raise ToolError("an update needs lines to change")
        old = [line[1:] for line in marked if line[0] != "+"]
        if anchor.strip():
            position = _find(lines, [anchor.strip()], position) + 1
        at_end = chunk.endswith(f"{_END_OF_FILE}\n") or not (old or anchor.strip())
        start = _find(lines, old, max(position, len(lines) - len(old)) if at_end else position)
        # Context keeps the file's own spelling, which a loose match may differ from.
        found = iter(lines[start : start + len(old)])
        pairs = [(line[0], line[1:] if line[0] == "+" else next(found)) for line in marked]
        new = [line for mark, line in pairs if mark != "-"]
        lines[start : start + len(old)], position = new, start + len(new)
    return "\n".join(lines) + "\n" * bool(lines and (text.endswith("\n") or not text))


def _find(lines: list[str], wanted: list[str], first: int) -> int:
    for loosen in LOOSENINGS:
        if (at := next(places(lines, wanted, loosen, first), None)) is not None:
            return at
    raise ToolError("the patch's old lines are not in the file")


def _marked(body: str, marks: str) -> list[str]:
    lines = [line or " " for line in _lines(body)]
    if any(line[0] not in marks for line in lines):
        raise ToolError(f"each line here must start with one of {list(marks)}" if marks else "Delete takes no lines")
    return lines


def _lines(text: str) -> list[str]:
    return text.removesuffix("\n").split("\n") if text else []
