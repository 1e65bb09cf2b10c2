"""KDA's recurrence, S = (I - beta k k^T) diag(exp(g)) S + beta k v^T and o = S^T q, in its two forms.

q, k, v and g are [batch, time, heads, width], beta is [batch, time, heads], and S is [batch, heads, width, width].
Each form returns o and the last S.
"""

import functools
import inspect
import warnings
from collections.abc import Callable

import torch
from torch import Tensor, nn

Kernel = Callable[..., tuple[Tensor, Tensor]]
CHUNK = 16
STRONGEST_DECAY = 5.0
"""So a chunk decays by e^-80 at most, and the reciprocal is still a number in bf16."""


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor, bounded: bool = True
) -> tuple[Tensor, Tensor]:
    """Normalise q and k, and run the best form. It works in the state's dtype, which is at least fp32."""
    q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q.to(state.dtype), k.to(state.dtype)))
    chunk_kda = fla_kernel(v) if v.shape[1] > 1 else None
    if chunk_kda:
        options = {"scale": 1.0, "initial_state": state, "output_final_state": True, "safe_gate": bounded}
        out, state = chunk_kda(q.to(v), k.to(v), v.contiguous(), g.float(), beta, **options)
    else:
        inputs = (q, k, v.to(q), g.to(q), beta.to(q), state)
        out, state = recurrent(*inputs) if v.shape[1] == 1 else chunked(*inputs, bounded)
    return out.to(v.dtype), state


def fla_kernel(like: Tensor) -> Kernel | None:
    """Return flash-linear-attention's `chunk_kda`, if it is installed and takes tensors like this one."""
    return _installed_kernel() if like.is_cuda and like.dtype == torch.bfloat16 else None


@functools.cache
def _installed_kernel() -> Kernel | None:
    # The import takes seconds, which a CPU is spared.
    try:
        from fla.ops.kda import chunk_kda
    except ModuleNotFoundError:
        return None
    # It ignores keywords that it does not know, so an older release would give wrong values.
    if not {"use_beta_sigmoid_in_kernel", "state_v_first"} <= set(inspect.signature(chunk_kda).parameters):
        warnings.warn("flash-linear-attention is too old, so KDA runs in PyTorch; install fla-core 0.6.2", stacklevel=1)
        return None
    kernel: Kernel = chunk_kda
    return kernel


def recurrent(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """Run the recurrence one token at a time."""
    outputs = []
    for query, key, value, decay, rate in zip(*(x.unbind(1) for x in (q, k, v, g.exp(), beta)), strict=True):
        state = state * decay[..., None]
        error = value - (key[..., None] * state).sum(-2)
        state = state + key[..., None] * (rate[..., None] * error)[..., None, :]
        outputs.append((query[..., None] * state).sum(-2))
    return torch.stack(outputs, 1), state


def chunked(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor, bounded: bool = True
) -> tuple[Tensor, Tensor]:
    """Run the recurrence in chunks, which are all worked out at once. Only the state goes from one to the next."""
    length = q.shape[1]
    q, k, v, g, beta = (_in_chunks(x) for x in (q, k, v, g, beta[..., None]))
    total = g.cumsum(-2)
    reads, overlaps = _decayed_products(q, k, total, bounded)
    # What a token writes depends on what the earlier ones wrote, and on the state that its chunk began with.
    wanted = beta * torch.cat([v, k * total.exp()], -1)
    exact = torch.promote_types(v.dtype, torch.float32)
    solved = torch.linalg.solve_triangular(
        (beta * overlaps).to(exact), wanted.to(exact), upper=False, unitriangular=True
    )
    last = total[..., -1:, :]
    fresh_writes, erasures = solved.to(v.dtype).chunk(2, -1)
    decayed_queries = q * total.exp()
    decayed_keys = (k * (last - total).exp()).mT
    parts = (fresh_writes, erasures, decayed_queries, reads, decayed_keys, last.exp().mT)
    outputs = []
    for fresh, erased, query, read, key, decay in zip(*(part.unbind() for part in parts), strict=True):
        written = fresh - erased @ state
        outputs.append(query @ state + read @ written)
        state = decay * state + key @ written
    return torch.cat(outputs, 2).transpose(1, 2)[:, :length], state


def _in_chunks(x: Tensor) -> Tensor:
    """Reshape to [chunks, batch, heads, CHUNK, width], padded with zeros, which leave the state as it is."""
    return nn.functional.pad(x, (0, 0, 0, 0, 0, -x.shape[1] % CHUNK)).unflatten(1, (-1, CHUNK)).permute(1, 0, 3, 2, 4)


def _decayed_products(q: Tensor, k: Tensor, total: Tensor, bounded: bool) -> tuple[Tensor, Tensor]:
    """Multiply each query, and each key, by the keys before it as they have decayed since."""
    if bounded:
        centred = total - total[..., CHUNK // 2, None, :]
        earlier = (k * (-centred).exp()).mT
        reads, overlaps = ((x * centred.exp()) @ earlier for x in (q, k))
    else:
        # With no bound, the two factors could overflow, so each pair has its own.
        faded = k[..., None, :, :] * (total[..., None, :] - total[..., None, :, :]).clamp(max=0).exp()
        reads, overlaps = ((x[..., None, :] * faded).sum(-1) for x in (q, k))
    return reads.tril(), overlaps.tril(-1)
