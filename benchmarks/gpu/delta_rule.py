"""KDA's recurrence in each of its kernels: how long it takes, and how far it is from the PyTorch form in fp32."""

import functools
import importlib.util
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from ninefold.rl.models.k3.delta_rule import Kernel, fla_kernel
from ninefold.rl.models.kernels import recurrence
from ninefold.rl.models.kernels.branches import Branches
from ninefold.rl.models.kernels.delta_gates import DeltaGates

_HEAD_DIM = 128
_REPLIES = 4
_LARGEST_ERROR = 0.03
"""Relative, in any output, state or gradient. bf16 alone gives about a third of it."""
Timer = Callable[[Callable[[], object]], float]


class Tree:
    """A prompt with replies, half of the tokens in each, and random inputs."""

    def __init__(self, tokens: int, heads: int, device: str) -> None:
        parents = np.arange(tokens) - 1
        parents[tokens // 2 :: tokens // 2 // _REPLIES] = tokens // 2 - 1
        self._branches = Branches(parents, 4, torch.device(device), np.array([tokens - 1]))
        draw = functools.partial(torch.randn, device=device, dtype=torch.bfloat16)
        channels = heads * _HEAD_DIM
        self.inputs = [draw(tokens, 3, heads, _HEAD_DIM), draw(tokens, channels) - 3, draw(tokens, heads)]
        self.inputs += [draw(channels) / 2, draw(heads) / 4]
        self._saved = draw(1, heads, _HEAD_DIM, _HEAD_DIM).float()
        self._d_out = draw(tokens, heads, _HEAD_DIM)

    def run(self, kernel: Kernel | None, prefill: bool, dtype: torch.dtype = torch.bfloat16) -> list[Tensor]:
        """Return the outputs and the last state, and unless it is a `prefill`, the gradients."""
        qkv, z, beta, bias, scale = leaves = [x.detach().to(dtype).requires_grad_(not prefill) for x in self.inputs]
        gates = DeltaGates(z, beta, bias, scale, bounded=True)
        with (
            mock.patch.object(recurrence, "fla_kernel", lambda _: kernel),
            # Or the PyTorch form would call fla for each of its batches.
            mock.patch("ninefold.rl.models.k3.delta_rule.fla_kernel", lambda _: None),
            torch.set_grad_enabled(not prefill),
        ):
            out, state = recurrence.recur(qkv, gates, self._branches, self._saved, prefill=prefill)
        gradients = () if prefill else torch.autograd.grad(out, leaves, self._d_out.to(dtype))
        return [out.detach(), state.detach(), *gradients]


def compare(tokens: int, heads: int, device: str, timer: Timer) -> Iterator[dict[str, Any]]:
    """Yield each kernel's figures. Raise an error if one is wrong."""
    tree = Tree(tokens, heads, device)
    fla = fla_kernel(tree.inputs[0])
    has_flash_kda = fla is not None and importlib.util.find_spec("flash_kda") is not None
    yield {"fla_installed": fla is not None, "flash_kda_installed": has_flash_kda}
    exact = tree.run(None, prefill=False, dtype=torch.float32)
    forms: dict[str, tuple[Kernel | None, bool]] = {"pytorch_training": (None, False), "pytorch_prefill": (None, True)}
    if fla is not None:
        forms["fla_training"] = (fla, False)
        forms["flash_kda_prefill" if has_flash_kda else "fla_prefill"] = (fla, True)
    for name, (kernel, prefill) in forms.items():
        start = time.perf_counter()
        found = tree.run(kernel, prefill)
        yield {f"{name}_first_seconds": time.perf_counter() - start}
        error = max(float((own - right).norm() / right.norm()) for own, right in zip(found, exact, strict=False))
        yield {f"{name}_error": error, f"{name}_ms": 1e3 * timer(functools.partial(tree.run, kernel, prefill))}
        if not error < _LARGEST_ERROR:
            raise RuntimeError(f"{name} is off by {error:.3f}")
