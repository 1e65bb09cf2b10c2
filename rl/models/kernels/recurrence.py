"""The delta rule along the paths of a token tree. A branch starts from its parent's state, and from nothing else."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ninefold.rl.models.k3.delta_rule import delta_rule
from ninefold.rl.models.kernels import native
from ninefold.rl.models.kernels.branches import Branches, Stretches

_NATIVE_WIDTHS = (16, 32, 64, 128)
_NATIVE_CHUNK = 64
"""The C++ kernel keeps a state this often, and works out those between again in the backward pass."""


def recur(
    qkv: Tensor, g: Tensor, beta: Tensor, branches: Branches, saved: Tensor, bounded: bool
) -> tuple[Tensor, Tensor]:
    """Return the delta rule's output at every node, and the states at the nodes that `branches` wants.

    `qkv` is [nodes, 3, heads, dim], and `saved` holds the states to start from, [slots, heads, dim, dim].
    """
    if native.covers(qkv) and qkv.shape[-1] in _NATIVE_WIDTHS:
        stretches = branches.stretches(_NATIVE_CHUNK)
        table = torch.from_numpy(np.stack(stretches[:3], 1))
        out, ends = _Recur.run(qkv.contiguous(), g.float().contiguous(), beta.float().contiguous(), table, saved)
        return out, ends.index_select(0, torch.from_numpy(stretches.wanted))
    return _recur_by_depth(qkv, g, beta, branches.stretches(len(qkv)), saved, bounded)


def _recur_by_depth(
    qkv: Tensor, g: Tensor, beta: Tensor, stretches: Stretches, saved: Tensor, bounded: bool
) -> tuple[Tensor, Tensor]:
    """The PyTorch form. Stretches that are equally deep in the tree, and of like length, are padded into one batch."""
    firsts, counts, origins, wanted = stretches
    depths: list[int] = []
    batches: dict[tuple[int, int], list[int]] = defaultdict(list)
    for number, (origin, count) in enumerate(zip(origins.tolist(), counts.tolist(), strict=True)):
        depths.append(depths[origin] + 1 if origin >= 0 else 0)
        batches[depths[-1], (count - 1).bit_length()].append(number)
    ends: dict[int, Tensor] = {}
    outputs = []
    places = []
    for (depth, _), members in sorted(batches.items()):
        steps = np.arange(counts[members].max())
        real = steps < counts[members, None]
        nodes = torch.from_numpy((firsts[members, None] + steps) * real).to(qkv.device)
        mask = torch.from_numpy(real).to(qkv.device)[..., None]
        before = origins[members]
        state = torch.stack([ends[each] for each in before.tolist()]) if depth else saved[(~before).tolist()]
        q, k, v = qkv[nodes].unbind(2)
        out, state = delta_rule(q, k, v, g[nodes] * mask[..., None], beta[nodes] * mask, state, bounded)
        ends |= zip(members, state.unbind(), strict=True)
        kept = torch.from_numpy(np.flatnonzero(real)).to(qkv.device)
        outputs.append(out.flatten(0, 1)[kept])
        places.append(nodes.flatten()[kept])
    out = torch.zeros_like(qkv[:, 0]).index_copy(0, torch.cat(places), torch.cat(outputs))
    if not len(wanted):
        return out, saved[:0]
    return out, torch.stack([ends[each] for each in wanted.tolist()])


class _Recur(native.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, g: Tensor, beta: Tensor, table: Tensor, saved: Tensor) -> tuple[Tensor, Tensor]:
        out = qkv.new_zeros(g.shape)
        ends = saved.new_empty(len(table), *saved.shape[1:])
        native.call("recur", qkv, g, beta, table, saved, ends, out, len(table), *g.shape[1:])
        ctx.save_for_backward(qkv, g, beta, table, saved, ends)
        ctx.mark_non_differentiable(ends)
        return out, ends

    @staticmethod
    def backward(ctx: Any, *d_out: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        qkv, g, beta, table, _, ends = inputs
        gradients = [torch.zeros_like(each) for each in (qkv, g, beta, ends)]
        native.call("recur_backward", *inputs, d_out[0].contiguous(), *gradients, len(table), *g.shape[1:])
        return *gradients[:3], None, None
