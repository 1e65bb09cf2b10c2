"""Composing a config with Hydra, for the command line and for the Python API."""

import functools
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from omegaconf import DictConfig, OmegaConf

from ninefold.cli.composing.errors import input_errors
from ninefold.cli.composing.overrides import quoted
from ninefold.cli.composing.secrets import remember_override, remember_secrets
from ninefold.core.errors import InputError
from ninefold.core.user_code.targets import add_import_path

_log = logging.getLogger(__name__)


def compose(root: str, schema: type, overrides: Sequence[str], config_dir: str | Path | None = None) -> Any:
    """Return a `schema` made from configs/`root`.yaml and `overrides`. A program's own Hydra is left as it was."""
    with input_errors(root, schema, overrides):
        words = register(root, schema, overrides)
        if config_dir is not None:
            if not Path(config_dir).is_dir():
                raise InputError(f"config_dir: there is no folder {str(config_dir)!r}")
            add_import_path(config_dir)
            url = f"file://{Path(config_dir).resolve()}"
            words.append(f"hydra.searchpath=[{url!r}]")
        callers_hydra = GlobalHydra.instance().hydra
        GlobalHydra.instance().clear()
        try:
            with hydra.initialize_config_module("ninefold.configs", version_base="1.3"):
                return as_object(schema, hydra.compose(root, words))
        finally:
            GlobalHydra.instance().hydra = callers_hydra


def register(root: str, schema: type, words: Sequence[str]) -> list[str]:
    """Store the configs that the root YAML files name in their defaults, and return the words to give Hydra.

    Hydra cannot make a new domain, expert or part of a mix itself, so `+domains.…` gets an empty entry to add to.
    """
    words = [quoted(word) for word in words]
    additions = OmegaConf.create()
    for index, word in enumerate(words):
        remember_override(word)
        match = re.match(r"\+\+?(domains\.[^=]+)=(\{?)", word)
        if match:
            key, sets_whole_entry = match.groups()
            OmegaConf.update(additions, key if sets_whole_entry else key.rpartition(".")[0], {})
            # The entry now has defaults, which a single + would refuse to replace.
            words[index] = f"++{word.lstrip('+')}"
    if root == "recipe":
        # This imports torch, which only the commands that run a model can afford.
        from ninefold.cli.composing.experiments import with_implied_overrides

        words = with_implied_overrides(words, schema)
    _store_schema(schema)
    ConfigStore.instance().store("ninefold_additions", additions)
    return words


def as_object(schema: type, composed: DictConfig) -> Any:
    """Turn Hydra's config into an instance of `schema`, and take note of its secrets."""
    secret_keys = remember_secrets(composed)
    if secret_keys:
        _log.info("Taken as secrets, which are not recorded and redo nothing when changed: %s", ", ".join(secret_keys))
    # Merging again catches unknown keys that were forced in with `+`.
    return OmegaConf.to_object(OmegaConf.merge(_structured(schema), OmegaConf.to_container(composed)))


# OmegaConf takes a tenth of a second to read the run's schema, so neither of these repeats it.
@functools.cache
def _structured(schema: type) -> DictConfig:
    return OmegaConf.structured(schema)


@functools.lru_cache(maxsize=1)
def _store_schema(schema: type) -> None:
    ConfigStore.instance().store("ninefold_schema", schema)
