"""Hydra's and OmegaConf's errors, as one line that names the key and suggests what was meant."""

import contextlib
from collections.abc import Iterator, Sequence
from importlib import resources

import yaml
from hydra.errors import HydraException, MissingConfigException
from omegaconf.errors import OmegaConfBaseException

from ninefold.cli.composing.overrides import key_of
from ninefold.cli.composing.suggestions import choose_from, did_you_mean, similar_keys, similar_names
from ninefold.core.errors import InputError, first_line

_RECIPE_GROUPS = ("experiment", "variant")


@contextlib.contextmanager
def input_errors(root: str, schema: type, words: Sequence[str]) -> Iterator[None]:
    """Raise InputError in place of an error in composing `schema` from `root` and `words`."""
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        # Hydra's own error may quote an override whole, secret and all.
        raise InputError(_explain(error, root, schema, words)) from None


def _explain(error: BaseException, root: str, schema: type, words: Sequence[str]) -> str:
    cause = _cause_with_key(error)
    if cause is not None:
        if isinstance(cause, AttributeError | KeyError):
            return _unknown_key(cause, root, schema, words)
        return f"{cause.full_key}: {first_line(cause)}"
    override = getattr(error, "override", None)
    if override:
        # A value that cannot be read cannot be searched for secrets either.
        key, equals, _ = override.partition("=")
        shown = f"{key}=..." if equals else override
        return f"cannot read {shown!r}; write key=value, and quote an odd value twice: \"key='a (b)'\""
    if isinstance(error, MissingConfigException):
        return _unknown_file(error)
    return str(error)


def _cause_with_key(error: BaseException) -> OmegaConfBaseException | None:
    """Hydra's errors often keep the key and the reason in their cause."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, OmegaConfBaseException) and cause.full_key:
            return cause
        cause = cause.__cause__ or cause.__context__
    return None


def _unknown_key(error: OmegaConfBaseException, root: str, schema: type, words: Sequence[str]) -> str:
    # OmegaConf stops at the first part of a key that it does not know. The override has the rest.
    unknown = str(error.full_key)
    key = next((key for key in map(key_of, words) if f"{key}.".startswith(f"{unknown}.")), unknown)
    if error.object_type is dict:
        # The entries of a mapping, such as `domains`, are named by the user and not by the schema.
        before = unknown.removesuffix(str(error.key))
        after = key.removeprefix(unknown)
        entries = similar_names(str(error.key), map(str, error.parent_node))
        suggestions = [before + entry + after for entry in entries]
        otherwise = f"to add it, write +{key}=..."
    else:
        suggestions = similar_keys(key, schema, _RECIPE_GROUPS if root == "recipe" else ())
        otherwise = "--cfg job lists the keys"
    return f"{key}: no such key; {did_you_mean(suggestions) or otherwise}"


def _unknown_file(error: MissingConfigException) -> str:
    """For an experiment or a variant that does not exist."""
    group, _, name = (error.missing_cfg_file or "").rpartition("/")
    options = error.options
    if not options and group in _RECIPE_GROUPS:
        # Hydra lists no options for a name in a YAML file's `defaults`.
        files = resources.files("ninefold.configs").joinpath(group).iterdir()
        options = sorted(file.name.removesuffix(".yaml") for file in files)
    if not options:
        return str(error)
    return f"{first_line(error).rstrip('.')}; {choose_from(name, options)}"
