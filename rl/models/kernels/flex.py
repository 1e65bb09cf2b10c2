"""The learner's attention on a GPU: FlexAttention over a token tree. Its twin is `attention.attend`.

FlexAttention compiles for cuda alone, and uncompiled it holds every score at once. So on any other device that takes
the GPU path, such as meta, two custom ops stand in for its two kernels. They visit the blocks that it would.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from ninefold.rl.models.hardware import next_power_of_two
from ninefold.rl.models.kernels.block_mask import BLOCK, TreeMask, attends

_NARROWEST_HEAD = 16
_MOST_GRAPHS = 1024
"""There is one for each size of mask and shape of heads, with and without gradients. PyTorch's default allows eight."""
_COMPILER_LOCK = threading.Lock()
"""Chains' learners are threads, and some of the compiler's state is the whole process's."""


def flex_attend(
    query: Tensor, key: Tensor, value: Tensor, mask: TreeMask, scale: float, measure: bool = False
) -> tuple[Tensor, Tensor | None]:
    """Attend as `mask` says. Every tensor is [nodes, heads, head_dim].

    With `measure`, also return each head's largest logit, which the kernel finds on its way.
    """
    nodes, _, head_dim = query.shape
    width = max(next_power_of_two(head_dim), _NARROWEST_HEAD)
    padding = (0, width - head_dim, 0, 0, 0, mask.size - nodes)
    query, key, value = (nn.functional.pad(x, padding) if any(padding) else x.contiguous() for x in (query, key, value))
    run = _run_compiled if query.is_cuda else _run_stand_in
    out, largest = run(query, key, value, mask, scale, measure)
    return out[:nodes, :, :head_dim] if any(padding) else out, largest


def _run_compiled(
    query: Tensor, key: Tensor, value: Tensor, mask: TreeMask, scale: float, measure: bool
) -> tuple[Tensor, Tensor | None]:
    query, key, value = (x[None].transpose(1, 2) for x in (query, key, value))
    limits = torch._dynamo.config.patch(recompile_limit=_MOST_GRAPHS, accumulated_recompile_limit=_MOST_GRAPHS)
    with _COMPILER_LOCK, limits:
        out, largest = _compiled()(query, key, value, _block_mask(mask), scale, measure)
    return out.squeeze(0).transpose(0, 1), largest


@functools.cache
def _compiled() -> Callable[..., tuple[Tensor, Tensor | None]]:
    # With `fullgraph`, whatever cannot compile is an error, and not a fall back to the dense scores.
    return torch.compile(_flex, dynamic=False, fullgraph=True)


def _flex(
    query: Tensor, key: Tensor, value: Tensor, mask: BlockMask, scale: float, measure: bool
) -> tuple[Tensor, Tensor | None]:
    """Each tensor is [1, heads, nodes, head_dim]."""
    wanted = AuxRequest(max_scores=measure)
    out, aux = flex_attention(query, key, value, block_mask=mask, scale=scale, enable_gqa=True, return_aux=wanted)
    largest = None if aux.max_scores is None else aux.max_scores.detach().amax((0, 2))
    return out, largest


