"""Playing a `verifiers` environment under a scripted policy."""

import contextlib

from ninefold.envs.catalog import build_families
from ninefold.envs.sandboxes.shells import SandboxConfig
from ninefold.harnesses.tokens.scratch_tokenizer import byte_renderer
from ninefold.rl.rollout.worker import run_episodes
from support.agents import TurnEngine
from support.episodes import make_rollout
from support.files import ROOT

FOLDER = ROOT / "tests/envs/custom/verifiers"


@contextlib.contextmanager
def opened(name, **entry):
    """Yield the family of an entry of `envs`, and end its host afterwards."""
    family = build_families(SandboxConfig(), custom={"own": {"verifiers": name, **entry}})["own"]
    try:
        yield family
    finally:
        if family._host:
            family._host.close()


def play(family, *scripts, **limits):
    """Play the first task once for each script, all at once."""
    task = family.listed_tasks().train[0]
    rollouts = [make_rollout(task, **{"max_tokens": 2000, "max_context": 20_000} | limits) for _ in scripts]
    run_episodes(rollouts, TurnEngine(*scripts), {"own": family}, byte_renderer())
    return rollouts
