"""Harnesses from YAML: the presets, and a user's own files."""

import functools
import os
import re
from pathlib import Path
from typing import Any

import yaml
from pydantic import TypeAdapter, ValidationError

from ninefold.core.errors import InputError
from ninefold.data.reading.text import read_text
from ninefold.data.reading.values import check_json
from ninefold.harnesses.harness import FORMS, Harness, Skill
from ninefold.harnesses.tools.naming import paths_of
from ninefold.harnesses.tools.toolbox import OWN_TOOLS

MAX_FILE_BYTES = 100_000
_DATA = Path(__file__).parent / "data"
PRESETS = {path.stem: path for path in sorted(_DATA.glob("presets/*.yaml"))}
"""Harnesses in the style of known agents."""
PLAIN = "plain"
_BUILT_IN = PRESETS | {PLAIN: _DATA / "plain.yaml"}


def load_harness(reference: str, key: str) -> dict[str, Harness]:
    """In each form. `reference` is a preset's name or a file's path, and `key` the setting that gave it."""
    path = _BUILT_IN.get(reference, Path(reference))
    if not os.path.isfile(path):
        raise InputError(f"{key}: {reference!r} is not a file, `sampled` or one of {', '.join(_BUILT_IN)}")
    forms: dict[str, Harness] = {}
    for form in FORMS:
        settings = {"name": path.stem} | _settings(path, form)
        forms[form] = _validated(Harness, settings, path)
        if fault := _without_effect(forms[form], settings):
            raise InputError(f"{path}: {fault}")
    return forms


@functools.cache
def built_in_skills() -> tuple[Skill, ...]:
    return tuple(Skill(**skill) for skill in _skills(_DATA / "skills"))


def _without_effect(harness: Harness, settings: dict[str, Any]) -> str | None:
    if "compact_at" in settings.get("context", {}) and "compaction" not in settings["context"]:
        return "context.compaction: must be given with compact_at"
    if settings.get("subagents") and "depth" not in settings["subagents"]:
        return "subagents.depth: must be given with count"
    paths = {path for tool in OWN_TOOLS for path in paths_of(tool.name, {"properties": tool.parameters})}
    for name in harness.tools.names:
        if name.partition(".")[0] in paths and name not in paths:
            return f"tools.names.{name}: no such argument"
    return None


def _settings(path: Path, form: str) -> dict[str, Any]:
    """With `base`, `full` and every path resolved, so that the harness needs no file again."""
    settings = _mapping(_text(path), path)
    base, full = settings.pop("base", None), settings.pop("full", {})
    if not isinstance(full, dict):
        raise InputError(f"{path}: full: must be a mapping")
    if base is not None and str(base) not in _BUILT_IN:
        raise InputError(f"{path}: base: must be one of {', '.join(_BUILT_IN)}")
    settings = _merged(settings, full) if form == "full" else settings
    if isinstance(skills := settings.get("skills"), dict) and "folders" in skills:
        skills["library"] = [skill for folder in _paths(skills, "folders", path) for skill in _skills(folder)]
    if isinstance(instructions := settings.get("instructions"), dict) and "include" in instructions:
        texts = [instructions.get("text", ""), *map(_text, _paths(instructions, "include", path))]
        if isinstance(texts[0], str):
            instructions["text"] = "\n\n".join(text.strip() for text in texts if text)
    return _merged(_settings(_BUILT_IN[base], form), settings) if base else settings


def _paths(settings: dict[str, Any], key: str, file: Path) -> list[Path]:
    names = settings.pop(key)
    if not isinstance(names, list) or not all(isinstance(name, str) and "\0" not in name for name in names):
        raise InputError(f"{file}: {key}: must be a list of paths")
    if missing := [name for name in names if not os.path.exists(file.parent / name)]:
        raise InputError(f"{file}: {key}: there is no {missing[0][:100]!r}")
    return [file.parent / name for name in names]


def _skills(folder: Path) -> list[dict[str, Any]]:
    paths, skills = sorted([*folder.glob("SKILL.md"), *folder.glob("*/SKILL.md")]), []
    if not paths:
        raise InputError(f"{folder}: there is no SKILL.md here, or one folder down")
    for path in paths:
        if not (parts := re.fullmatch(r"(---\n.*?\n)---[ \t]*(?:\n(.*))?", _text(path), re.DOTALL)):
            raise InputError(f"{path}: must start with `name` and `description` between two lines of ---")
        facts = {key: value for key, value in _mapping(parts[1], path).items() if key in ("name", "description")}
        skills.append(vars(_validated(Skill, facts | {"body": (parts[2] or "").strip()}, path)))
    return skills


def _text(path: Path) -> str:
    if not path.is_file():
        raise InputError(f"{path}: not a plain file")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path}: over the limit of {MAX_FILE_BYTES:,} bytes")
    return read_text(path)


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, which would lose a setting, and an alias, which can unfold to any size."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):
            raise yaml.MarkedYAMLError(problem="aliases are not allowed", problem_mark=self.peek_event().start_mark)
        return super().compose_node(parent, index)

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len(node.value):
            raise yaml.MarkedYAMLError(problem="a key is repeated in this mapping", problem_mark=node.start_mark)
        return mapping


def _mapping(text: str, path: Path) -> dict[str, Any]:
    try:
        value = yaml.load(text, _Loader)
        check_json(value)
    except yaml.MarkedYAMLError as error:
        raise InputError(
            f"{path}, line {error.problem_mark.line + 1 if error.problem_mark else 1}: {error.problem}"
        ) from error
    except RecursionError:
        raise InputError(f"{path}: nested too deeply") from None
    except Exception as error:  # PyYAML lets through whatever converting a value raises.
        raise InputError(f"{path}: cannot read a value: {error}") from None
    if not isinstance(value, dict):
        raise InputError(f"{path}: must hold a mapping of keys to values")
    return value


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    both = [key for key in changes if isinstance(changes[key], dict) and isinstance(base.get(key), dict)]
    return base | changes | {key: _merged(base[key], changes[key]) for key in both}


def _validated(kind: type, settings: dict[str, Any], path: Path) -> Any:
    try:
        return TypeAdapter(kind).validate_python(settings)
    except ValidationError as error:
        fault = error.errors()[0]
        reason = "no such key" if fault["type"] == "unexpected_keyword_argument" else fault["msg"]
        raise InputError(
            f"{path}: {'.'.join(map(str, fault['loc']))}: {reason.removeprefix('Value error, ')}"
        ) from None
