"""SiTU-GLU: SwiGLU with both of its branches softly capped, so that no activation passes 100."""

import torch
from torch import Tensor, nn

GATE_CAP = 4.0
UP_CAP = 25.0


def situ_glu(gate_up: Tensor) -> Tensor:
    """Apply the activation, from [..., 2 * width] to [..., width]."""
    gate, up = gate_up.chunk(2, -1)
    return GATE_CAP * UP_CAP * (gate / GATE_CAP).tanh() * gate.sigmoid() * (up / UP_CAP).tanh()


class FeedForward(nn.Module):
    """A dense MLP with SiTU-GLU."""

    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = (nn.Linear(width, inner, bias=False) for _ in range(2))
        self.down_proj = nn.Linear(inner, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.down_proj(situ_glu(torch.cat([self.gate_proj(x), self.up_proj(x)], -1)))
        return result
