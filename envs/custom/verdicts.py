"""From a user's verifier or reward function to a verdict."""

import copy
import math
import numbers
import socket
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any

from ninefold.core.errors import ServiceLost
from ninefold.core.user_code.calls import CallFailed, call_user, describe_error
from ninefold.data.pictures.text import IMAGE_MARK, pictures_in, without_pictures
from ninefold.envs.types import Task, Verdict

_SOCKET_ERRORS = (ConnectionRefusedError, ConnectionResetError, ConnectionAbortedError, socket.gaierror)


class _NotAScore(CallFailed):
    """A result of a type that is never a score, such as a list."""


class _Fields(dict[str, Any]):
    """A task as a grader gets it. It notes the error for a field that it does not have."""

    missed: KeyError | None = None

    def __missing__(self, key: str) -> Any:
        self.missed = KeyError(key)
        raise self.missed


def fields_of(task: Task) -> dict[str, Any]:
    """Return a task as a user's code gets it. It is a copy, since the rollouts of a group share their task."""
    fields = {**copy.deepcopy(task.data), "prompt": task.prompt}
    if task.pictures:
        fields["prompt"] = without_pictures(task.prompt, IMAGE_MARK)
        # A prompt may show them in another order than they were given in.
        given = pictures_in(str(fields.get("images"))) or task.pictures
        fields["images"] = [picture.images()[0] for picture in given]
    return fields


def run_grader(
    name: str, grader: Callable[[dict[str, Any], Any], Any], task: Task, work: Any, *, idle: bool
) -> Verdict:
    """Grade a reply or a state. If `grader` raises, exits, hangs or gives no number, the work scores 0.

    Where the policy was `idle`, an error that no reply could cause is raised, so that the checks before a run show it.
    """
    fields = _Fields(fields_of(task))
    try:
        return _verdict(call_user(name, lambda: grader(fields, copy.deepcopy(work))))
    except ServiceLost:
        raise
    except Exception as error:
        # An UnboundLocalError is a NameError that does depend on the reply.
        is_mistake = type(error) is NameError or isinstance(error, ImportError | _NotAScore)
        if idle and (is_mistake or error is fields.missed):
            raise
        return Verdict(0.0, describe_error(error), crashed=True, network_error=_is_network_error(error))


def _is_network_error(error: BaseException) -> bool:
    """Whether an error comes of a failed connection, or of a status that says a server is overloaded or broken."""
    chain: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in chain:
        chain.append(cause)
        cause = cause.__cause__ or cause.__context__
    for each in chain:
        status = getattr(getattr(each, "response", None), "status_code", None) or getattr(each, "status", None)
        if isinstance(status, int):
            return status == 429 or status >= 500
    return any(isinstance(each, _SOCKET_ERRORS) for each in chain)


def _verdict(given: Any) -> Verdict:
    """Check what a grader returned, and make a verdict of it. Named parts are added up, unless one is `score`."""
    if isinstance(given, Mapping) and given:
        if "score" in given:
            # As in verl, the rest is only for the log, and may be anything.
            total = given["score"]
            parts = _parts({name: value for name, value in given.items() if name != "score" and _is_finite(value)})
        else:
            parts = _parts(given)
            total = math.fsum(parts.values())
        listed = ", ".join(f"{name} {value:g}" for name, value in parts.items())
        given = Verdict(total, listed, parts=parts)
    if not isinstance(given, Verdict):
        score = _number(given)
        return Verdict(score, f"scored {score:g}")
    score = _number(given.score)
    parts = _parts(given.parts)
    if given.provisional:
        # The judge gives the score. Until then the reply counts as a pass, so that a solver's can be a demonstration.
        return Verdict(1.0, str(given.reason) or "it is for the judge to score", provisional=True, parts=parts)
    return Verdict(score, str(given.reason) or f"scored {score:g}", bool(given.correct), parts=parts)


def _is_finite(value: Any) -> bool:
    try:
        _number(value)
    except CallFailed:
        return False
    return True


def _parts(given: Mapping[Any, Any]) -> dict[str, float]:
    return {str(name): _number(value, f"the part {name!r:.40} of a score") for name, value in given.items()}


def _number(score: Any, what: str = "a score") -> float:
    if getattr(score, "ndim", None) == 0:
        # A scalar of NumPy or PyTorch.
        score = score.item()
    complaint = f"{what} must be a finite number, not {score!r:.40}"
    if score is not None and not isinstance(score, numbers.Real | Decimal):
        raise _NotAScore(complaint)
    if score is None or not math.isfinite(score):
        raise CallFailed(complaint)
    return float(score)
