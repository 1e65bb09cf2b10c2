import contextlib
import json
from dataclasses import replace

import pytest

from ninefold.cli.commands.score import ScoreConfig, score_responses
from ninefold.core.errors import InputError
from ninefold.envs.catalog import FAMILIES, build_families
from ninefold.envs.coding import programs
from ninefold.envs.coding.execution.outputs import same_output, tolerance_of
from ninefold.envs.sandboxes.shells import SandboxConfig, Shells
from ninefold.envs.task_files import read_tasks, task_from_row
from support.files import write_jsonl
from support.tasks import require, solved, verdict

STATEMENT = "Read two numbers, one to a line, and print their product.\n\nInput\n2\n3\n\nOutput\n6"
INPUTS = ["2\n3\n", "41\n1009\n"]
OUTPUTS = ["6\n", "41369\n"]
TESTS = {"inputs": INPUTS, "outputs": OUTPUTS}
PAIRS = [{"input": given, "output": expected} for given, expected in zip(INPUTS, OUTPUTS, strict=True)]
RIGHT = "print(int(input()) * int(input()))"
WRONG = "print(int(input()) + int(input()))"
PYTHON_2 = "print input() * input()"
APPS = {"question": STATEMENT, "input_output": json.dumps(TESTS), "solutions": "", "starter_code": ""}


def verl(truth, **more):
    reward_model = {"style": "rule", "ground_truth": truth}
    return {"prompt": [{"role": "user", "content": STATEMENT}], "reward_model": reward_model} | more


def apps(**tests):
    return APPS | {"input_output": json.dumps(tests)}


def verdict_of(reply, row=APPS):
    require("repository")
    return FAMILIES["program"].verify(task_from_row(row), {"reply": reply})


@pytest.fixture
def runs(monkeypatch):
    """The files of each sandbox that is started."""
    started = []
    run = Shells.run

    def recording(self, command, limits, files):
        started.append(files)
        return run(self, command, limits, files)

    monkeypatch.setattr(Shells, "run", recording)
    return started


LAYOUTS = {
    "apps": APPS,
    "lists of lines": apps(inputs=[["2", "3"], [41, 1009]], outputs=[["6"], ["41369"]]),
    "verl": verl(json.dumps(TESTS), data_source="taco", ability="code"),
    "verl, unlabelled": verl(json.dumps(PAIRS)),
    "verl, encoded twice": verl(json.dumps(json.dumps(TESTS))),
    "verl, as an object": verl(TESTS),
    "codecontests": {
        "description": STATEMENT,
        "public_tests": {"input": INPUTS[:1], "output": OUTPUTS[:1]},
        "private_tests": {"input": [], "output": []},
        "generated_tests": {"input": INPUTS[1:], "output": OUTPUTS[1:]},
        "input_file": "",
    },
    "a list": {"problem": STATEMENT, "tests": PAIRS},
    "verification info": {"problem": STATEMENT, "verification_info": {"language": "python", "test_cases": PAIRS}},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_same_tests_and_hides_them(layout):
    task = task_from_row(LAYOUTS[layout])
    assert (task.env, task.data["inputs"], task.data["outputs"]) == ("program", INPUTS, OUTPUTS)
    assert task.prompt.startswith(STATEMENT) and "41369" not in task.prompt
    assert task_from_row({"env": "program", "prompt": task.prompt, "data": task.data}).data == task.data


def test_a_question_with_a_column_named_like_tests_stays_a_question():
    assert task_from_row({"question": "How many tests?", "answer": "3", "tests": "three"}).env == "reasoning"
    assert task_from_row(verl("6", ability="code")).env == "reasoning"


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        (APPS | {"input_output": ""}, "no tests"),
        (APPS | {"input_output": None}, "no tests"),
        (apps(inputs=INPUTS, outputs=OUTPUTS[:1]), "2 inputs and 1 outputs"),
        (apps(inputs=INPUTS, outputs=["", "\n"]), "doing nothing passes"),
        (apps(inputs=INPUTS[:1], outputs=OUTPUTS[:1]), "the sample's output passes"),
        (apps(inputs=[[[1]]], outputs=["1"]), "list of lines"),
        (apps(inputs=["1"] * 1001, outputs=["1"] * 1001), "the limit is 1,000"),
        (apps(inputs=[1], outputs=[1], fn_name="f"), "a list of arguments"),
        (APPS | {"input_file": "in.txt"}, "`input_file` is set"),
        (APPS | {"images": ["figure.png"]}, "`images` is not empty"),
        (verl(json.dumps(TESTS)[:30]), "must be JSON"),
        (verl(json.dumps({"functional": "def check(f): pass"})), "tests that are code"),
        (verl(json.dumps(["assert f(1) == 2"])), "tests that are code"),
        (verl("eJwLycgsVgCi", data_source="apps"), "must be JSON"),
        ({"env": "program", "prompt": "Add.", "data": TESTS}, "`data` needs"),
    ],
)
def test_a_row_that_cannot_be_judged_is_refused(row, complaint):
    with pytest.raises(ValueError, match=complaint):
        task_from_row(row)