def _block_mask(mask: TreeMask) -> BlockMask:
    subtree_ends, positions, window_ends, *lists = mask

    def mask_mod(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return attends(query, key, subtree_ends, positions, window_ends)

    by_name: dict[str, Any] = {name: part[None, None] for name, part in zip(mask._fields[3:], lists, strict=True)}
    return BlockMask(seq_lengths=(mask.size, mask.size), BLOCK_SIZE=(BLOCK, BLOCK), mask_mod=mask_mod, **by_name)


def _run_stand_in(
    query: Tensor, key: Tensor, value: Tensor, mask: TreeMask, scale: float, measure: bool
) -> tuple[Tensor, Tensor | None]:
    out, _, largest = _forward(query, key, value, list(mask), scale)
    return out, largest.detach().amax(0) if measure else None


@torch.library.custom_op("ninefold::flex_attention", mutates_args=(), device_types="cpu")
def _forward(
    query: Tensor, key: Tensor, value: Tensor, mask: list[Tensor], scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the output, and for each node and head the log-sum-exp of its logits and their maximum."""
    out = torch.zeros_like(query)
    logsumexp = torch.full(query.shape[:2], -torch.inf, dtype=torch.float32)
    largest = logsumexp.clone()
    for queries, keys, logits in _logits_by_block(query, key, TreeMask(*mask), scale):
        logsumexp[queries] = logits.logsumexp(-1)
        largest[queries] = logits.amax(-1)
        weights = _weights(logits, logsumexp[queries])
        out[queries] = torch.einsum("qhk,khd->qhd", weights, _by_query_head(value[keys], query)).to(out.dtype)
    return out, logsumexp, largest


@torch.library.custom_op("ninefold::flex_attention_backward", mutates_args=(), device_types="cpu")
def _backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    d_out: Tensor,
    mask: list[Tensor],
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    d_query, d_key, d_value = (torch.zeros(query.shape, dtype=torch.float32) for _ in range(3))
    d_out = d_out.float()
    for queries, keys, logits in _logits_by_block(query, key, TreeMask(*mask), scale):
        weights = _weights(logits, logsumexp[queries])
        d_weights = torch.einsum("qhd,khd->qhk", d_out[queries], _by_query_head(value[keys], query))
        d_products = scale * weights * (d_weights - (d_out[queries] * out[queries]).sum(-1, keepdim=True))
        d_query[queries] = torch.einsum("qhk,khd->qhd", d_products, _by_query_head(key[keys], query))
        d_key[keys] += torch.einsum("qhk,qhd->khd", d_products, query[queries].float())
        d_value[keys] += torch.einsum("qhk,qhd->khd", weights, d_out[queries])
    d_key, d_value = (x.unflatten(1, (key.shape[1], -1)).sum(2) for x in (d_key, d_value))
    return d_query.to(query.dtype), d_key.to(key.dtype), d_value.to(value.dtype)


def _logits_by_block(
    query: Tensor, key: Tensor, mask: TreeMask, scale: float
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """For each block of queries, yield its nodes, those of its listed keys, and logits [queries, heads, keys]."""
    nodes = torch.arange(mask.size).view(-1, BLOCK)
    for block in mask.kv_num_blocks.nonzero().flatten().tolist():
        queries = nodes[block]
        partial = nodes[mask.kv_indices[block, : mask.kv_num_blocks[block]]].flatten()
        full = nodes[mask.full_kv_indices[block, : mask.full_kv_num_blocks[block]]].flatten()
        keys = torch.cat([partial, full])
        logits = scale * torch.einsum("qhd,khd->qhk", query[queries].float(), _by_query_head(key[keys], query))
        seen = attends(queries[:, None, None], partial, mask.subtree_ends, mask.positions, mask.window_ends)
        logits[..., : len(partial)].masked_fill_(~seen, -torch.inf)
        yield queries, keys, logits


def _weights(logits: Tensor, logsumexp: Tensor) -> Tensor:
    """Return the softmax, with zeros for padding, which attends to nothing."""
    return (logits - logsumexp[..., None]).exp().where(logits != -torch.inf, 0)


def _by_query_head(x: Tensor, query: Tensor) -> Tensor:
    return x.float().repeat_interleave(query.shape[1] // x.shape[1], 1)


@_forward.register_fake
def _forward_shapes(query: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    logsumexp = query.new_empty(query.shape[:2], dtype=torch.float32)
    return torch.empty_like(query), logsumexp, torch.empty_like(logsumexp)


@_backward.register_fake
def _backward_shapes(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return torch.empty_like(query), torch.empty_like(key), torch.empty_like(value)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    query, key, value, ctx.mask, ctx.scale = inputs
    ctx.save_for_backward(query, key, value, *output[:2])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, d_out: Tensor, *_: Tensor | None) -> tuple[Any, ...]:
    return *_backward(*ctx.saved_tensors, d_out, ctx.mask, ctx.scale), [None] * len(ctx.mask), None


_forward.register_autograd(_gradients, setup_context=_save_for_backward)
