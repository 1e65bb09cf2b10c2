"""The delta rule along the paths of a token tree. A branch starts from its parent's state, and from nothing else."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ninefold.rl.models.k3.delta_rule import STRONGEST_DECAY, Kernel, delta_rule, fla_kernel
from ninefold.rl.models.kernels import native
from ninefold.rl.models.kernels.branches import Branches, Indices, Stretches
from ninefold.rl.models.kernels.delta_gates import DeltaGates

_NATIVE_WIDTHS = (16, 32, 64, 128)
_NATIVE_CHUNK = 64
"""The C++ kernel keeps a state this often, and works out those between again in the backward pass."""


def recur(
    qkv: Tensor, gates: DeltaGates, branches: Branches, saved: Tensor, *, prefill: bool = False
) -> tuple[Tensor, Tensor]:
    """Return the delta rule's output at every node, and the states at the nodes that `branches` wants.

    `qkv` is [nodes, 3, heads, dim], and `saved` holds the states to start from, [slots, heads, dim, dim].
    Only a `prefill` may run in FlashKDA. Its state is in bf16, so a learner's scores would differ from its own pass.
    """
    if native.covers(qkv) and qkv.shape[-1] in _NATIVE_WIDTHS:
        stretches = branches.stretches(_NATIVE_CHUNK)
        table = torch.from_numpy(np.stack(stretches[:3], 1))
        g = gates.log_decay().float().contiguous()
        out, ends = _Recur.run(qkv.contiguous(), g, gates.beta().float().contiguous(), table, saved)
        return out, ends.index_select(0, torch.from_numpy(stretches.wanted))
    kernel = fla_kernel(qkv)
    form = _InFla(kernel, qkv, gates, prefill) if kernel else _InPyTorch(qkv, gates)
    return _recur_by_depth(form, qkv, branches.stretches(len(qkv)), saved)


class _InPyTorch:
    """Runs stretches of like length as one padded batch."""

    def __init__(self, qkv: Tensor, gates: DeltaGates) -> None:
        self._qkv = qkv
        self._g = gates.log_decay()
        self._beta = gates.beta()
        self._bounded = gates.bounded

    def batch_of(self, count: int) -> int:
        return (count - 1).bit_length()

    def run(self, firsts: Indices, counts: Indices, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the stretches' nodes, the outputs there, and each stretch's last state."""
        device = state.device
        steps = np.arange(counts.max())
        real = steps < counts[:, None]
        nodes = torch.from_numpy((firsts[:, None] + steps) * real).to(device)
        mask = torch.from_numpy(real).to(device)[..., None]
        q, k, v = self._qkv[nodes].unbind(2)
        g = self._g[nodes] * mask[..., None]
        out, state = delta_rule(q, k, v, g, self._beta[nodes] * mask, state, self._bounded)
        kept = torch.from_numpy(np.flatnonzero(real)).to(device)
        return nodes.flatten()[kept], out.flatten(0, 1)[kept], state


class _InFla:
    """Runs stretches end to end in one call of flash-linear-attention, which applies the norms and the gates."""

    def __init__(self, kernel: Kernel, qkv: Tensor, gates: DeltaGates, prefill: bool) -> None:
        self._kernel = kernel
        self._qkv = qkv
        self._gates = gates
        # FlashKDA takes a call only if the states are transposed.
        self._transposed = prefill

    def batch_of(self, count: int) -> int:
        return 0

    def run(self, firsts: Indices, counts: Indices, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the stretches' nodes, the outputs there, and each stretch's last state."""
        gates = self._gates
        bounds = np.append(0, counts.cumsum())
        nodes = torch.from_numpy(np.arange(bounds[-1]) + (firsts - bounds[:-1]).repeat(counts)).to(state.device)
        q, k, v = (x.index_select(0, nodes)[None] for x in self._qkv.unbind(1))
        out, state = self._kernel(
            q,
            k,
            v,
            gates.decay_logits.index_select(0, nodes).view_as(k),
            gates.beta_logits.index_select(0, nodes)[None],
            scale=1.0,
            initial_state=state.mT.contiguous() if self._transposed else state,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
            use_gate_in_kernel=True,
            use_beta_sigmoid_in_kernel=True,
            safe_gate=gates.bounded,
            lower_bound=-STRONGEST_DECAY if gates.bounded else None,
            state_v_first=self._transposed,
            cu_seqlens=torch.from_numpy(bounds).to(state.device),
            cu_seqlens_cpu=torch.from_numpy(bounds),
            A_log=gates.log_scale.float(),
            dt_bias=gates.decay_bias.float(),
        )
        return nodes, out[0], state.mT if self._transposed else state


def _recur_by_depth(
    form: _InPyTorch | _InFla, qkv: Tensor, stretches: Stretches, saved: Tensor
) -> tuple[Tensor, Tensor]:
    """Run the stretches that are equally deep in the tree together, from the roots on."""
    firsts, counts, origins, wanted = stretches
    depths: list[int] = []
    batches: dict[tuple[int, int], list[int]] = defaultdict(list)
    for number, (origin, count) in enumerate(zip(origins.tolist(), counts.tolist(), strict=True)):
        depths.append(depths[origin] + 1 if origin >= 0 else 0)
        batches[depths[-1], form.batch_of(count)].append(number)
    ends: dict[int, Tensor] = {}
    outputs = []
    places = []
    for (depth, _), members in sorted(batches.items()):
        before = origins[members]
        state = torch.stack([ends[each] for each in before.tolist()]) if depth else saved[(~before).tolist()]
        nodes, out, state = form.run(firsts[members], counts[members], state)
        ends |= zip(members, state.unbind(), strict=True)
        outputs.append(out)
        places.append(nodes)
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