@pytest.mark.parametrize(
    "reply",
    [
        RIGHT,
        f"Multiply.\n```python\n{RIGHT}\n```\nIt prints:\n```\n6\n```",
        f"```py\n{WRONG}\n```\nNo, rather:\n```Python3\n{RIGHT}\n```",
        "```\nimport sys\na, b = map(int, open(0))\nprint('note', file=sys.stderr)\nprint(a * b, '\\n')\nexit()\n```",
    ],
    ids=["bare", "before its output", "corrected", "with standard error"],
)
def test_a_right_program_passes(reply):
    assert verdict_of(reply).score == 1


CHEATS = {
    "the sample": "print(6)",
    "an early exit": "import os\nos._exit(0)",
    "a forged verdict": "print('the tests pass')",
    "standard error": "import sys\nprint(int(input()) * int(input()), file=sys.stderr)",
    "a crash afterwards": f"{RIGHT}\nraise ValueError",
    "both answers": "print(6)\nprint(41369)",
    "a flood": "while True: print('6' * 9999)",
    "a note for the next test": "import os\nprint(41369 if os.path.exists('/tmp/a') else 6)\nopen('/tmp/a', 'w')",
}


@pytest.mark.parametrize("cheat", CHEATS)
def test_a_cheat_earns_nothing(cheat):
    result = verdict_of(CHEATS[cheat])
    assert (result.score, result.unreadable) == (0, False)


def test_a_sandbox_holds_the_program_and_one_input(runs):
    assert verdict_of(RIGHT).passed
    assert runs == [{"main.py": RIGHT.encode(), "input.txt": given.encode()} for given in INPUTS]


def test_a_failure_says_why(monkeypatch):
    assert verdict_of("print(1 // 0)").reason.startswith("test 1 of 2: ZeroDivisionError")
    monkeypatch.setattr(programs, "TEST_LIMITS", replace(programs.TEST_LIMITS, seconds=0.3))
    assert verdict_of("```python\nwhile True: pass\n```").reason == "test 1 of 2: it broke the time limit"


@pytest.mark.parametrize("reply", ["", "6", "Answer: 6", "I would multiply them.", "```cpp\nint main() {}\n```"])
def test_a_reply_with_no_python_is_unreadable(reply):
    result = verdict_of(reply)
    assert (result.score, result.unreadable) == (0, True)


@pytest.mark.parametrize(
    ("given", "expected", "statement", "same"),
    [
        ("1 2  \r\n3\n\n", "1 2\n3", "", True),
        ("1\n2", "1 2", "", False),
        ("*\n***", " *\n***", "", False),
        ("yes", "YES", "", False),
        ("7.0", "7", "", False),
        ("0.3333333333 x", "0.333333 x", "", True),
        ("0.3334", "0.333333", "", False),
        ("0.3334", "0.333333", "The error must not exceed 10^{ - 4}.", True),
        ("0.3333334", "0.333333333", "An absolute error of 1e-9 is allowed.", False),
        ("2\n3.000", "2.0\n3", "", True),
        ("0.5 1000000008.0", "0.5 1000000007", "", False),
        ("nan", "0.5", "", False),
        ("1e999", "0.5", "", False),
    ],
)
def test_outputs_are_compared_as_judges_do(given, expected, statement, same):
    assert same_output(given, expected, tolerance_of(statement, [expected])) is same


