"""Finding the secrets in overrides and in a composed config, so that `redacted` can hide them."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any

from hydra.core.override_parser.types import Transformer
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from omegaconf.resolvers import oc

from ninefold.cli.composing.overrides import parse
from ninefold.core import redaction
from ninefold.core.redaction import Leaf


def remember_override(word: str) -> None:
    """Tell `redacted` of any secret in one override, before an error can quote it."""
    with contextlib.suppress(HydraException):
        override = parse(word)
        key = override.key_or_group
        written = word.partition("=")[2]
        if not override.is_choice_sweep():
            redaction.register_override(key, written, override.value())
            return
        values = list(override.sweep_iterator(Transformer.encode))
        # Hydra writes each job's overrides anew.
        for text, value in zip(override.sweep_string_iterator(), values, strict=True):
            redaction.register_override(key, text, value)
        redaction.register_override(key, written, values)


def remember_secrets(composed: DictConfig) -> list[str]:
    """Tell `redacted` of a config's secrets, and return their keys."""
    return redaction.register_secrets(list(_traced_leaves(composed)))


def _traced_leaves(composed: DictConfig) -> Iterator[Leaf]:
    """Each value, with the environment variables that it reads, directly or through other keys."""
    variables_read: dict[str, str] = {}

    def traced_env(name: str, *default: Any) -> Any:
        if name in os.environ:
            variables_read[name] = os.environ[name]
        return oc.env(name, *default)

    def visit(node: Any, key: str) -> Iterator[Leaf]:
        is_list = OmegaConf.is_list(node)
        names = range(len(node)) if is_list else list(node)
        for name in names:
            path = key if is_list else f"{key}.{name}".lstrip(".")
            variables_read.clear()
            try:
                value = node[name]
            except OmegaConfBaseException:
                continue  # It is reported when the config itself is resolved.
            variables = dict(variables_read)
            leaves = visit(value, path) if OmegaConf.is_config(value) else redaction.leaves_of(value, path)
            for leaf in leaves:
                yield leaf._replace(variables={**variables, **leaf.variables})

    OmegaConf.register_new_resolver("ninefold.env", traced_env, replace=True)
    return visit(OmegaConf.create(_with_traced_env(OmegaConf.to_container(composed))), "")


def _with_traced_env(raw: Any) -> Any:
    """An unresolved config in which each `${oc.env:...}` goes to the resolver that records it."""
    if isinstance(raw, dict):
        return {key: _with_traced_env(value) for key, value in raw.items()}
    if isinstance(raw, list):
        return [_with_traced_env(item) for item in raw]
    if isinstance(raw, str):
        return re.sub(r"\$\{\s*oc\.env\s*:", "${ninefold.env:", raw)
    return raw
