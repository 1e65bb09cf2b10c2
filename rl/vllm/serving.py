"""Weights for vLLM: the working copy, so with the values that QAT gave it, as a folder that the servers can read."""

import copy
import secrets
import shutil
from pathlib import Path

from ninefold.harnesses.tokens.codec import Codec
from ninefold.rl.policy.checkpoint import save_checkpoint
from ninefold.rl.policy.model import Policy, carried, skeleton


def write_served(folder: Path, policy: Policy, codec: Codec) -> None:
    """Rows beyond the tokenizer's are cut off, since vLLM would sample them."""
    config = copy.deepcopy(policy.spec.config)
    config.vocab_size = policy.spec.vocabulary_size
    shapes = {name: weight.shape for name, weight in carried(skeleton(config)).items()}
    save_checkpoint(folder, config, {n: w[: shapes[n][0]] for n, w in policy.parameters.items()}, codec)


class Shelf:
    """Holds the latest version alone."""

    def __init__(self, folder: Path, codec: Codec) -> None:
        self._folder, self._codec = folder.resolve(), codec
        self._stamp: object = None
        self._latest = folder

    def put(self, policy: Policy) -> Path:
        if policy.stamp is not self._stamp:
            self.clear()
            self._latest, self._stamp = self._folder / secrets.token_hex(8), policy.stamp
            write_served(self._latest, policy, self._codec)
        return self._latest

    def clear(self) -> None:
        self._stamp = None
        shutil.rmtree(self._folder, ignore_errors=True)
