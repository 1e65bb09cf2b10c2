"""What the autonomous families share: a deliverable, a public verifier with a budget, and a hidden one."""

from collections.abc import Mapping, Sequence
from typing import Any

from ninefold.envs.coding.execution import calls
from ninefold.envs.coding.terminal import TerminalEnv, text_files
from ninefold.envs.sandboxes.base import SandboxLimits, snapshot_files
from ninefold.envs.sandboxes.shells import Shells
from ninefold.envs.tools import tool
from ninefold.envs.types import Answer, Call, Snapshot, Solution, Task, TaskFamily, Verdict

DELIVERABLE = "solution.py"
FREE_SUBMISSIONS = 3
PENALTY = 0.25
Cases = Sequence[Sequence[Any]]
"""Pairs of arguments and what is expected of them."""
_BLANK = "    return None\n"


class Autonomous(TaskFamily):
    """Tasks whose deliverable defines one function, `answer`. A subclass generates the tasks and solves them."""

    domain = "coding"
    slow = True

    def __init__(self, shells: Shells) -> None:
        self.shells = shells

    def open(self, task: Task) -> "AutonomousEnv":
        return AutonomousEnv(self, task)

    def verify(self, task: Task, snapshot: Snapshot) -> Verdict:
        verdict = self.judge(task, text_files(snapshot_files(snapshot)), "hidden")
        if not verdict.score:
            return verdict
        extra = snapshot["used"]["submissions"] - FREE_SUBMISSIONS
        if extra > 0:
            return Verdict(max(0.0, verdict.score - PENALTY * extra), f"right, with {extra} submissions too many")
        return verdict

    def judge(self, task: Task, files: Mapping[str, str], which: str) -> Verdict:
        """Run the deliverable in a clean sandbox, on the "public" or the "hidden" cases."""
        cases = task.data[which]
        try:
            results = calls.call_function(
                self.shells, files.get(DELIVERABLE, ""), "answer", [(args, {}) for args, _ in cases]
            )
        except calls.CodeFailed as failure:
            return Verdict(0.0, f"{DELIVERABLE} gave no answer: {failure}")
        return self.assess(task, cases, results)

    def assess(self, task: Task, cases: Cases, results: list[Any]) -> Verdict:
        """Score the deliverable's results. Each must equal what its case expects."""
        wrong = [(args, right, given) for (args, right), given in zip(cases, results, strict=True) if given != right]
        if not wrong:
            return Verdict(1.0, f"all {len(cases)} cases are right")
        args, right, given = wrong[0]
        return Verdict(0.0, f"{len(wrong)} of {len(cases)} are wrong: {args!r:.80} gave {given!r:.80}, not {right!r}")

    def make_task(
        self, key: str, goal: str, parameters: str, level: int, files: Mapping[str, str], **data: Any
    ) -> Task:
        """Make a task of a goal and its files. `parameters` are those of `answer`, and `data` has the cases."""
        prompt = (
            f"{goal} Put it in {DELIVERABLE}, as `answer({parameters})`; it can use no other file. It is judged on "
            f"cases that you cannot see. You may submit {FREE_SUBMISSIONS} times, and each time more costs {PENALTY}."
        )
        files = {**files, DELIVERABLE: f"def answer({parameters}):\n{_BLANK}"}
        return Task(self.name, key, prompt, {"files": files, "deliverable": DELIVERABLE, **data}, level)


class AutonomousEnv(TerminalEnv):
    """A terminal with the public verifier. It counts the submissions, and a subclass's queries."""

    def __init__(self, family: Autonomous, task: Task) -> None:
        super().__init__(family.shells.open(SandboxLimits(), task.data["files"]))
        self._family = family
        self._task = task
        self._used = {"submissions": 0, "queries": 0}

    def snapshot(self) -> Snapshot:
        return super().snapshot() | {"used": dict(self._used)}

    def restore(self, snapshot: Snapshot) -> None:
        super().restore(snapshot)
        self._used = dict(snapshot["used"])

    @tool(name="submit", description=f"Have the public verifier try {DELIVERABLE}, and say what is wrong.")
    def try_public_cases(self) -> str:
        verdict = self._family.judge(self._task, self.files.texts, "public")
        # Only now, so that a call which is made again after an outage counts once.
        self._used["submissions"] += 1
        return f"Submission {self._used['submissions']}: {verdict.reason}."


def deliver(lines: Sequence[str], care: float) -> Solution:
    """End a solver's episode: write `lines` as the body of `answer`, and submit it if careful."""
    yield Call("edit", {"path": DELIVERABLE, "old": _BLANK, "new": "".join(f"    {line}\n" for line in lines)})
    if care > 0.5:
        yield Call("submit")
    yield Answer("Done.")
