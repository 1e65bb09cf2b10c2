"""Write one function. The tests and the function never share a process.

The tests run first on the reference, to record their calls. The candidate answers those calls, and the tests then run
again on its answers.
"""

import functools
import random
import re
import textwrap
from dataclasses import replace

from ninefold.envs.coding import steps
from ninefold.envs.coding.execution import calls, replies
from ninefold.envs.coding.execution.packing import PACKING
from ninefold.envs.sandboxes.shells import Shells
from ninefold.envs.types import Answer, SingleTurnEnv, Snapshot, Solution, Task, TaskFamily, Verdict

_FUTURE = re.compile(r"^from __future__ .*\n", re.MULTILINE)
_NEEDS_THE_OBJECTS = (
    "its tests need more than a copy of each result, such as changed arguments or a class of the solution's own"
)
_RECORD = """
_calls, _open = [], []

def _stand_in(*args, **keywords):
    if not _open:
        _calls.append(_pack((args, keywords)))
        # Packing uses up an iterator, so the reference gets the copy that a candidate would.
        if "'iterator'" in repr(_calls[-1]):
            args, keywords = _unpack(_calls[-1])
    _open.append(0)
    result = _reference(*args, **keywords)
    _open.pop()
    return result
"""
_REPLAY = """
def _stand_in(*args, **keywords):
    arguments, result = _calls.pop(0)
    given = _pack((args, keywords))
    assert given == arguments or repr(given) == repr(arguments)  # nan equals nothing.
    return _unpack(result)
"""


class Functions(TaskFamily):
    """A function to complete, generated or from a file. Level n is a function of n steps."""

    name = "function"
    domain = "coding"
    max_level = 6
    words = steps.FUNCTION_NAMES

    def __init__(self, shells: Shells) -> None:
        self._shells = shells

    def generate(self, rng: random.Random, level: int) -> Task:
        while True:
            name = rng.choice(steps.FUNCTION_NAMES)
            chosen = rng.sample(steps.OPERATIONS, level)
            inputs = steps.random_inputs(rng, 8)
            codes = [step.code for step in chosen]
            results = [steps.apply(codes, values) for values in inputs]
            if len(set(map(tuple, results))) > 4:
                break
        wanted = ", then ".join(step.description for step in chosen)
        stub = f'def {name}(xs):\n    """Take a list of integers and {wanted}."""\n'
        body = "".join(f"    xs = {step.code}\n" for step in chosen) + "    return xs\n"
        tests = "".join(f"assert {name}({xs}) == {result}\n" for xs, result in zip(inputs, results, strict=True))
        return completion_task(name, stub, body, tests, key=wanted, level=level)

    def open(self, task: Task) -> SingleTurnEnv:
        # So that workers are told whether the run began with a shell.
        self._shells.missing()
        return SingleTurnEnv()

    def verify(self, task: Task, snapshot: Snapshot) -> Verdict:
        reply = snapshot["reply"]
        if len(reply) > calls.MAX_SOURCE_CHARACTERS:
            return Verdict(0.0, f"the reply is over {calls.MAX_SOURCE_CHARACTERS} characters")
        # A reply with no code is tested too: that is how a task which the bare stub passes is found out.
        verdict = self._test(task, reply)
        if verdict.passed or replies.python_blocks(reply):
            return verdict
        return replace(verdict, reason="the reply has no Python code", unreadable=True)

    def _test(self, task: Task, reply: str) -> Verdict:
        name = task.data["name"]
        source = source_of(reply, name, task.data["preamble"])
        with_sets = calls.builds_sets(f"{task.data['solution']}\n{task.data['tests']}")
        test_calls = _record_calls(self._shells, _test_program(task, _RECORD), with_sets)
        try:
            results = calls.call_function(self._shells, source, name, test_calls, packed=True)
        except calls.CodeFailed as failure:
            return Verdict(0.0, str(failure))
        replay = _test_program(task, f"_calls = {list(zip(test_calls, results, strict=True))!r}{_REPLAY}")
        try:
            calls.run_program(self._shells, replay, with_sets)
        except calls.CodeFailed:
            if calls.builds_sets(source) and self._shells.missing():
                return Verdict(0.0, f"a test fails, perhaps for the order of a set, and {self._shells.missing()}")
            is_reference = reply == replies.fenced(task.data["solution"])
            return Verdict(0.0, _NEEDS_THE_OBJECTS if is_reference else "a test fails")
        return Verdict(1.0, "the tests pass")

    def solve(self, task: Task, care: float) -> Solution:
        yield Answer(replies.fenced(task.data["solution"]))


def completion_task(name: str, stub: str, body: str, tests: str, key: str | None = None, level: int = 1) -> Task:
    """Make the task of completing a stub. A reply is read as what follows it: the body alone, or the whole function."""
    prompt = f"Complete this function, and reply with its code.\n\n```python\n{stub.strip()}\n```"
    data = {"name": name, "preamble": stub.rstrip() + "\n", "solution": stub + body, "tests": tests}
    return Task(Functions.name, key or " ".join(stub.split()), prompt, data, level)


def source_of(reply: str, name: str, preamble: str) -> str:
    """Return the source that a reply stands for, after the task's preamble.

    That is the last fenced block that defines the function, with those before it that define or import something.
    Failing that, the first block or the whole reply is the function's body.
    """
    blocks = [block.code for block in replies.fenced_blocks(reply)] or [reply]
    defining = [index for index, block in enumerate(blocks) if re.search(rf"\bdef {name}\s*\(", block)]
    if defining:
        helpers = [block for block in blocks[: defining[-1]] if re.match(r"\s*(def|class|import|from)\b", block)]
        code = "\n".join([*helpers, blocks[defining[-1]]])
    else:
        is_indented = blocks[0].lstrip("\r\n")[:1].isspace()
        code = blocks[0] if is_indented else textwrap.indent(blocks[0], "    ")
    source = preamble + code
    # Python wants these imports first.
    return "".join(_FUTURE.findall(source)) + _FUTURE.sub("", source)


def _test_program(task: Task, stand_in: str) -> str:
    """Return a program that runs the tests on `stand_in`. The reference stays, since tests may use its helpers."""
    name = task.data["name"]
    swap = f"_reference, {name} = {name}, _stand_in\nimport random as _random\n_random.seed(0)"
    return "\n".join(
        [task.data["solution"], calls.PRELUDE, PACKING, stand_in, swap, task.data["tests"], "_report(_calls)"]
    )


@functools.lru_cache(maxsize=4096)
def _record_calls(shells: Shells, program: str, with_sets: bool) -> list[calls.Arguments]:
    """Run the tests on the reference, and return the arguments of each call that they make."""
    try:
        test_calls = list(calls.run_program(shells, program, with_sets))
    except calls.CodeFailed as failure:
        raise ValueError(f"the reference solution fails its tests: {failure}") from None
    if not test_calls:
        raise ValueError("the tests never call the function")
    return test_calls
