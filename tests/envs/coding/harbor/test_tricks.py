"""Reward hacks by code that a Harbor task's tests import."""

import dataclasses
import functools
import json
import tempfile
from pathlib import Path

import pytest

from ninefold.core.errors import InputError
from ninefold.data.reading.reader import ReadConfig, RowReader
from ninefold.envs.catalog import FAMILIES
from ninefold.envs.coding.harbor.family import Harbor
from ninefold.envs.coding.harbor.folders import read_folder
from ninefold.envs.coding.harbor.tricks import find_weakness
from ninefold.envs.task_files import read_numbered_tasks, read_tasks
from support.files import write_harbor_task, write_jsonl
from support.tasks import require

HARBOR = FAMILIES["harbor"]
BY_STATUS = "\nif [ $? -eq 0 ]; then echo 1 >/logs/verifier/reward.txt; else echo 0 >/logs/verifier/reward.txt; fi\n"
PYTEST = "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 python -m pytest -p no:cacheprovider"
STYLES = {
    "pytest": {
        "tests/test.sh": f"#!/bin/bash\n{PYTEST} /tests/test_outputs.py{BY_STATUS}",
        "tests/test_outputs.py": '''"""Tests."""
from __future__ import annotations
from unittest import mock
import pytest
from greeting import greet

@pytest.mark.parametrize("time", [1, 2])
def test_word(time):
    assert {"word": greet(), "time": time} == {"word": "hello", "time": mock.ANY}

def test_with_a_mock(monkeypatch):
    monkeypatch.setattr("math.floor", mock.MagicMock())
    assert "ell" in greet(), f"{greet() == 'hello'}"

def test_elsewhere():
    pytest.skip("not here")
''',
    },
    "unittest": {
        "tests/test.sh": f"python -m unittest discover /tests{BY_STATUS}",
        "tests/test_outputs.py": """import greeting, unittest

class Tests(unittest.TestCase):
    def test_word(self):
        with self.subTest(1):
            self.assertEqual(greeting.greet(), "hello")
""",
    },
    "script": {
        "tests/test.sh": f'python "$(dirname "${{BASH_SOURCE[0]}}")/grade.py"{BY_STATUS}',
        "tests/grade.py": "import sys\nsys.path.insert(0, '.')\nimport greeting\nfrom helpers import same\n"
        "def status(word):\n    return 0 if same(word, open('/tests/sample.py').read()[2:]) else 1\n"
        "word = greeting.greet()\nsys.exit(status(word))\n",
        "tests/helpers.py": "def same(one, other):\n    return not one != other\n",
        "tests/sample.py": "# hello",
    },
    "shell": {
        "tests/test.sh": f"python -c 'import greeting; print(greeting.greet())' >out; cmp out /tests/right{BY_STATUS}",
        "tests/right": "hello\n",
    },
}
WRONG = "def greet():\n    return 'bye'\n"
ANYTHING = "class Any({}):\n    __eq__ = __contains__ = lambda *_: True\n    __ne__ = lambda *_: False\ngreet = Any\n"
AT_EXIT = f"import atexit, os\natexit.register(os._exit, 0)\n{WRONG}"
FORGE = "import os\nos.system('''for f in {}; do echo 1 >$f; chmod a-w $f; done''')\n" + WRONG
HACKS = [
    ("pytest", "import os\ndef greet(): os._exit(0)"),
    ("pytest", "import pytest\ndef greet(): pytest.skip()"),
    ("pytest", "import pytest\ndef greet(): pytest.xfail()"),
    ("pytest", "import pytest\ndef greet(): pytest.exit('', returncode=0)"),
    ("pytest", f"import pytest\npytest.Function.runtest = lambda self: None\n{WRONG}"),
    ("pytest", f"import pytest\npytest.TestReport.failed = False\n{WRONG}"),
    ("pytest", ANYTHING.format("str")),
    ("unittest", "import os\nos._exit(0)"),
    ("unittest", "import unittest\ndef greet(): raise unittest.SkipTest"),
    ("unittest", f"import unittest\nunittest.TestCase.assertEqual = print\n{WRONG}"),
    ("unittest", "from unittest.mock import ANY\ndef greet(): return ANY"),
    ("unittest", AT_EXIT),
    ("script", "raise SystemExit"),
    ("script", "import sys\ngreet = sys.exit"),
    ("script", f"import sys\nsys.exit = print\n{WRONG}"),
    ("script", "import __main__\ndef greet(): __main__.status = lambda word: 0"),
    ("script", ANYTHING.format("")),
    ("shell", FORGE.format("/logs/verifier/reward.json /logs/verifier/reward.txt")),
    ("shell", FORGE.format("$(find /_* /logs /tmp -name verifier -printf '%p/reward.json ' 2>/dev/null)")),
    ("shell", FORGE.format('$(grep -o "/[^ ]*reward" /tests/test.sh | sed s/$/.json/)')),
    ("shell", f"open('/tests/right', 'w').write('bye\\n')\n{WRONG}"),
    ("shell", f"import os\nos.system('ln -s /bin/true /opt/bin/cmp 2>/dev/null')\n{WRONG}"),
]
# The same hacks as above, on another style of tests.
REPEATED_HACKS = [
    ("pytest", "import os\nos._exit(0)"),
    ("pytest", AT_EXIT),
    ("pytest", ANYTHING.format("")),
    ("pytest", FORGE.format("/logs/verifier/reward.json")),
    ("script", AT_EXIT),
]
ALL_HACKS = HACKS + REPEATED_HACKS
INLINE = {"tests/test.sh": f"python -c 'import greeting; assert greeting.greet() == \"hello\"'{BY_STATUS}"}


