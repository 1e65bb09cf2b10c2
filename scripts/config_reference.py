"""Writes docs/configuration.md from the config dataclasses. Run it with `make docs`.

A key's description is the string literal after its field. A section with none takes its class's docstring.
"""

import ast
import dataclasses
import functools
import inspect
import itertools
import json
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from ninefold.cli.commands.chat import ChatConfig
from ninefold.cli.commands.score import ScoreConfig
from ninefold.cli.commands.serve import ServeConfig
from ninefold.cli.commands.show import ShowConfig
from ninefold.cli.composing.keys import PLACEHOLDERS, Key, schema_keys
from ninefold.evaluation.report.page import ReportConfig
from ninefold.pipeline.config import CheckConfig, Config, EvaluateConfig
from ninefold.pipeline.run_folder.pruning import PruneConfig
from ninefold.synthesis.command import SynthesizeConfig

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/configuration.md"
SCHEMAS: dict[str, type] = {
    "run": Config,
    "eval": EvaluateConfig,
    "serve": ServeConfig,
    "chat": ChatConfig,
    "check": CheckConfig,
    "show": ShowConfig,
    "score": ScoreConfig,
    "report": ReportConfig,
    "prune": PruneConfig,
    "synthesize": SynthesizeConfig,
}
# Those that a command may take without being told to, and so the ones whose values are shown.
_EXPERIMENTS = ("tiny", "full", "rl")
_TYPE_NAMES = {int: "integer", float: "number", str: "text", bool: "true, false"}
_BOUNDS = {"at_least": "≥", "above": ">", "at_most": "≤"}

_INTRODUCTION = """\
# Configuration

<!-- `make docs` writes this page from the config dataclasses. Edit the descriptions there. -->

Set a key with `key=value`, on the command line or as an argument of `ninefold.run`. An unknown key is an error.

```sh
ninefold run experiment=rl model=Qwen/Qwen3-0.6B data.general=tasks.csv rl.optim.lr=1e-5
ninefold run experiment=rl --cfg job                # print every key with its value
ninefold run '+domains.agents.mix.hr.weight=2'      # + adds an entry to a mapping
ninefold run --config-dir mine experiment=own       # read mine/experiment/own.yaml
```

`run`, `eval` and `check` take each value from the last of these that sets it:

1. The default, which is in the code or in [configs/recipe.yaml](../configs/recipe.yaml).
2. `experiment=NAME`, a file in [configs/experiment](../configs/experiment). If none is named it is `tiny`,
   or `full` for a pretrained `model`, or `distill` with `mopd.teacher`, or `rl` for `eval` with `tasks`.
3. `variant=NAME`, a baseline or ablation in [configs/variant](../configs/variant).
4. The command line.

**An experiment always applies, and it overrides many defaults.** The Default column gives the values of `tiny`, `full`
and `rl` where they differ. For any other experiment, use `--cfg job`. In a key, `NAME`, `EFFORT` and `ENV` stand for
names that you choose.
"""
_NOTES = {
    "eval": "It takes every key of `run`, and these. Unless the command line sets `quant`, it is `none`.",
    "check": "It takes every key of `run`, and these.",
}


def page() -> str:
    """The text of the whole page."""
    commands = ", ".join(f"[`{name}`](#ninefold-{name})" for name in SCHEMAS)
    blocks = [_INTRODUCTION.rstrip(), f"The commands: {commands}."]
    for name, schema in SCHEMAS.items():
        blocks.append(f"## `ninefold {name}`")
        if name in _NOTES:
            blocks.append(_NOTES[name])
        blocks += _run_tables() if schema is Config else [_table(_own_keys(schema), schema)]
    return "\n\n".join(blocks) + "\n"


def description(key: Key) -> str:
    """A key's description on one line, or "" if it has none."""
    # A field may be inherited, or declared again only to change its default.
    texts = [_docstrings(owner).get(key.field.name) for owner in key.owner.__mro__ if dataclasses.is_dataclass(owner)]
    if key.section:
        texts.append(_docstrings(key.section).get("__doc__"))
    return " ".join(next(filter(None, texts), "").split())


@functools.cache
def _docstrings(owner: type) -> dict[str, str | None]:
    """The string literal after each field of a class, and the first paragraph of its docstring as `__doc__`."""
    (definition,) = ast.parse(inspect.getsource(owner)).body
    assert isinstance(definition, ast.ClassDef)
    found: dict[str, str | None] = {"__doc__": (ast.get_docstring(definition) or "").partition("\n\n")[0]}
    for pair in itertools.pairwise(definition.body):
        match pair:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                found[name] = text
    return found


