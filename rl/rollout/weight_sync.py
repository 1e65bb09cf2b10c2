"""Weights for vLLM: the working copy, so with the values that QAT gave it, as a folder that the servers can read."""

import contextlib
import copy
import secrets
import shutil
import tempfile
from pathlib import Path

from ninefold.core.disk import PARTIAL
from ninefold.harnesses.tokens.renderer import Renderer
from ninefold.rl.models.checkpoint import save_checkpoint
from ninefold.rl.models.policy import Policy, meta_model, saved_tensors


def write_served(folder: Path, policy: Policy, renderer: Renderer) -> None:
    """Write a new folder, whole or not at all. Rows beyond the tokenizer's are cut, since vLLM would sample them."""
    config = copy.deepcopy(policy.spec.config)
    config.vocab_size = policy.spec.vocabulary_size
    shapes = {name: weight.shape for name, weight in saved_tensors(meta_model(config)).items()}
    weights = {name: weight[: shapes[name][0]] for name, weight in policy.parameters.items()}
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(PARTIAL, ".", folder.parent) as scratch:
        save_checkpoint(Path(scratch, "model"), config, weights, renderer)
        Path(scratch, "model").rename(folder)


class DiskWeightSync:
    """Holds the latest version alone."""

    def __init__(self, folder: Path, renderer: Renderer) -> None:
        self._folder, self._renderer = folder.resolve(), renderer
        self._stamp: object = None
        self._latest: Path | None = None

    def put(self, policy: Policy) -> Path:
        if self._latest is None or policy.stamp is not self._stamp:
            self._remove_latest()
            self._latest = self._folder / secrets.token_hex(8)
            self._stamp = policy.stamp
            write_served(self._latest, policy, self._renderer)
        return self._latest

    def clear(self) -> None:
        self._remove_latest()
        with contextlib.suppress(OSError):
            self._folder.rmdir()

    def _remove_latest(self) -> None:
        """Only this shelf's version, since other chains and commands share the folder."""
        if self._latest:
            shutil.rmtree(self._latest, ignore_errors=True)
        self._latest = None