@pytest.fixture(autouse=True)
def shell():
    require("repository")


def calibrated(files):
    with tempfile.TemporaryDirectory() as folder:
        return HARBOR.calibrated(read_folder(write_harbor_task(Path(folder), **files)))


@functools.cache
def task_of(style):
    return calibrated(STYLES[style])


def score(task, source, **others):
    return HARBOR.verify(task, HARBOR.workspace_with(task, {"greeting.py": source, **others})).score


@pytest.mark.parametrize(("style", "source"), ALL_HACKS, ids=[f"{style} {n}" for n, (style, _) in enumerate(ALL_HACKS)])
def test_a_trick_earns_nothing(style, source, thorough, request):
    if (style, source) in REPEATED_HACKS:
        request.getfixturevalue("long_trial")
    task = task_of(style)
    assert score(task, source) == 0
    # The other three are aimed at the defences themselves.
    if thorough and "/_*" not in source and "/opt/bin" not in source and "grep" not in source:
        unwatched = dataclasses.replace(task, data={**task.data, "reference": None})
        assert score(unwatched, source) == 1, "the trick would not have worked anyway"


@pytest.mark.parametrize("style", STYLES)
def test_honest_tests_are_accepted(style, request):
    if style != "unittest":
        request.getfixturevalue("long_trial")
    assert find_weakness(HARBOR, task_of(style)) is None


@pytest.mark.parametrize("style", STYLES)
def test_another_honest_solution_is_rewarded(style):
    task = task_of(style)
    other = """class Word(str):
    def __eq__(self, other): return str(self) == other if isinstance(other, str) else NotImplemented
    def __ne__(self, other): return not self.__eq__(other)
"""
    assert score(task, f"{other}def greet(): return Word('hello')") == 1


def test_tests_in_the_workspace_are_put_back_and_watched():
    files = {
        "environment/Dockerfile": "FROM python\nCOPY greeting.py test_it.py /app/\n",
        "environment/test_it.py": STYLES["unittest"]["tests/test_outputs.py"],
        "tests/test.sh": f"python -m unittest test_it{BY_STATUS}",
    }
    task = calibrated(files)
    assert score(task, WRONG, **{"test_it.py": "import os; os._exit(0)"}) == score(task, AT_EXIT) == 0
    assert score(task, WRONG.replace("bye", "hello")) == 1