def _own_keys(schema: type) -> list[Key]:
    """A command's keys, without those that it shares with `run` by inheriting them."""
    inherited = {field.name for field in dataclasses.fields(Config)} if issubclass(schema, Config) else set()
    return [key for key in schema_keys(schema) if key.path[0] not in inherited]


def _run_tables() -> Iterator[str]:
    """A table of the top-level settings, and then a heading and a table for each section."""
    keys = list(schema_keys(Config))
    top_level = [key for key in keys if len(key.path) == 1]
    sections = [key for key in top_level if key.section]
    yield "Its sections: " + ", ".join(f"[`{key.name}`](#{key.name})" for key in sections) + "."
    yield _table([key for key in top_level if not key.section], Config)
    for section in sections:
        yield f"### `{section.name}`"
        yield description(section)
        yield _table([key for key in keys if key.path[0] == section.name and key is not section], Config)


def _table(keys: list[Key], schema: type) -> str:
    lines = ["| Key | Default | Values | Description |", "|---|---|---|---|"]
    for key in keys:
        cells = [f"`{key.name}`", "" if key.section else _default(key, schema), _values(key), description(key)]
        lines.append("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |")
    return "\n".join(lines)


def _default(key: Key, schema: type) -> str:
    """The default, and under it each experiment's value that differs."""
    default = _shown(_default_in_code(key, schema))
    if not issubclass(schema, Config):
        return default
    if _is_in_mapping(key):
        files = [name for name in ("recipe", *_EXPERIMENTS) if _values_in_file(name, key)]
        return f"{default}<br>overridden in {', '.join(files)}" if files else default
    for value in _values_in_file("recipe", key):
        default = _shown(value)
    lines = [default]
    for name in _EXPERIMENTS:
        lines += [f"{name}: {shown}" for shown in map(_shown, _values_in_file(name, key)) if shown != default]
    return "<br>".join(lines)


def _is_in_mapping(key: Key) -> bool:
    return any(part in PLACEHOLDERS.values() for part in key.path)


def _default_in_code(key: Key, schema: type) -> Any:
    """It is read from an instance, since a section's factory may change its class's defaults."""
    if _is_in_mapping(key):
        return getattr(key.owner(), key.field.name)
    return functools.reduce(getattr, key.path, schema())


def _values_in_file(name: str, key: Key) -> list[Any]:
    """What a YAML file sets a key to: no value or one, or one for each entry of a mapping."""
    nodes = [_read_yaml(name)]
    for part in key.path:
        if part in PLACEHOLDERS.values():
            nodes = [entry for node in nodes for entry in node.values()]
        else:
            nodes = [node[part] for node in nodes if part in node]
    # YAML reads a number such as 1e-4 as text.
    is_float = float in (key.annotation, *typing.get_args(key.annotation))
    return [float(node) if is_float and isinstance(node, str | int) else node for node in nodes]


@functools.cache
def _read_yaml(name: str) -> Any:
    folder = "configs" if name == "recipe" else "configs/experiment"
    return yaml.safe_load((ROOT / folder / f"{name}.yaml").read_text())


def _shown(value: Any) -> str:
    """A value as it is written in an override."""
    if value == "???":
        return "required"
    text = _as_yaml(value)
    return f"`` {text} ``" if "`" in text else f"`{text}`"


def _as_yaml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name}: {json.dumps(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_as_yaml, value)) + "]"
    if isinstance(value, float):
        return f"{value:.12g}"
    return value if value and isinstance(value, str) else json.dumps(value)


def _values(key: Key) -> str:
    """A key's type, with its choices or its bounds."""
    if key.is_mapping:
        return "mapping"
    if key.section:
        return "section"
    is_optional = type(None) in typing.get_args(key.annotation)
    kind = typing.get_args(key.annotation)[0] if is_optional else key.annotation
    is_list = typing.get_origin(kind) is list
    if is_list:
        (kind,) = typing.get_args(kind)
    metadata = key.field.metadata
    if metadata.get("choices") is not None:
        text = ", ".join(map(_shown, metadata["choices"]))
    else:
        bounds = [f"{sign} {metadata[name]}" for name, sign in _BOUNDS.items() if metadata.get(name) is not None]
        text = f"{_TYPE_NAMES.get(kind, 'any')} {' and '.join(bounds)}".strip()
    if is_list:
        text = f"list ({text})"
    return f"{text}, or null" if is_optional else text


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