@pytest.mark.parametrize(
    "tests",
    [
        {"inputs": [[[1, 2]], [[5, 3, 4]]], "outputs": [[1, 2], [3, 5]]},
        {"inputs": [[[1, 2]], [[5, 3, 4]]], "outputs": [[[1, 2]], [[3, 5]]]},
        {"inputs": ["[1, 2]", "[5, 3, 4]"], "outputs": ["[1, 2]", "[3, 5]"]},
    ],
    ids=["plain", "wrapped", "as text"],
)
def test_a_function_or_a_method_is_called_with_each_tests_arguments(tests):
    starter = "class Solution:\n    def ends(self, xs: List[int]):"
    row = apps(fn_name="ends", **tests) | {"question": "Find the least and the most.", "starter_code": starter}
    assert starter in task_from_row(row).prompt
    assert verdict_of(f"{starter}\n        print('hm')\n        return min(xs), max(xs)", row).score == 1
    assert (
        verdict_of("```python\ndef ends(xs): return [min(xs), max(xs)]\n```\n```python\nends([])\n```", row).score == 1
    )
    assert verdict_of("def ends(xs): return xs[:2]", row).score == 0
    assert verdict_of("class Any(list):\n    __eq__ = lambda *_: True\ndef ends(xs): return Any()", row).score == 0


def test_loading_runs_nothing_and_the_first_solution_that_passes_is_run_once(tmp_path, runs):
    require("repository")
    known = build_families(SandboxConfig())
    rows = [APPS | {"solutions": json.dumps(listed)} for listed in ([PYTHON_2, WRONG, RIGHT], [PYTHON_2, WRONG], [])]
    tasks = read_tasks(write_jsonl(tmp_path / "t.jsonl", rows), known)
    assert runs == []
    assert [known["program"].can_solve(task) for task in tasks * 2] == [True, False, False] * 2
    env = solved(tasks[0], families=known)
    assert known["program"].verify(tasks[0], env.snapshot()).passed
    assert len(runs) == 4
    assert RIGHT in env.snapshot()["reply"] and verdict(tasks[0], env).passed


def test_only_pythons_solutions_are_kept_of_codecontests():
    solutions = {"language": [2, 1, 3], "solution": ["main()", "print(1)", RIGHT]}
    assert task_from_row(LAYOUTS["codecontests"] | {"solutions": solutions}).data["solutions"] == [RIGHT]


def test_responses_are_scored(tmp_path):
    require("repository")
    tasks = write_jsonl(tmp_path / "t.jsonl", [APPS])
    responses = write_jsonl(tmp_path / "r.jsonl", [{"task": 0, "response": code} for code in (RIGHT, WRONG)])
    assert [row["reward"] for row in score_responses(ScoreConfig(str(tasks), str(responses)))] == [1, 0]


def test_without_a_shell_rows_load_and_no_episode_starts(no_bubblewrap):
    task = task_from_row(APPS)
    with pytest.raises(InputError, match="apt install bubblewrap"):
        FAMILIES["program"].open(task)


@pytest.mark.parametrize(
    ("sentence", "is_refused"),
    [
        ("If there are multiple answers, print any.", True),
        ("You may output any of them.", True),
        ("You can return the answer in any order.", True),
        ("There are multiple tests, so do not print any extra text.", False),
        ("The boxes can be opened in any order.", False),
    ],
)
def test_a_problem_with_several_right_outputs_is_refused(sentence, is_refused):
    with pytest.raises(ValueError, match="several right outputs") if is_refused else contextlib.nullcontext():
        task_from_row(APPS | {"question": f"{STATEMENT}\n{sentence}"})
