"""Configs, plans and commands, as a user has them."""

import functools
import os
import subprocess
import sys
from pathlib import Path

from ninefold.cli import composing
from ninefold.pipeline.checks.preflight import prepare
from ninefold.pipeline.config import Config

# For tests that need a run but not the whole grid.
ONE_CELL = ["grid.domains=[general]", "grid.efforts=[max]", "sft.steps=2", "rollout.actors=1"]


def compose(*overrides, experiment="smoke"):
    return composing.compose("recipe", Config, [f"experiment={experiment}", *overrides])


@functools.cache
def smoke_plan():
    return prepare(compose())


def renderer():
    return smoke_plan().base.renderer


def as_a_user(home, **variables):
    """Options for a process whose user has no wandb login and no model hub."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(("WANDB_", "RAY_"))}
    # Each new home would compile the kernels again.
    env.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    env |= {"HOME": str(home), "HF_HOME": str(Path(home, ".cache/huggingface")), "HF_HUB_OFFLINE": "1", **variables}
    return {"cwd": home, "env": env, "stdin": subprocess.DEVNULL, "text": True}


def command(*words, cwd, python=sys.executable):
    return subprocess.run([python, "-m", "ninefold", *map(str, words)], capture_output=True, **as_a_user(cwd))
