import re
import subprocess
import sys

import pytest

from ninefold.cli import usage
from ninefold.cli.composing.keys import schema_keys
from scripts.config_reference import SCHEMAS
from support.runs import as_a_user

# Each ends early, for want of input or with its help, but only after its imports.
LIGHT_COMMANDS = """
import contextlib, sys
from ninefold.cli import main

for words in ("--help", "run --help", "score", "show", "report", "check file=absent.csv"):
    sys.argv[1:] = words.split()
    with contextlib.suppress(SystemExit):
        main()
    assert "torch" not in sys.modules, words
"""


@pytest.mark.parametrize("name", [None, *usage.COMMANDS])
def test_help_fits_one_screen_and_points_to_every_key(ninefold, name):
    status, output, _ = ninefold(name, "--help") if name else ninefold("--help")
    assert (status, output.split()[:3]) == (0, ["usage:", "ninefold", name or "COMMAND"])
    lines = output.splitlines()
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 80
    assert all(words in output for words in ("example", "--cfg job", "docs/configuration.md"))


@pytest.mark.parametrize("name", usage.COMMANDS)
def test_help_names_only_keys_that_the_command_has(name):
    keys = {key.name for key in schema_keys(SCHEMAS[name])}
    assert set(re.findall(r"([\w.]+)=", usage.COMMANDS[name])) - {"experiment"} <= keys


@pytest.mark.parametrize("name", usage.COMMANDS)
def test_cfg_job_lists_every_key(ninefold, name):
    status, output, _ = ninefold(name, "--cfg", "job")
    assert status == 0
    assert re.findall(r"(?m)^(\w+):", output) == [key.name for key in schema_keys(SCHEMAS[name]) if len(key.path) == 1]


def test_help_and_the_light_commands_do_not_import_torch(tmp_path):
    done = subprocess.run([sys.executable, "-c", LIGHT_COMMANDS], capture_output=True, **as_a_user(tmp_path))
    assert done.returncode == 0, done.stderr
