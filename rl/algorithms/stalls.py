"""Recognising RL that learns nothing, and saying which setting to change."""

import enum
import logging
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from ninefold.rl.rollout.domains import Domain
from ninefold.rl.training.tracking import read_steps

WINDOW = 5
"""How many steps are looked at while a stage runs, and at its end."""
_NEARLY_ALL = 0.9
# Groups are often equal in a stage that learns well, once it has learnt.
_NEARLY_ALL_EQUAL = 0.95
_SOLVED_SCORE = 0.8
_CLEAR_GAIN = 0.2
_log = logging.getLogger(__name__)


class Stall(enum.Enum):
    """Why a stretch of steps teaches nothing."""

    CRASHED = enum.auto()
    CUT_OFF = enum.auto()
    OVER_BUDGET = enum.auto()
    UNREADABLE = enum.auto()
    SOLVED = enum.auto()
    ALL_ALIKE = enum.auto()


class StallMonitor:
    """Watches a running RL stage's metrics, and warns once of each kind of stall."""

    def __init__(self, domain: Domain, effort: str) -> None:
        self._domain = domain
        self._effort = effort
        self._recent: deque[dict[str, float]] = deque(maxlen=WINDOW)
        # A model that has learnt its tasks is no cause for alarm half-way through.
        self._reported = {Stall.SOLVED}

    def __call__(self, metrics: dict[str, float]) -> None:
        self._recent.append(metrics)
        stall = stall_of(self._recent) if len(self._recent) == WINDOW else None
        if stall and stall not in self._reported:
            self._reported.add(stall)
            _log.warning("The last %d steps taught little: %s", WINDOW, advice(stall, self._domain, self._effort))


def stall_of(steps: Sequence[dict[str, float]]) -> Stall | None:
    """Return the stall that these steps' metrics show, if any."""

    def mean(metric: str) -> float:
        return fmean([step[metric] for step in steps if metric in step] or [0.0])

    if mean("episodes") and mean("crashed") >= mean("episodes"):
        return Stall.CRASHED
    # `over_budget` includes the rollouts that were cut off.
    failures = {
        Stall.CUT_OFF: mean("cut_off"),
        Stall.OVER_BUDGET: mean("over_budget") - mean("cut_off"),
        Stall.UNREADABLE: mean("unreadable"),
    }
    failed = sum(failures.values())
    equal = mean("groups_all_equal") >= _NEARLY_ALL_EQUAL
    if failed >= _NEARLY_ALL or (equal and failed > 0.5):
        return max(failures, key=failures.__getitem__)
    if equal:
        return Stall.SOLVED if mean("score") >= _SOLVED_SCORE else Stall.ALL_ALIKE
    return None


def diagnose(stage: Path, domain: Domain, effort: str) -> str | None:
    """Say why a finished RL stage learnt nothing or ended badly, with the key to change. None for a sound stage."""
    steps = [step for step in read_steps(stage) if "cut_off" in step]
    scores = [step["score"] for step in steps]
    gained = len(steps) > WINDOW and fmean(scores[-WINDOW:]) - fmean(scores[:WINDOW]) >= _CLEAR_GAIN
    stall = stall_of(steps)
    if stall and not gained:
        return f"learnt next to nothing: {advice(stall, domain, effort)}"
    stall = stall_of(steps[-WINDOW:])
    if stall and stall is not Stall.SOLVED:
        return f"had stopped learning by its last steps: {advice(stall, domain, effort)}"
    return None


def advice(stall: Stall, domain: Domain, effort: str) -> str:
    """Put a stall in words, with the keys that bear on it."""
    tasks = domain.file_key or f"domains.{domain.name}.levels"
    match stall:
        case Stall.CRASHED:
            return "every episode crashed in a tool or the verifier, and scored 0. Mend the error that the log gives."
        case Stall.CUT_OFF:
            return f"most rollouts were cut off. Raise {' or '.join(_caps(domain))}, and max_context if that is set."
        case Stall.OVER_BUDGET:
            return f"most rollouts were over budget. Raise domains.{domain.name}.experts.{effort}.tau."
        case Stall.UNREADABLE:
            return "most replies had no readable answer. Reword answer_format, or teach the format in a cold start."
        case Stall.SOLVED:
            return f"the model passes most tasks every time. Set harder ones, with {tasks}, or raise rl.temperature."
        case Stall.ALL_ALIKE:
            return (
                "nearly every group's rewards were equal. If the model always gives one reply, lower rl.optim.lr. "
                f"Otherwise set easier tasks, with {tasks}, or raise rl.samples."
            )


def _caps(domain: Domain) -> list[str]:
    """The keys of the caps that are in force, with their values."""
    config = domain.config
    caps = {}
    for env in domain.source.families:
        for name, value in zip(("max_tokens", "max_reply_tokens"), config.caps(env), strict=True):
            if value:
                caps[config.cap_key(domain.name, env, name)] = value
    return [f"{key} (now {value})" for key, value in caps.items()]
