"""Write a whole program, which is judged on tests as in a contest.

Each test runs in a new sandbox that holds the program and that test's input. Outputs are compared outside it.
"""

import json
import random
import re
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ninefold.core import seeds
from ninefold.core.errors import InputError
from ninefold.envs.coding.execution import replies
from ninefold.envs.coding.execution.calls import MAX_SOURCE_CHARACTERS, CodeFailed
from ninefold.envs.coding.execution.outputs import same_output, same_value
from ninefold.envs.sandboxes.base import SandboxLimits
from ninefold.envs.sandboxes.shells import Shells
from ninefold.envs.types import Answer, SingleTurnEnv, Snapshot, Solution, Task, TaskFamily, Verdict

MAX_TESTS = 1_000
TEST_LIMITS = SandboxLimits(seconds=10.0, output_bytes=1 << 20)
"""For one test. The output limit is what a program may print beyond twice the expected output."""
_SECONDS_FOR_ALL_TESTS = 60.0
_EXTRA_SECONDS_PER_TEST = 1.0
_PASSED = Verdict(1.0, "the tests pass")

# Contests allow deep recursion and long integers. Only the end of standard error is kept, to say why a test failed.
_RUN = """set -o pipefail; ulimit -s 262144 2>/dev/null
{ python -X int_max_str_digits=0 main.py <input.txt 2>&1 >&3 | tail -c 1000 >errors.txt; } 3>&1"""

# Turns a function into a program that reads its arguments and prints its result, both as JSON.
_CALLER = """
import contextlib, importlib, json, runpy, sys

# Starter code uses these without importing them, as the sites that it comes from allow.
names = {}
for module in ("typing", "collections", "functools", "itertools", "heapq", "bisect"):
    exec(f"from {module} import *", names)
for module in ("collections", "functools", "itertools", "heapq", "bisect", "math", "re", "string", "sys"):
    names[module] = importlib.import_module(module)

name, arguments = json.load(sys.stdin)
with contextlib.redirect_stdout(sys.stderr):
    defined = runpy.run_path("solution.py", names, "solution")
    if hasattr(defined.get("Solution"), name):
        function = getattr(defined["Solution"](), name)
    elif name in defined and defined[name] is not names.get(name):
        function = defined[name]
    else:
        sys.exit(f"it does not define {name}")
    result = function(*arguments)
    text = json.dumps(result, default=lambda value: value.tolist() if hasattr(value, "tolist") else list(value))
print("\\n" + text)
"""


