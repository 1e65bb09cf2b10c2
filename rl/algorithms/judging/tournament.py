"""Turning the judge's scores into verdicts: a tournament within each group for training, a rating for evaluation."""

import itertools
import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

from ninefold.core.errors import ServiceLost
from ninefold.envs.types import Verdict
from ninefold.harnesses.tokens.segments import Kind
from ninefold.rl.algorithms.judging.judge import HIGHEST, LOWEST, Judge
from ninefold.rl.rollout.buffer import in_groups
from ninefold.rl.rollout.types import Rollout, over_budget, scored

_UNREADABLE = "the judge gave it no readable score"
_log = logging.getLogger(__name__)


def judge_groups(judge: Judge, rollouts: Sequence[Rollout], lengths: Mapping[str, float]) -> dict[str, float]:
    """Give each text the share of its matches that it won, and return the metrics.

    `lengths` has the cold start's length for each task. A text that the judge read, and never gave readable scores
    to, is a failed episode.
    """
    groups = [group for group in in_groups(scored(rollouts)) if any(map(_is_waiting, group))]
    entrants = [rollout for group in groups for rollout in group]
    admitted = {id(r) for r in entrants if _is_waiting(r) and not over_budget(r)}
    long = {id(r) for r in entrants if r.count(Kind.ANSWER) > judge.config.sigma * lengths[r.task.key]}
    fit = admitted - long
    matches = [pair for group in groups for pair in _pairings(group, judge.config.opponents)]
    read = [(one, other) for one, other in matches if id(one) in fit and id(other) in fit]
    points: dict[int, list[float]] = defaultdict(list)
    for one, other in matches:
        if not {id(one), id(other)} <= fit:
            points[id(one)].append(id(one) in fit)
            points[id(other)].append(id(other) in fit)
    cases = [(a.task.full_prompt, (_text(a), _text(b))) for one, other in read for a, b in ((one, other), (other, one))]
    scores = judge.score(cases)
    shown = {id(rollout): rollout for pair in read for rollout in pair}
    unscored = dict(shown)
    dropped = []
    for (one, other), forward, backward in zip(read, scores[::2], scores[1::2], strict=True):
        # One order alone would bring the position bias back.
        if forward and backward:
            won = match(forward, backward)
            points[id(one)].append(won)
            points[id(other)].append(1 - won)
            unscored.pop(id(one), None)
            unscored.pop(id(other), None)
        else:
            dropped += [(one, other), (other, one)]
    # A text that cannot be scored even alone is to blame for its matches, and loses them.
    alone = judge.score([(rollout.task.full_prompt, (_text(rollout),)) for rollout in unscored.values()])
    blamed = {key for key, rating in zip(unscored, alone, strict=True) if rating is None}
    for one, other in dropped:
        if id(other) in blamed and id(one) not in blamed:
            points[id(one)].append(1)
            unscored.pop(id(one), None)
    _check_readable(list(unscored.values()), list(shown.values()))
    for rollout in filter(_is_waiting, entrants):
        own = points[id(rollout)]
        if id(rollout) in unscored:
            rollout.fail(_UNREADABLE)
        elif own:
            rollout.verdict = Verdict(fmean(own), f"won {sum(own):g} of {len(own)} matches")
        else:
            rollout.lose("the rest of its group was lost, so it had no match")
    counts = {"verdicts": len(scores), "unreadable": scores.count(None), "too_long": len(admitted & long)}
    return {f"judge/{name}": count for name, count in counts.items()} if groups else {}


def judge_each(judge: Judge, rollouts: Sequence[Rollout]) -> None:
    """Score each text alone, from 0 to 1. Shares of a tournament average a half, and could show no progress."""
    waiting = list(filter(_is_waiting, rollouts))
    records = judge.score([(rollout.task.full_prompt, (_text(rollout),)) for rollout in waiting])
    _check_readable([rollout for rollout, scores in zip(waiting, records, strict=True) if not scores], waiting)
    if None in records:
        _log.warning("%d of the judge's %d ratings were unreadable, and score 0.", records.count(None), len(records))
    for rollout, scores in zip(waiting, records, strict=True):
        if scores:
            rollout.verdict = Verdict((scores[0] - LOWEST) / (HIGHEST - LOWEST), f"the judge gave it {scores[0]}")
        else:
            rollout.fail(_UNREADABLE)


def match(forward: Sequence[int], backward: Sequence[int]) -> float:
    """The share won by the text that came first in `forward`, and second in `backward`."""
    return (_result(*forward) + 1 - _result(*backward)) / 2


def _check_readable(unscored: Sequence[Rollout], shown: Sequence[Rollout]) -> None:
    """A text or a brief can put the judge off. If most texts do, of several briefs, the judge does not work."""
    if len(unscored) > len(shown) / 2 and len({rollout.task.key for rollout in unscored}) > 1:
        raise ServiceLost(
            f"judge: it gave no readable scores to {len(unscored)} of {len(shown)} texts. "
            "Raise judge.max_tokens or judge.max_context, or choose another judge.model"
        )


def _pairings(group: Sequence[Rollout], opponents: int | None) -> list[tuple[Rollout, Rollout]]:
    """Seated in a ring, each meets its nearest neighbours."""
    reach = len(group) if opponents is None else opponents // 2
    seats = itertools.combinations(range(len(group)), 2)
    return [(group[i], group[j]) for i, j in seats if min(j - i, len(group) + i - j) <= reach]


def _result(first: int, second: int) -> float:
    return 0.5 if first == second else float(first > second)


def _is_waiting(rollout: Rollout) -> bool:
    return rollout.verdict is not None and rollout.verdict.provisional


def _text(rollout: Rollout) -> str:
    assert rollout.snapshot is not None
    return str(rollout.snapshot["reply"])
