"""Kimi Delta Attention, with bounded decay and a full-rank output gate."""

from typing import Any

import torch
from torch import Tensor, nn

from .configuration import K3MiniConfig
from .delta_rule import STRONGEST_DECAY, delta_rule


def log_decay(z: Tensor, bias: Tensor, log_scale: Tensor) -> Tensor:
    """Return the log of the decay, [..., heads, width] from `z` [..., heads * width], in at least fp32."""
    z = (z.to(torch.promote_types(z.dtype, torch.float32)) + bias).unflatten(-1, (len(log_scale), -1))
    return -STRONGEST_DECAY * (log_scale.exp()[:, None] * z).sigmoid()


class ForgetGate(nn.Module):
    """Gives each channel of the state its decay, through a low-rank projection."""

    def __init__(self, config: K3MiniConfig) -> None:
        super().__init__()
        inner = config.num_attention_heads * config.head_dim
        self.f_a_proj = nn.Linear(config.hidden_size, config.head_dim, bias=False)
        self.f_b_proj = nn.Linear(config.head_dim, inner, bias=False)
        self.dt_bias = nn.Parameter(torch.empty(inner))
        self.A_log = nn.Parameter(torch.empty(config.num_attention_heads))

    def first_bias(self) -> Tensor:
        """Return the initial `dt_bias`, which gives each head memories of 3 to 1,000 tokens."""
        rates = torch.logspace(-3, -0.5, self.f_a_proj.out_features)
        return (rates / STRONGEST_DECAY).logit().repeat(len(self.A_log))

    def forward(self, x: Tensor) -> Tensor:
        return log_decay(self.f_b_proj(self.f_a_proj(x)), self.dt_bias, self.A_log)


class DeltaAttention(nn.Module):
    """A KDA layer: a short convolution, the delta rule, and a gated norm."""

    def __init__(self, config: K3MiniConfig, index: int) -> None:
        super().__init__()
        width = config.hidden_size
        inner = config.num_attention_heads * config.head_dim
        self.index = index
        self.heads = config.num_attention_heads
        self.taps = config.linear_conv_kernel_dim
        self.q_proj, self.k_proj, self.v_proj, self.g_proj = (nn.Linear(width, inner, bias=False) for _ in range(4))
        self.conv1d = nn.Conv1d(3 * inner, 3 * inner, self.taps, groups=3 * inner, bias=False)
        self.forget_gate = ForgetGate(config)
        self.b_proj = nn.Linear(width, self.heads, bias=False)
        self.o_norm = nn.RMSNorm(config.head_dim, config.rms_norm_eps)
        self.o_proj = nn.Linear(inner, width, bias=False)

    def forward(self, x: Tensor, attention_mask: Tensor | None = None, cache: Any = None) -> Tensor:
        """x is [batch, time, width]. `attention_mask` is 0 at padding, over all the tokens so far."""
        length = x.shape[1]
        # Zeros write nothing, so padding on the left leaves the state empty.
        if attention_mask is not None:
            x = x * attention_mask[:, -length:, None].to(x.dtype)
        inputs = torch.cat([self.q_proj(x), self.k_proj(x), self.v_proj(x)], -1).mT
        state = None
        if cache is not None:
            state = cache.get_recurrent_state(self.index)
            inputs = cache.update_conv_state(inputs, self.index, conv_kernel_size=self.taps)
        mixed = nn.functional.silu(self.conv1d(nn.functional.pad(inputs, (self.taps - 1, 0)))[..., -length:])
        q, k, v = mixed.mT.unflatten(-1, (3, self.heads, -1)).unbind(2)
        g = self.forget_gate(x)
        state = g.new_zeros(len(x), *g.shape[2:], g.shape[-1]) if state is None else state.clone()
        out, state = delta_rule(q, k, v, g, self.b_proj(x).sigmoid(), state)
        if cache is not None:
            cache.update_recurrent_state(state.detach(), self.index)
        result: Tensor = self.o_proj(self.g_proj(x).sigmoid() * self.o_norm(out).flatten(2))
        return result
