"""Guessing what a misspelt key, command or experiment was meant to be."""

import difflib
from collections.abc import Collection, Iterable, Sequence

from ninefold.cli.composing.keys import PLACEHOLDERS, Key, schema_keys

_LEAST_SIMILARITY = 0.65
# Small enough that the right last part in the wrong section beats a poor match in the right one.
_SECTIONS_WEIGHT = 0.25
_SAME_DEPTH_BONUS = 0.1
_MOST_SUGGESTIONS = 6


def did_you_mean(suggestions: Sequence[str]) -> str:
    """The question that offers `suggestions`, or "" if there are none."""
    if not suggestions:
        return ""
    *others, last = suggestions
    return f"did you mean {', '.join(others)} or {last}?" if others else f"did you mean {last}?"


def choose_from(name: str, options: Collection[str]) -> str:
    """The advice for a `name` that is not among `options`."""
    question = did_you_mean(similar_names(name, options))
    listed = ", ".join(options)
    return f"{question} Choose from {listed}" if question else f"choose from {listed}"


def similar_names(name: str, options: Iterable[str]) -> list[str]:
    """A list of the option that is most like `name`, or of none if none is close."""
    return difflib.get_close_matches(name, list(options), n=1, cutoff=_LEAST_SIMILARITY)


def similar_keys(unknown: str, schema: type, groups: Iterable[str] = ()) -> list[str]:
    """The keys of `schema`, or Hydra's `groups`, that are most like an unknown dotted key.

    The last part must be close, and the sections before it count for less. So `rl.lr` finds `rl.optim.lr`, and `lr`
    finds each stage's.
    """
    given = unknown.split(".")
    paths = [[group] for group in groups] + [_with_given_names(key, given) for key in schema_keys(schema)]
    candidates = [path for path in paths if _is_similar(given[-1], path[-1])]
    if not candidates:
        return []
    best_score = max(_score(given, path) for path in candidates)
    best = [path for path in candidates if _score(given, path) == best_score]
    return [".".join(path) for path in best][:_MOST_SUGGESTIONS]


def _with_given_names(key: Key, given: list[str]) -> list[str]:
    """A key's path, with the user's own names for the entries of mappings."""
    path = list(key.path)
    for index in range(1, min(len(path), len(given) - 1)):
        if path[index] in PLACEHOLDERS.values() and _is_similar(given[index - 1], path[index - 1]):
            path[index] = given[index]
    # Under a mapping such as `envs`, any key is valid.
    if key.is_mapping and not key.section and all(map(_is_similar, given, path)):
        path += given[len(path) :]
    return path


def _score(given: list[str], path: list[str]) -> float:
    *sections, last = given
    score = _similarity(last, path[-1])
    for section in sections:
        closest = max((_similarity(section, part) for part in path[:-1]), default=0)
        score += _SECTIONS_WEIGHT * closest / len(sections)
    if len(path) == len(given):
        score += _SAME_DEPTH_BONUS
    return score


def _is_similar(one: str, other: str) -> bool:
    return _similarity(one, other) > 0


def _similarity(one: str, other: str) -> float:
    """From 0 to 1, and 0 for names that are not close."""
    ratio = difflib.SequenceMatcher(None, one.lower(), other.lower()).ratio()
    return ratio if ratio >= _LEAST_SIMILARITY else 0
