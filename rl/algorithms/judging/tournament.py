"""Turning the judge's scores into verdicts: a tournament within each group for training, a rating for evaluation."""

import itertools
import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

from ninefold.core.errors import ServiceLost
from ninefold.data.pictures.text import without_pictures
from ninefold.envs.types import Verdict
from ninefold.harnesses.tokens.segments import TokenKind
from ninefold.rl.algorithms.judging.judge import HIGHEST, LOWEST, Judge
from ninefold.rl.rollout.buffer import in_groups
from ninefold.rl.rollout.manager import Generate
from ninefold.rl.rollout.types import Rollout, over_budget, scored

Points = dict[int, list[float]]
"""What each text, by its rollout's `id`, won in each of its matches."""
_UNREADABLE = "the judge gave it no readable score"
_log = logging.getLogger(__name__)


def judge_groups(judge: Judge, rollouts: Sequence[Rollout], lengths: Mapping[str, float]) -> dict[str, float]:
    """Give each text the share of its matches that it won, and return the metrics.

    `lengths` has the cold start's length for each task. A text that the judge read, and never gave readable scores
    to, is a failed episode.
    """
    groups = [group for group in in_groups(scored(rollouts)) if any(map(_is_waiting, group))]
    entrants = [rollout for group in groups for rollout in group]
    admitted = [rollout for rollout in entrants if _is_waiting(rollout) and not over_budget(rollout)]
    eligible = {
        id(rollout)
        for rollout in admitted
        if rollout.count(TokenKind.ANSWER) <= judge.config.sigma * lengths[rollout.task.key]
    }

    points: Points = defaultdict(list)
    contested = []
    for group in groups:
        for one, other in _pairings(group, judge.config.opponents):
            if id(one) in eligible and id(other) in eligible:
                contested.append((one, other))
            else:
                # A text that is not eligible loses unread.
                points[id(one)].append(id(one) in eligible)
                points[id(other)].append(id(other) in eligible)
    scores, unscored = _play_matches(judge, contested, points)

    for rollout in filter(_is_waiting, entrants):
        own = points[id(rollout)]
        if id(rollout) in unscored:
            rollout.fail(_UNREADABLE)
        elif own:
            _settle(rollout, fmean(own), f"won {sum(own):g} of {len(own)} matches")
        else:
            rollout.lose("the rest of its group was lost, so it had no match")
    if not groups:
        return {}
    return {
        "judge/verdicts": len(scores),
        "judge/unreadable": scores.count(None),
        "judge/too_long": len(admitted) - len(eligible),
    }


def _play_matches(
    judge: Judge, matches: Sequence[tuple[Rollout, Rollout]], points: Points
) -> tuple[list[tuple[int, ...] | None], set[int]]:
    """Judge each match in both orders, and add to `points`. Returns the scores, and the texts that never got one."""
    cases = []
    for one, other in matches:
        cases.append((_brief(one), (_text(one), _text(other))))
        cases.append((_brief(other), (_text(other), _text(one))))
    scores = judge.score(cases)

    shown = {id(rollout): rollout for pair in matches for rollout in pair}
    unscored = dict(shown)
    dropped = []
    for (one, other), forward, backward in zip(matches, scores[::2], scores[1::2], strict=True):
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
    alone = judge.score([(_brief(rollout), (_text(rollout),)) for rollout in unscored.values()])
    blamed = {key for key, rating in zip(unscored, alone, strict=True) if rating is None}
    for one, other in dropped:
        if id(other) in blamed and id(one) not in blamed:
            points[id(one)].append(1)
            unscored.pop(id(one), None)
    _check_readable(list(unscored.values()), list(shown.values()))
    return scores, set(unscored)


def judge_each(judge: Judge, rollouts: Sequence[Rollout]) -> None:
    """Score each text alone, from 0 to 1. Shares of a tournament average a half, and could show no progress."""
    waiting = list(filter(_is_waiting, rollouts))
    records = judge.score([(_brief(rollout), (_text(rollout),)) for rollout in waiting])
    _check_readable([rollout for rollout, scores in zip(waiting, records, strict=True) if not scores], waiting)
    if None in records:
        _log.warning("%d of the judge's %d ratings were unreadable, and score 0.", records.count(None), len(records))
    for rollout, scores in zip(waiting, records, strict=True):
        if scores:
            _settle(rollout, (scores[0] - LOWEST) / (HIGHEST - LOWEST), f"the judge gave it {scores[0]}")
        else:
            rollout.fail(_UNREADABLE)


def with_judge(generate: Generate, judge: Judge | None) -> Generate:
    """Extend `generate`, so that the judge rates each rollout that its verifier leaves to it."""

    def generate_and_judge(rollouts: Sequence[Rollout]) -> list[Rollout]:
        finished = generate(rollouts)
        if judge:
            judge_each(judge, finished)
        return finished

    return generate_and_judge


def match(forward: Sequence[int], backward: Sequence[int]) -> float:
    """Return the share won by the text that came first in `forward`, and second in `backward`."""
    return (_result(*forward) + 1 - _result(*backward)) / 2


def _check_readable(unscored: Sequence[Rollout], shown: Sequence[Rollout]) -> None:
    """Stop if the judge does not work. One text or task may confuse it, but not most texts of several tasks."""
    if len(unscored) > len(shown) / 2 and len({rollout.task.key for rollout in unscored}) > 1:
        raise ServiceLost(
            f"judge: it gave no readable scores to {len(unscored)} of {len(shown)} texts. "
            "Raise judge.max_tokens or judge.max_context, or choose another judge.model"
        )


def _pairings(group: Sequence[Rollout], opponents: int | None) -> list[tuple[Rollout, Rollout]]:
    """Pair each member of a group with its nearest neighbours in a ring."""
    reach = len(group) if opponents is None else opponents // 2
    pairs = itertools.combinations(range(len(group)), 2)
    return [(group[i], group[j]) for i, j in pairs if min(j - i, len(group) + i - j) <= reach]


def _result(first: int, second: int) -> float:
    return 0.5 if first == second else float(first > second)


def _is_waiting(rollout: Rollout) -> bool:
    return rollout.verdict is not None and rollout.verdict.provisional


def _settle(rollout: Rollout, score: float, reason: str) -> None:
    """Replace a provisional verdict. Its named parts are still logged."""
    rollout.verdict = Verdict(score, reason, parts=rollout.verdict.parts if rollout.verdict else {})


def _brief(rollout: Rollout) -> str:
    return without_pictures(rollout.task.full_prompt)


def _text(rollout: Rollout) -> str:
    assert rollout.snapshot is not None
    return str(rollout.snapshot["reply"])
