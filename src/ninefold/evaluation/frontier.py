"""The cold start's frontier: the best score that it reaches at each length, with no more training.

It is sampled several times on each task. A *filter* keeps one of a task's samples, by length and never by score.
Each filter gives a point, and so does greedy decoding. Mixing two of them reaches the line between their points.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from ninefold.evaluation.results import EpisodeResult, EvalResult, ResultRow, group_by_task, pass_at_each_k

_LENGTH_CAPS = 32


class Point(NamedTuple):
    """The mean length and score of one way to use the model."""

    tokens: float
    score: float


def start_columns(samples: EvalResult) -> ResultRow:
    """Return what the cold start's row in results.json gains from the frontier's samples."""
    corners = frontier(samples, {episode.key for episode in samples.sampled})
    pass_at = pass_at_each_k(group_by_task(samples.sampled))
    return {"frontier_corners": list(map(list, corners)), "frontier_pass_at": pass_at}


def later_columns(samples: EvalResult, result: EvalResult, tokens: float) -> ResultRow:
    """Return what a later model's row gains: the frontier's score at its length, on its own tasks."""
    corners = frontier(samples, {episode.key for episode in result.sampled})
    return {"frontier": score_at(corners, tokens)} if corners else {}


def frontier(result: EvalResult, keys: Collection[str]) -> list[Point]:
    """Return the frontier's corners on the tasks with these keys, from the shortest. With no such task it has none."""
    tasks = group_by_task(episode for episode in result.sampled if episode.key in keys)
    if not tasks:
        return []
    choices = list(_filtered([_sound_by_length(task) for task in tasks]))
    choices.append([episode for task in tasks for episode in task])
    choices.append([episode for episode in result.greedy if episode.key in keys])
    return _upper_hull(_mean(episodes) for episodes in choices if episodes)


def score_at(corners: Sequence[Point], tokens: float) -> float:
    """Return the frontier's score at a length. Beyond either end, it is that end's."""
    lengths, scores = zip(*corners, strict=True)
    return float(np.interp(tokens, lengths, scores))


def _sound_by_length(task: Sequence[EpisodeResult]) -> list[EpisodeResult]:
    """Return a task's samples from the shortest, less those that can be seen to be broken without a verifier."""
    sound = [episode for episode in task if episode.finished and not episode.malformed_calls]
    return sorted(sound or task, key=lambda episode: episode.tokens)


def _filtered(tasks: list[list[EpisodeResult]]) -> Iterator[list[EpisodeResult]]:
    """Yield what each filter keeps: the sample at one rank of length, or the longest that is within one cap."""
    ranks = max(map(len, tasks))
    for share in np.linspace(0, 1, ranks):
        yield [task[round(share * (len(task) - 1))] for task in tasks]
    lengths = [episode.tokens for task in tasks for episode in task]
    for cap in np.unique(np.quantile(lengths, np.linspace(0, 1, _LENGTH_CAPS))):
        yield [task[max(0, sum(episode.tokens <= cap for episode in task) - 1)] for task in tasks]


def _mean(episodes: Sequence[EpisodeResult]) -> Point:
    return Point(fmean(episode.tokens for episode in episodes), fmean(episode.score for episode in episodes))


def _upper_hull(points: Iterable[Point]) -> list[Point]:
    """Return the points that no mix of others equals at the same length or less."""
    corners: list[Point] = []
    for point in sorted(points, key=lambda point: (point.tokens, -point.score)):
        if corners and point.score <= corners[-1].score:
            continue
        while len(corners) > 1 and corners[-1].score <= score_at([corners[-2], point], corners[-1].tokens):
            corners.pop()
        corners.append(point)
    return corners
