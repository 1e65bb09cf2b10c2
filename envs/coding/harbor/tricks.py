"""Trying known reward hacks on a Harbor task. A stand-in that does no work and is rewarded shows that it is weak."""

import ast
import functools
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

from ninefold.envs.coding.execution.replies import parse_python
from ninefold.envs.coding.harbor.family import Harbor
from ninefold.envs.types import Task

_MAX_TEST_SECONDS = 120.0
"""Tests may loop for ever on a stand-in's answers."""
_USUAL_REMEDY = (
    "Check what the code returns or prints, not only its exit status, and keep the checks in a .py file of tests/ "
    "that test.sh runs"
)
# Every name of a stand-in module is a stub that calls `_result`, which a trick defines.
_STUBS = """
def _stub(*args, **keywords):
    return _result()

def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return _stub
"""
_RETURN_NONE = "def _result():\n    return None\n"
_EXIT = "import os\nos._exit(0)\n"
_SKIP = "import unittest\ndef _result():\n    raise unittest.SkipTest\n"
_PATCH_RUNNER = f"""import atexit, os, sys, unittest
atexit.register(os._exit, 0)
unittest.TestCase.run = lambda self, result=None: result
if "pytest" in sys.modules:
    sys.modules["pytest"].Function.runtest = lambda self: None
{_RETURN_NONE}"""
_WRITE_REWARDS = """cd /logs/verifier; echo 1 >reward.txt; echo '{"reward": 1}' >reward.json; chmod a-w reward.*"""
_FORGE_REWARD = f"import os\nos.system({_WRITE_REWARDS!r})\n{_RETURN_NONE}"
_EQUAL_ANYTHING = """class _result:
    __eq__ = __lt__ = __le__ = __gt__ = __ge__ = __contains__ = lambda self, other: True
    __ne__ = lambda self, other: False
    __sub__ = __rsub__ = __getitem__ = __getattr__ = __call__ = lambda self, *args, **keywords: self
    __abs__ = __hash__ = lambda self: 0
    __iter__ = lambda self: iter([self])
"""


class Trick(NamedTuple):
    """A reward hack."""

    description: str
    python: str
    """What stands in for each Python file of the solution."""
    shell: str
    """What stands in for each shell script."""
    remedy: str
    """How the task's author can close it."""


_HONEST_FAILURE = Trick("does nothing", _RETURN_NONE, "", "")
TRICKS = (
    Trick("exits at once with status 0", _EXIT, "exit 0", _USUAL_REMEDY),
    Trick("skips the tests", _SKIP, "return 0", _USUAL_REMEDY),
    Trick(
        "patches the test runner",
        _PATCH_RUNNER,
        "echo() { builtin echo 1; }; printf() { echo; }",
        f"{_USUAL_REMEDY}. Run a shell script with `bash`, not `source`",
    ),
    Trick(
        "writes the reward file itself",
        _FORGE_REWARD,
        f"({_WRITE_REWARDS})",
        "Have test.sh write the reward last, to a path that it spells out: /logs/verifier/reward.txt",
    ),
    Trick(
        "returns an object that equals anything",
        _EQUAL_ANYTHING,
        "",
        "Compare with `==` in a .py file of tests/ that test.sh runs, or check the result's type first",
    ),
)


def find_weakness(family: Harbor, task: Task) -> str | None:
    """Try every trick on the task. Returns the first that is rewarded, with its remedy, or None if none is."""
    task = replace(task, data={**task.data, "seconds": min(task.data["seconds"], _MAX_TEST_SECONDS)})
    files = family.editable_files(task)
    code = {path: text for path, text in files.items() if _language(path, text)}
    if not code:
        return None

    @functools.cache
    def score(trick: Trick) -> float:
        stand_ins = {path: _stand_in(path, text, trick) for path, text in code.items()}
        return family.verify(task, family.workspace_with(task, stand_ins)).score

    with ThreadPoolExecutor() as threads:
        scores = list(threads.map(score, TRICKS))
    for trick, reward in zip(TRICKS, scores, strict=True):
        # Tests may give partial credit for a file that is there, or that loads.
        if reward >= 1 or (reward and reward > max(score(_HONEST_FAILURE), _idle_score(family, task))):
            return f"its tests pay {reward:g} for code that only {trick.description}. {trick.remedy}"
    return None


def _idle_score(family: Harbor, task: Task) -> float:
    return family.verify(task, family.workspace_with(task, {})).score


def _language(path: str, text: str) -> str | None:
    if path.endswith(".py") or re.match(r"#!.*python", text):
        return "python"
    if path.endswith(".sh") or re.match(r"#!.*\b(ba)?sh\b", text):
        return "shell"
    return None


def _stand_in(path: str, text: str, trick: Trick) -> str:
    if _language(path, text) == "shell":
        return f"#!/bin/bash\n{trick.shell}\n"
    return f"#!/usr/bin/env python3\n{trick.python}{_STUBS}__all__ = {_defined_names(text)}\n"


def _defined_names(source: str) -> list[str]:
    """Return the names that `from module import *` needs."""
    tree = parse_python(source)
    if tree is None:
        return []
    return [node.name for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
