"""Hydra, for the command line and for the Python API: from overrides to a config, and its errors made plain."""

import contextlib
import logging
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString, Transformer
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from omegaconf.resolvers import oc

from ninefold.core import redaction
from ninefold.core.errors import InputError, first_line
from ninefold.core.redaction import Leaf
from ninefold.core.user_code.targets import search_in

_log = logging.getLogger(__name__)


def compose(root: str, schema: type, overrides: Sequence[str], config_dir: str | Path | None = None) -> Any:
    """Leaves alone the Hydra of a program that has its own."""
    words, outer = register(root, schema, overrides), GlobalHydra.instance().hydra
    if config_dir is not None:
        if not Path(config_dir).is_dir():
            raise InputError(f"config_dir: there is no folder {str(config_dir)!r}")
        search_in(config_dir)
        words.append(f"hydra.searchpath=[{('file://' + str(Path(config_dir).resolve()))!r}]")
    GlobalHydra.instance().clear()
    try:
        with input_errors(), hydra.initialize_config_module("ninefold.configs", version_base="1.3"):
            return as_object(schema, hydra.compose(root, words))
    finally:
        GlobalHydra.instance().hydra = outer


def register(root: str, schema: type, words: Sequence[str], usage: str = "") -> list[str]:
    """Stores what the root YAML files ask for, and returns the words to give Hydra.

    Hydra cannot make a new domain, expert or part of a mix itself, so `+domains.…` gets an empty entry to add to.
    """
    entries, words = OmegaConf.create(), list(map(_quoted, words))
    for index, word in enumerate(words):
        _remember_override(word)
        if match := re.match(r"\+\+?(domains\.[^=]+)=(\{?)", word):
            OmegaConf.update(entries, match[1] if match[2] else match[1].rpartition(".")[0], {})
            # The entry now has defaults, which a single + would refuse to replace.
            words[index] = f"++{word.lstrip('+')}"
    if root == "recipe":
        # Only the commands that run a model can afford to load this.
        from ninefold.cli.experiments import implied_overrides
        from ninefold.pipeline.config import EvaluateConfig

        place = next((index for index, word in enumerate(words) if re.match(r"[+~\w.]+=", word)), len(words))
        words[place:place] = implied_overrides(words, evaluating=schema is EvaluateConfig)
    store = ConfigStore.instance()
    store.store("schema", schema)
    store.store("usage", {"help": {"header": usage}}, package="hydra")
    store.store("additions", entries)
    return words


def _quoted(word: str) -> str:
    """Hydra's grammar would refuse a path with brackets or non-Latin letters, and sweep over one with a comma."""
    if not (parts := re.fullmatch(r"([+\w.]+=)([^'\"\[{].*)", word)) or "${" in word:
        return word
    path = "," in word and os.path.exists(parts[2])
    try:
        OverridesParser.create().parse_override(word)
    except HydraException:
        path = True
    return parts[1] + QuotedString(parts[2], Quote.single).with_quotes() if path else word


def _remember_override(word: str) -> None:
    with contextlib.suppress(HydraException):
        override = OverridesParser.create().parse_override(word)
        key = override.key_or_group
        if override.is_choice_sweep():
            values = list(override.sweep_iterator(Transformer.encode))
            # Each job's overrides are written anew.
            for text, value in zip(override.sweep_string_iterator(), values, strict=True):
                redaction.remember_override(key, text, value)
            redaction.remember_override(key, word.partition("=")[2], values)
        else:
            redaction.remember_override(key, word.partition("=")[2], override.value())


def remember_secrets(composed: DictConfig) -> list[str]:
    """Tell `redacted` of a config's secrets, and return their keys."""
    return redaction.remember(list(_traced_leaves(composed)))


def as_object(schema: type, composed: DictConfig) -> Any:
    """Merging again catches keys that were forced in with `+`."""
    if keys := remember_secrets(composed):
        _log.info("Taken as secrets, which are not recorded and redo nothing when changed: %s", ", ".join(keys))
    return OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(schema), OmegaConf.to_container(composed)))


def _traced_leaves(composed: DictConfig) -> Iterator[Leaf]:
    """Each value, with the environment variables that it reads, directly or through other keys."""
    read: dict[str, str] = {}

    def traced(name: str, *default: Any) -> Any:
        if name in os.environ:
            read[name] = os.environ[name]
        return oc.env(name, *default)

    def visit(node: Any, key: str) -> Iterator[Leaf]:
        for name in range(len(node)) if OmegaConf.is_list(node) else list(node):
            path = key if OmegaConf.is_list(node) else f"{key}.{name}".lstrip(".")
            read.clear()
            try:
                value = node[name]
            except OmegaConfBaseException:
                continue  # It is reported when the config itself is resolved.
            variables = dict(read)
            parts = visit(value, path) if OmegaConf.is_config(value) else redaction.leaves_of(value, path)
            yield from (part._replace(variables={**variables, **part.variables}) for part in parts)

    OmegaConf.register_new_resolver("ninefold.env", traced, replace=True)
    return visit(OmegaConf.create(_retargeted(OmegaConf.to_container(composed))), "")


def _retargeted(raw: Any) -> Any:
    if isinstance(raw, dict):
        return {key: _retargeted(part) for key, part in raw.items()}
    if isinstance(raw, list):
        return list(map(_retargeted, raw))
    return re.sub(r"\$\{\s*oc\.env\s*:", "${ninefold.env:", raw) if isinstance(raw, str) else raw


@contextlib.contextmanager
def input_errors() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        # Hydra's own error may quote an override whole.
        raise InputError(_explain(error)) from None


def _explain(error: BaseException) -> str:
    """Hydra's errors run to several lines, and often keep the key and the reason in their cause."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, OmegaConfBaseException) and cause.full_key:
            unknown = isinstance(cause, AttributeError | KeyError) and "nterpolation" not in type(cause).__name__
            return f"{cause.full_key}: {'no such key' if unknown else first_line(cause)}"
        cause = cause.__cause__ or cause.__context__
    if override := getattr(error, "override", None):
        # A value that cannot be read cannot be searched for secrets either.
        key, equals, _ = override.partition("=")
        shown = f"{key}=..." if equals else override
        return f"cannot read {shown!r}; write key=value, and quote an odd value twice: \"key='a (b)'\""
    options = getattr(error, "options", None)
    return f"{first_line(error)}; choose from {', '.join(options)}" if options else str(error)
