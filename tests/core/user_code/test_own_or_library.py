"""A user's code is told from Ninefold's, in the folders that are links inside the package too."""

import importlib
import sys

import pytest

from ninefold.core.user_code.calls import error_location
from ninefold.core.user_code.digests import fingerprint_target

SOURCE = """\
from ninefold.core import urls
from ninefold.envs.general import corpus


def fail_in_a_plain_folder():
    urls.build_request(5)


def fail_in_a_linked_folder():
    corpus.split_words(None)
"""


@pytest.fixture
def users_module(tmp_path, monkeypatch):
    (tmp_path / "users_module.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("users_module")
    del sys.modules["users_module"]


@pytest.mark.parametrize(("function", "line"), [("fail_in_a_plain_folder", 6), ("fail_in_a_linked_folder", 10)])
def test_an_error_inside_ninefold_is_placed_in_the_users_file(users_module, function, line):
    with pytest.raises(AttributeError) as raised:
        getattr(users_module, function)()
    assert error_location(raised.value) == f" (users_module.py, line {line})"


def test_only_the_users_file_is_in_a_targets_fingerprint(users_module):
    fingerprint = fingerprint_target("envs.own", {"_target_": "users_module.fail_in_a_linked_folder"})
    assert list(fingerprint) == ["envs.own._target_", "users_module.py (in envs.own)"]
