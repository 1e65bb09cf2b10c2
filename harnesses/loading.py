"""Loading harnesses from YAML: the presets, and a user's own files."""

import functools
import os
import re
from pathlib import Path
from typing import Any

import yaml
from pydantic import TypeAdapter, ValidationError

from ninefold.core.errors import InputError
from ninefold.data.reading.cells import check_json
from ninefold.data.reading.text import read_text
from ninefold.harnesses.harness import FORMS, NATIVE, Harness, Skill
from ninefold.harnesses.tools.naming import renamable_paths
from ninefold.harnesses.tools.toolbox import HARNESS_TOOLS

MAX_FILE_BYTES = 100_000
_DATA = Path(__file__).parent / "data"
PRESETS = {path.stem: path for path in sorted(_DATA.glob("presets/*.yaml"))}
"""Harnesses in the style of known agents."""
PROGRAMS = {path.stem: path for path in sorted(_DATA.glob("programs/*.yaml"))}
"""Harnesses that run a real agent."""
PLAIN = "plain"
"""The harness that adds nothing to a task but the declarations of its tools."""
_BUILT_IN = PRESETS | PROGRAMS | {name: _DATA / f"{name}.yaml" for name in (NATIVE, PLAIN)}
_SKILL_FILE = re.compile(r"(?P<front_matter>---\n.*?\n)---[ \t]*(?:\n(?P<body>.*))?", re.DOTALL)


def load_harness(reference: str, key: str) -> dict[str, Harness]:
    """Load a harness in each form. `reference` is a preset's name or a file's path, from the setting `key`."""
    path = _BUILT_IN.get(reference, Path(reference))
    if not os.path.isfile(path):
        raise InputError(f"{key}: {reference!r} is not a file, `sampled` or one of {', '.join(_BUILT_IN)}")
    by_form: dict[str, Harness] = {}
    for form in FORMS:
        settings = {"name": path.stem} | _read_settings(path, form)
        if settings.get("program") is not None:
            settings = _program_settings(settings, path)
        by_form[form] = _validate(Harness, settings, path)
        _refuse_ignored_settings(by_form[form], settings, path)
    return by_form


@functools.cache
def built_in_skills() -> tuple[Skill, ...]:
    """Return the skills that come with Ninefold."""
    return tuple(Skill(**skill) for skill in _read_skills(_DATA / "skills"))


def _program_settings(settings: dict[str, Any], path: Path) -> dict[str, Any]:
    """Complete the settings of a harness with a program, which leaves no part for a simulated harness to play."""
    for key in settings:
        if key not in ("name", "program"):
            raise InputError(f"{path}: {key}: has no effect beside `program`, which brings its own prompt and tools")
    return settings | {"prompt": "", "format": NATIVE}


def _refuse_ignored_settings(harness: Harness, settings: dict[str, Any], path: Path) -> None:
    """Raise InputError for a setting that is valid but would have no effect."""
    context = settings.get("context", {})
    if "compact_at" in context and "compaction" not in context:
        raise InputError(f"{path}: context.compaction: must be given with compact_at")
    if settings.get("subagents") and "depth" not in settings["subagents"]:
        raise InputError(f"{path}: subagents.depth: must be given with count")
    known: set[str] = set()
    for tool in HARNESS_TOOLS:
        known.update(renamable_paths(tool.name, {"properties": tool.parameters}))
    # A name under any other tool may be meant for some environment's.
    for name in harness.tools.names:
        tool_name = name.partition(".")[0]
        if tool_name in known and name not in known:
            raise InputError(f"{path}: tools.names.{name}: no such argument")


def _read_settings(path: Path, form: str) -> dict[str, Any]:
    """Read a harness file with `base`, `full` and every path resolved, so that the harness needs no file again."""
    settings = _parse_mapping(_read_small_file(path), path)
    base = settings.pop("base", None)
    full = settings.pop("full", {})
    if not isinstance(full, dict):
        raise InputError(f"{path}: full: must be a mapping")
    if base is not None and str(base) not in _BUILT_IN:
        raise InputError(f"{path}: base: must be one of {', '.join(_BUILT_IN)}")
    if form == "full":
        settings = _deep_merge(settings, full)

    skills = settings.get("skills")
    if isinstance(skills, dict) and "folders" in skills:
        folders = _pop_paths(skills, "folders", path)
        skills["library"] = [skill for folder in folders for skill in _read_skills(folder)]
    instructions = settings.get("instructions")
    if isinstance(instructions, dict) and "include" in instructions:
        own_text = instructions.get("text", "")
        included = [_read_small_file(file) for file in _pop_paths(instructions, "include", path)]
        # A `text` of another type is left for validation to name.
        if isinstance(own_text, str):
            instructions["text"] = "\n\n".join(text.strip() for text in [own_text, *included] if text)
    program = settings.get("program")
    if isinstance(program, dict):
        _resolve_program_paths(program, path)

    if base:
        return _deep_merge(_read_settings(_BUILT_IN[base], form), settings)
    return settings


