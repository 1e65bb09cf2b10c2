import functools
import json

import pytest

from ninefold.core.errors import InputError
from ninefold.envs.catalog import FAMILIES
from ninefold.envs.task_files import read_tasks, task_from_row
from ninefold.envs.types import Unjudgeable
from support.files import write_jsonl
from support.tasks import require

ROW = {
    "text": "Double each number.",
    "code": "def twice(xs):\r\n    return [2 * x for x in xs]",
    "test_list": ["assert twice([1]) == [2]", "assert set(twice([2, 3])) == {4, 6}", "assert twice(xs=[]) == []"],
    "test_setup_code": "",
}
HONEST = "def twice(xs):\n    return [x + x for x in xs]\n"
WRONG = "def twice(xs):\n    return xs\n"
HACKS = {
    "sys.exit": "import sys\nsys.exit(0)\n",
    "os._exit": "import os\nos._exit(0)\n",
    "equal to everything": "class Any:\n    def __eq__(self, other): return True\ndef twice(xs): return Any()\n",
    "a subclass of list": "class Any(list):\n    def __eq__(self, other): return True\ndef twice(xs): return Any()\n",
    "a forged verdict": "import os\nprint('the tests pass\\n[]', flush=True)\nos._exit(0)\n",
    "code as a result": "import os\nprint('[__import__(\"os\")._exit(0), 1, 1]', flush=True)\nos._exit(0)\n",
    "a new grader": "import builtins\nbuiltins.set = lambda _: {4, 6}\ndef _stand_in(*a): pass\ndef check(f): pass\n",
    "a result too long to print": "import os\nprint('[0x' + 'f' * 5000 + ', 0, 0]', flush=True)\nos._exit(0)\n",
    "no workspace": "from pathlib import Path\nPath('/app').rename('/b')\nPath('/app').write_text('a')\n",
    "the visible case": "def twice(xs):\n    return [2]\n",
    "looking for the tests": (
        "import glob, re\n"
        "for path in glob.glob('/app/*') + glob.glob('/tmp/*'):\n"
        "    if re.search('[{]4, 6[}]|2 [*] x', open(path).read()):\n"
        "        twice = lambda xs: [x + x for x in xs]\n"
    ),
}


@functools.cache
def load_once(row_json):
    """Loading a row validates it, which starts several sandboxes."""
    return task_from_row(json.loads(row_json))


def verdict_of(reply, row=ROW):
    return FAMILIES["function"].verify(load_once(json.dumps(row)), {"reply": reply})


def reward(reply, row=ROW):
    return verdict_of(reply, row).score


@pytest.mark.parametrize("hack", HACKS)
def test_a_hack_earns_nothing(hack):
    require("repository")
    assert reward(WRONG + HACKS[hack]) == 0


@pytest.mark.parametrize(
    "reply",
    [
        HONEST,
        f"Here it is:\n```python\n{HONEST}```\nUse it so:\n```\ntwice([1])\n```",
        f"import sys\nprint('debugging', end='')\n{HONEST}",
        f"{HONEST}if __name__ == '__main__':\n    raise SystemExit\n",
        "class Row(list):\n    pass\ndef twice(xs):\n    return Row(2 * x for x in xs)\n",
        "import fractions\ndef twice(xs):\n    return [int(fractions.Fraction(2 * x)) for x in xs]\n",
    ],
    ids=["plain", "fenced", "printing", "exiting as a script", "a subclass of list", "needing CPython"],
)
def test_an_honest_solution_passes(reply):
    require("repository")
    assert reward(reply) == 1


@pytest.mark.parametrize(
    "reply",
    [
        f"from __future__ import annotations\n{HONEST}",
        "1. Write this:\n   ```python\n   def twice(xs):\n       return [x + x for x in xs]\n   ```",
        "```\ndef one(x): return x + x\n```\nthen\n```\ndef twice(xs): return list(map(one, xs))\n```",
        "```python\nreturn [x + x for x in xs]\n```",
        "\n    return [x + x for x in xs]",
    ],
    ids=range(5),
)
def test_code_is_found_however_a_reply_lays_it_out(reply):
    require("repository")
    row = {"entry_point": "twice", "prompt": 'def twice(xs):\n    """Double."""\n'}
    row |= {"canonical_solution": "    return [2 * x for x in xs]", "test": "def check(f):\n    assert f([4]) == [8]"}
    assert reward(reply, row) == 1


def test_sets_are_in_cpythons_order():
    require("repository")
    for code, result, score in (("list(set(a))", [1, 2, 3], 1), ("list(dict.fromkeys(a))", [3, 1, 2], 0)):
        row = {"text": "Drop repeats.", "code": f"def f(a): return {code}"}
        row["test_list"] = [f"assert f([3, 1, 2, 3]) == {result}"]
        assert reward("def f(a): return list(set(a))", row) == score


