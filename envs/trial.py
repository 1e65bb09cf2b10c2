"""Trying a task before anything is trained on it."""

import contextlib
import json

from ninefold.envs.types import Answer, Call, Environment, Family, Snapshot, Task


def rehearse(family: Family, task: Task, *, solved: bool | None = None, pausing: bool = False) -> None:
    """Raises ValueError unless doing nothing fails and, if it is to be `solved`, the solver passes.

    `pausing` moves the episode to a new environment after every call, by way of JSON, as a partial rollout does.

    Left unsaid, `solved` is true, except for a family with `check_data`. Its tasks need no solution, and take too long
    to run for every row of a file, so only their data is checked.
    """
    if solved is None:
        if hasattr(family, "check_data"):
            family.check_data(task)
            return
        solved = True
    with contextlib.ExitStack() as stack:

        def opened(snapshot: Snapshot | None = None) -> Environment:
            stack.close()
            env = stack.enter_context(contextlib.closing(family.open(task)))
            if snapshot is not None:
                env.restore(_through_json(snapshot))
                if env.snapshot() != snapshot:
                    raise ValueError("restoring a snapshot does not bring its state back")
            return env

        idle = (env := opened()).snapshot()
        env = opened(idle) if pausing else env
        if solved:
            action = next(solution := family.solve(task, care=1.0))
            while isinstance(action, Call):
                action = solution.send(env.call(action))
                env = opened(env.snapshot()) if pausing else env
            if not isinstance(action, Answer):
                raise ValueError(f"its solver must yield a Call or an Answer, not {action!r:.40}")
            env.submit(action.text)
            if not (verdict := family.verify(task, env.snapshot())).passed:
                raise ValueError(f"its own solution fails this task: {verdict.reason}")
    if family.verify(task, idle).passed:
        raise ValueError("doing nothing passes this task")


def _through_json(snapshot: Snapshot) -> Snapshot:
    with contextlib.suppress(TypeError, ValueError):
        if (copy := json.loads(json.dumps(snapshot))) == snapshot:
            return dict(copy)
    raise ValueError("its state does not survive JSON: use lists for sets and tuples, and keys that are text")