def _resolve_program_paths(program: dict[str, Any], file: Path) -> None:
    """Make a program's own paths absolute, since it starts in the workspace. A jail has them where this machine does.

    They are its mounts, the words of its command that name a file in one, and a first word that has a slash.
    """
    mounts = []
    if "mounts" in program:
        mounts = [os.path.abspath(mount) for mount in _pop_paths(program, "mounts", file)]
        program["mounts"] = mounts
    command = program.get("command")
    for place, word in enumerate(command if isinstance(command, list) else ()):
        if isinstance(word, str):
            path = os.path.abspath(file.parent / os.path.expanduser(word))
            is_mounted = os.path.isfile(path) and any(Path(path).is_relative_to(mount) for mount in mounts)
            if is_mounted or (place == 0 and "/" in word):
                program["command"][place] = path


def _pop_paths(settings: dict[str, Any], key: str, file: Path) -> list[Path]:
    """Remove a list of paths from the settings, and return them resolved against the folder of `file`."""
    names = settings.pop(key)
    if not isinstance(names, list) or not all(isinstance(name, str) and "\0" not in name for name in names):
        raise InputError(f"{file}: {key}: must be a list of paths")
    names = list(map(os.path.expanduser, names))
    for name in names:
        if not os.path.exists(file.parent / name):
            raise InputError(f"{file}: {key}: there is no {name[:100]!r}")
    return [file.parent / name for name in names]


def _read_skills(folder: Path) -> list[dict[str, Any]]:
    paths = sorted([*folder.glob("SKILL.md"), *folder.glob("*/SKILL.md")])
    if not paths:
        raise InputError(f"{folder}: there is no SKILL.md here, or one folder down")
    return [_read_skill(path) for path in paths]


def _read_skill(path: Path) -> dict[str, Any]:
    parts = _SKILL_FILE.fullmatch(_read_small_file(path))
    if not parts:
        raise InputError(f"{path}: must start with `name` and `description` between two lines of ---")
    front_matter = _parse_mapping(parts["front_matter"], path)
    fields = {key: value for key, value in front_matter.items() if key in ("name", "description")}
    fields["body"] = (parts["body"] or "").strip()
    return vars(_validate(Skill, fields, path))


def _read_small_file(path: Path) -> str:
    if not path.is_file():
        raise InputError(f"{path}: not a plain file")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path}: over the limit of {MAX_FILE_BYTES:,} bytes")
    return read_text(path)


class _StrictLoader(yaml.SafeLoader):
    """Refuses a repeated key, which would lose a setting, and an alias, which can expand to any size."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):
            raise yaml.MarkedYAMLError(problem="aliases are not allowed", problem_mark=self.peek_event().start_mark)
        return super().compose_node(parent, index)

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len(node.value):
            raise yaml.MarkedYAMLError(problem="a key is repeated in this mapping", problem_mark=node.start_mark)
        return mapping


def _parse_mapping(text: str, path: Path) -> dict[str, Any]:
    try:
        value = yaml.load(text, _StrictLoader)
        check_json(value)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{path}, line {line}: {error.problem}") from error
    except RecursionError:
        raise InputError(f"{path}: nested too deeply") from None
    except Exception as error:  # PyYAML lets through whatever converting a value raises.
        raise InputError(f"{path}: cannot read a value: {error}") from None
    if not isinstance(value, dict):
        raise InputError(f"{path}: must hold a mapping of keys to values")
    return value


def _deep_merge(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Return `base` with `changes` applied. Mappings are merged, and any other value is replaced."""
    merged = base | changes
    for key, value in changes.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            merged[key] = _deep_merge(base[key], value)
    return merged


def _validate(schema: type, settings: dict[str, Any], path: Path) -> Any:
    """Build the dataclass `schema` from settings, or raise InputError with the first key that is wrong."""
    try:
        return TypeAdapter(schema).validate_python(settings)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        reason = "no such key" if first["type"] == "unexpected_keyword_argument" else first["msg"]
        raise InputError(f"{path}: {key}: {reason.removeprefix('Value error, ')}") from None