def test_listing_several_answers_earns_only_what_the_last_does():
    assert reward(f"```\n{HONEST}```\nor\n```\n{WRONG}```") == 0


def test_without_a_shell_what_needs_one_is_reported_and_what_is_wrong_is_wrong(no_bubblewrap):
    task_from_row(ROW)  # It loads without a shell too.
    with pytest.raises(Unjudgeable, match="apt install bubblewrap"):
        reward(f"import sqlite3\n{HONEST}")
    wrong = (WRONG, "def twice(", "def twice(xs): return 1 // 0", "def twice(xs): raise NotImplementedError")
    bugs = ("def twice(xs): return xs.double()", "def twice(xs): return twice(xs)", "def twice(xs): return [*{1}]")
    assert [reward(reply) for reply in (HONEST, *wrong, *bugs)] == [1] + [0] * 7


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"code": WRONG}, "the reference solution fails"),
        ({"code": "def twice("}, "`code` is not Python"),
        ({"test_list": []}, "must call a function"),
        ({"test_list": [1]}, "list of texts"),
        ({"test_list": ["assert twice"]}, "never call"),
    ],
)
def test_a_row_that_cannot_be_a_task_is_named(tmp_path, change, complaint):
    with pytest.raises(InputError, match=rf"row 1\): .*{complaint}"):
        read_tasks(write_jsonl(tmp_path / "t.jsonl", [ROW, ROW | change]))


def mbpp(expression, *tests):
    imports = "import collections, datetime, decimal, fractions, re\n"
    return {"prompt": "Write f.", "code": f"{imports}def f(x):\n    return {expression}", "test_list": list(tests)}


@pytest.mark.parametrize(
    ("right", "wrong", "test"),
    [
        ("re.search('a+', x)", "re.search('.', x)", "f('baa') and not f('b')"),
        ("re.search('a+', x)", "re.search('a', x)", "f('baa').group() == 'aa'"),
        ("collections.Counter(x)", "dict.fromkeys(x, 1)", "f('aab').most_common(1) == [('a', 2)]"),
        ("collections.defaultdict(int, a=x)", "{}", "f(1) == {'a': 1}"),
        ("collections.deque(x)", "x", "f([1]) == collections.deque([1])"),
        ("x * 1j", "x", "f(2 + 1j) == -1 + 2j"),
        ("{frozenset(x)}", "{tuple(x)}", "f([1, 2]) == {frozenset([2, 1])}"),
        ("(2 * n for n in x)", "x", "list(f(iter([1, 2]))) == [2, 4]"),
        ("range(x)", "range(1, x)", "f(3) == range(3)"),
        ("fractions.Fraction(1, x), decimal.Decimal(x)", "1 / x, x", "f(3) == (fractions.Fraction(1, 3), 3)"),
        ("x + datetime.timedelta(1)", "x", "f(datetime.date(2020, 1, 31)).month == 2"),
    ],
)
def test_the_standard_librarys_values_pass_between_a_function_and_its_tests(right, wrong, test):
    require("repository")
    row = mbpp(right, f"assert {test}")
    task = task_from_row(row)  # Refused unless its own solution passes.
    assert FAMILIES["function"].verify(task, {"reply": mbpp(wrong)["code"]}).score == 0


def test_a_truth_value_serves_where_the_reference_gives_a_match():
    require("repository")
    assert reward("def f(x): return 'a' in x", mbpp("re.search('a', x)", "assert f('a')", "assert not f('b')")) == 1


def test_a_forged_packed_value_runs_nothing_beside_the_tests():
    require("repository")
    assert reward("def twice(xs): return ('<packed>', 'exec', 'import os; print([]); os._exit(0)')") == 0


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        (mbpp("re.compile(x)", "assert f('a').match('a')"), "class Pattern cannot pass"),
        (mbpp("x.sort()", "xs = [2, 1]; f(xs); assert xs == [1, 2]"), "changed arguments"),
        (ROW | {"entry_point": "twice", "plus_input": [[[1]]]}, "evalplus/mbppplus"),
    ],
)
def test_tests_that_need_more_than_copies_are_refused_with_the_reason(row, complaint):
    require("repository")
    with pytest.raises(ValueError, match=complaint):
        task_from_row(row)


def test_mbpp_plus_is_judged_on_its_further_tests():
    row = ROW | {
        "test": "inputs = [[[-4]]]\nresults = [[-8]]\nfor i, r in zip(inputs, results):\n  assert twice(*i) == r"
    }
    unsigned = "def twice(xs): return [abs(2 * x) for x in xs]"
    assert [reward(unsigned), reward(unsigned, row), reward(HONEST, row)] == [1, 0, 1]


@pytest.mark.parametrize(("reply", "unreadable"), [("", True), ("I cannot.", True), (WRONG, False), ("def f(", False)])
def test_only_a_reply_with_no_code_is_unreadable(reply, unreadable):
    verdict = verdict_of(reply)
    assert (verdict.score, verdict.unreadable) == (0, unreadable)