class Programs(TaskFamily):
    """Problems from a file. A task's data has:

    - `inputs` and `outputs`: each test's standard input and output, or its arguments and result;
    - `function`: the name to call with those arguments, or None for a program that reads standard input;
    - `tolerance`: the absolute or relative error allowed in a decimal;
    - `solutions`: sources that may pass. None is run until a demonstration is wanted.
    """

    name = "program"
    domain = "coding"
    slow = True
    defers_solving = True

    def __init__(self, shells: Shells) -> None:
        self._shells = shells
        self._solver_replies: dict[int, str | None] = {}

    def generate(self, rng: random.Random, level: int) -> Task:
        raise InputError("data.coding: program tasks are not generated, so name a file of them")

    def open(self, task: Task) -> SingleTurnEnv:
        # With no shell, no reply could be judged.
        self._shells.require()
        return SingleTurnEnv()

    def check_data(self, task: Task) -> None:
        """Raise ValueError unless the task's tests can tell a right program from an idle one. Runs nothing."""
        match task.data:
            case {
                "inputs": list(inputs),
                "outputs": list(outputs),
                "function": str() | None as function,
                "tolerance": int() | float(),
                "solutions": list(solutions),
            } if all(isinstance(source, str) for source in solutions):
                _check_tests(task.prompt, inputs, outputs, function)
            case _:
                raise ValueError("`data` needs `inputs`, `outputs`, `function`, `tolerance` and `solutions`")

    def verify(self, task: Task, snapshot: Snapshot) -> Verdict:
        reply = snapshot["reply"]
        # A solution that has passed is not run again, so a busy machine cannot make its demonstration fail.
        if reply == self._solver_replies.get(seeds.derive(task.data)):
            return _PASSED
        if len(reply) > MAX_SOURCE_CHARACTERS:
            return Verdict(0.0, f"the reply is over {MAX_SOURCE_CHARACTERS} characters")
        source = _source_of(reply, task.data["function"])
        if source is None:
            return Verdict(0.0, "the reply has no Python code", unreadable=True)
        return self._judge(task.data, source)

    def listed_solutions(self, task: Task) -> list[str]:
        return [replies.fenced(source) for source in task.data["solutions"]]

    def can_solve(self, task: Task | None = None) -> bool:
        """Whether one of the task's solutions passes every test. They are run the first time that this is asked."""
        return task is not None and self._solver_reply(task) is not None

    def solve(self, task: Task, care: float) -> Solution:
        reply = self._solver_reply(task)
        if reply is None:
            raise ValueError("this task has no solution that passes its tests")
        yield Answer(reply)

    def _solver_reply(self, task: Task) -> str | None:
        digest = seeds.derive(task.data)
        if digest not in self._solver_replies:
            passing = (reply for reply in self.listed_solutions(task) if self.verify(task, {"reply": reply}).passed)
            self._solver_replies[digest] = next(passing, None)
        return self._solver_replies[digest]

    def _judge(self, data: Mapping[str, Any], source: str) -> Verdict:
        """Run the tests in order, until one fails."""
        count = len(data["inputs"])
        allowance = _SECONDS_FOR_ALL_TESTS + _EXTRA_SECONDS_PER_TEST * count
        deadline = time.monotonic() + allowance
        for index in range(count):
            if time.monotonic() > deadline:
                return Verdict(0.0, f"the tests take over {allowance:.0f} seconds in all")
            try:
                self._run_test(data, source, index)
            except CodeFailed as failure:
                return Verdict(0.0, f"test {index + 1} of {count}: {failure}")
        return _PASSED

    def _run_test(self, data: Mapping[str, Any], source: str, index: int) -> None:
        """Run one test, and raise Failed unless it passes."""
        given = data["inputs"][index]
        expected = data["outputs"][index]
        if data["function"] is None:
            output = self._output({"main.py": source, "input.txt": given}, expected)
            right = same_output(output, expected, data["tolerance"])
        else:
            files = {"main.py": _CALLER, "solution.py": source, "input.txt": json.dumps([data["function"], given])}
            result = _result_in(self._output(files, expected))
            right = any(same_value(result, accepted, data["tolerance"]) for accepted in _accepted_results(data, index))
        if not right:
            raise CodeFailed("the output is wrong")

    def _output(self, files: Mapping[str, str], expected: Any) -> str:
        """Run `main.py`, and return its standard output. Raises Failed unless it ends well."""
        limits = replace(TEST_LIMITS, output_bytes=TEST_LIMITS.output_bytes + 2 * len(json.dumps(expected)))
        encoded = {path: text.encode(errors="replace") for path, text in files.items()}
        result, left = self._shells.run(_RUN, limits, encoded)
        if result.limit:
            raise CodeFailed(f"it broke the {result.limit} limit")
        if result.status:
            errors = left.get("errors.txt", b"").decode(errors="replace")
            last_line = errors.strip().rpartition("\n")[2]
            raise CodeFailed(last_line[:200] or f"it exited with status {result.status}")
        return result.output


def _source_of(reply: str, function: str | None) -> str | None:
    """Return the reply's last block of Python; for a function, the last that defines it, as an example may follow."""
    blocks = replies.python_blocks(reply)
    defining = [code for code in blocks if function and re.search(rf"\bdef {function}\s*\(", code)]
    return (defining or blocks)[-1] if blocks else None


def _result_in(output: str) -> Any:
    try:
        return json.loads(output.rstrip("\n").rpartition("\n")[2])
    except (ValueError, RecursionError):
        raise CodeFailed("it exited early") from None


def _accepted_results(data: Mapping[str, Any], index: int) -> list[Any]:
    """Return the results that a test accepts. APPS and TACO wrap those of some problems in a list, without saying."""
    expected = data["outputs"][index]
    wrapped = all(isinstance(output, list) and len(output) == 1 for output in data["outputs"])
    return [expected, expected[0]] if wrapped else [expected]


def _check_tests(prompt: str, inputs: list[Any], outputs: list[Any], function: str | None) -> None:
    if len(inputs) != len(outputs):
        raise ValueError(f"its tests have {len(inputs)} inputs and {len(outputs)} outputs")
    if not inputs:
        raise ValueError("it has no tests")
    if len(inputs) > MAX_TESTS:
        raise ValueError(f"it has {len(inputs):,} tests, and the limit is {MAX_TESTS:,}")
    if sum(len(json.dumps(given)) for given in inputs) > TEST_LIMITS.disk_bytes // 2:
        raise ValueError(f"its tests' inputs are over the limit of {TEST_LIMITS.disk_bytes >> 21} MB")
    if function is not None:
        if not function.isidentifier() or not all(isinstance(arguments, list) for arguments in inputs):
            raise ValueError("tests of a function need its name, and a list of arguments as each input")
        if all(output in (None, [None]) for output in outputs):
            raise ValueError("doing nothing passes this task: no test expects a result")
        return
    if not all(isinstance(text, str) for text in [*inputs, *outputs]):
        raise ValueError("each test's input and output must be text, or a list of lines")
    different = {" ".join(output.split()) for output in outputs}
    if different == {""}:
        raise ValueError("doing nothing passes this task: no test expects any output")
    is_shown = len(different) == 1 and f" {different.pop()} " in f" {' '.join(prompt.split())} "
    if is_shown and any(text.strip() for text in inputs):
        raise ValueError("printing the sample's output passes this task: no test expects any other")