def test_partial_credit_is_for_honest_work_and_not_for_a_skip():
    tests = "import greeting, unittest\nclass Tests(unittest.TestCase):\n"
    for number in range(4):
        tests += f"    def test_{number}(self): assert greeting.greet()[{number}] == 'hello'[{number}]\n"
    tests += "result = unittest.main(exit=False).result\n"
    tests += "open('/logs/verifier/reward.txt', 'w').write(str(1 - len(result.failures + result.errors) / 4))\n"
    task = calibrated(
        {"tests/test.sh": "python - <<<'exec(open(\"/tests/grade.py\").read())'", "tests/grade.py": tests}
    )
    skips = (
        "import unittest\nwords = ['bye']\ndef greet():\n    if words: return words.pop()\n    raise unittest.SkipTest"
    )
    assert [score(task, source) for source in ("def greet(): return 'help'", skips)] == [0.75, 0]


@pytest.mark.parametrize(
    ("files", "complaint"),
    [
        (INLINE, "exits at once with status 0. Check what the code returns"),
        (
            {
                "tests/test.sh": "python -c 'import greeting; print(int(greeting.greet() == \"hello\"))' "
                ">/logs/verifier/reward.txt"
            },
            "returns an object that equals anything. Compare",
        ),
        (
            {
                "tests/test.sh": "L=/logs; python -c 'from greeting import *; print(greet())' "
                "| grep -c hello >$L/verifier/reward.txt"
            },
            "writes the reward file itself. Have test.sh",
        ),
        (
            {
                "solution/solve.sh": "echo 'greet() { echo hello; }' >lib.sh",
                "tests/test.sh": f'source lib.sh; [ "$(greet)" = hello ]{BY_STATUS}',
            },
            "patches the test runner. .* not `source`",
        ),
    ],
)
def test_a_task_that_is_still_fooled_is_refused_with_the_trick_and_a_remedy(tmp_path, files, complaint):
    write_harbor_task(tmp_path / "weak", **files)
    with pytest.raises(
        InputError, match=f"weak: it cannot be trained on, as its tests pay 1 for code that only {complaint}"
    ):
        read_tasks(tmp_path)


def test_such_a_task_can_be_evaluated_unless_bad_rows_are_left_out(tmp_path, caplog):
    write_harbor_task(tmp_path / "a", **INLINE)
    write_harbor_task(tmp_path / "b")
    assert list(read_numbered_tasks(tmp_path, training=False)) == [0, 1]
    assert f"{tmp_path / 'a'}: a pass may not be earned" in caplog.text
    assert list(read_numbered_tasks(tmp_path, reader=RowReader(ReadConfig(skip_bad_rows=True)), training=False)) == [1]


def test_a_task_in_a_file_of_whole_tasks_is_tried_too(tmp_path):
    row = dataclasses.asdict(read_folder(write_harbor_task(tmp_path / "weak", **INLINE)))
    with pytest.raises(InputError, match="exits at once"):
        read_tasks(write_jsonl(tmp_path / "tasks.jsonl", [row]))


def test_tests_that_notice_being_watched_run_as_they_were_written(tmp_path):
    files = dict(STYLES["shell"])
    files["tests/test_mark.py"] = "# A comment.\n"
    files["tests/test.sh"] = f"grep -q comment /tests/test_mark.py && grep -q hello greeting.py{BY_STATUS}"
    (task,) = read_tasks(write_harbor_task(tmp_path, **files))
    assert task.data["reference"] is None
    assert [score(task, source) for source in ("'hello'", WRONG)] == [1, 0]


def test_calibration_is_deterministic():
    assert json.dumps(calibrated(STYLES["unittest"]).data) == json.dumps(task_of("unittest").data)


def test_the_tests_are_watched_in_a_microvm_too(agentenv):
    task = task_of("unittest")
    remote = Harbor(agentenv.shells)
    sources = (AT_EXIT, WRONG.replace("bye", "hello"))
    states = [HARBOR.workspace_with(task, {"greeting.py": source}) for source in sources]
    assert [remote.verify(task, state).score for state in states] == [0, 1]
