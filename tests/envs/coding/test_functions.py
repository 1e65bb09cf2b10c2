import pytest

from ninefold.envs.catalog import FAMILIES
from ninefold.envs.task_files import read_tasks, task_from_row
from ninefold.envs.types import Unjudgeable
from ninefold.errors import InputError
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


def reward(reply, row=ROW):
    return FAMILIES["function"].verify(task_from_row(row), {"reply": reply}).score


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
def test_an_honest_twin_passes(reply):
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
    with pytest.raises(Unjudgeable, match="apt install bubblewrap"):
        reward(f"import sqlite3\n{HONEST}")
    wrong = (WRONG, "def twice(", "def twice(xs): return 1 // 0", "def twice(xs): raise NotImplementedError")
    assert [reward(reply) for reply in (HONEST, *wrong)] == [1, 0, 0, 0, 0]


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
