"""MoonViT-V2, which encodes pictures and short clips at their own resolution, and the projector after it."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

Grid = tuple[int, int, int]
"""A picture's frames, rows and columns of patches."""
MERGE = 2
"""A token is so many patches high and wide."""
_THETA = 10_000
_NORM_EPSILON = torch.finfo(torch.float32).eps
_PROJECTOR_EPSILON = 1e-5


@dataclass(frozen=True)
class MoonViTSizes:
    """The encoder's sizes. The defaults are Kimi K3's."""

    hidden_size: int = 1024
    num_hidden_layers: int = 27
    num_attention_heads: int = 12
    head_dim: int = 128
    intermediate_size: int = 4096
    patch_size: int = 14
    position_table_size: int = 64


def rope_angles(rows: int, columns: int, head_dim: int) -> Tensor:
    """Return each patch's angle for each pair of channels. Even pairs turn with the column, and odd with the row."""
    frequencies = _THETA ** (-4 * torch.arange(head_dim // 4, dtype=torch.float64) / head_dim)
    row, column = torch.meshgrid(torch.arange(rows), torch.arange(columns), indexing="ij")
    places = torch.stack([column.flatten(), row.flatten()], 1)
    return (places[:, None] * frequencies[:, None]).flatten(1)


def time_embedding(frames: int, width: int) -> Tensor:
    """Return the fixed vector that each frame of a clip gets."""
    frequencies = _THETA ** (-torch.arange(width // 2, dtype=torch.float64) / (width // 2))
    angles = torch.arange(frames)[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], 1)


def shuffle(hidden: Tensor, grid: Grid) -> Tensor:
    """Average over the frames, and join each square of patches, row by row, into one token."""
    frames, rows, columns = grid
    squares = hidden.view(len(hidden), frames, rows // MERGE, MERGE, columns // MERGE, MERGE, -1).mean(1)
    return squares.transpose(2, 3).flatten(3).flatten(1, 2)


class PatchEmbedding(nn.Module):
    """A linear map of each patch's pixels, plus a learnt table of positions that is resized to the picture."""

    def __init__(self, sizes: MoonViTSizes) -> None:
        super().__init__()
        side = sizes.position_table_size
        self.proj = nn.Linear(3 * sizes.patch_size**2, sizes.hidden_size, bias=False)
        self.positions = nn.Parameter(torch.empty(side, side, sizes.hidden_size))

    def forward(self, patches: Tensor, grid: Grid) -> Tensor:
        frames, rows, columns = grid
        table = self.positions.permute(2, 0, 1)[None]
        resized = nn.functional.interpolate(table, (rows, columns), mode="bilinear", align_corners=False)
        positions = resized[0].flatten(1).T
        if frames > 1:
            times = time_embedding(frames, positions.shape[1]).to(positions)
            positions = (positions + times[:, None]).flatten(0, 1)
        embedded: Tensor = self.proj(patches.to(positions)) + positions
        return embedded


class Block(nn.Module):
    """Two-way attention within each picture, and an ungated MLP."""

    def __init__(self, sizes: MoonViTSizes) -> None:
        super().__init__()
        width = sizes.hidden_size
        inner = sizes.num_attention_heads * sizes.head_dim
        self.head_dim = sizes.head_dim
        self.norm0 = nn.RMSNorm(width, _NORM_EPSILON)
        self.wqkv = nn.Linear(width, 3 * inner, bias=False)
        self.wo = nn.Linear(inner, width, bias=False)
        self.norm1 = nn.RMSNorm(width, _NORM_EPSILON)
        self.fc0 = nn.Linear(width, sizes.intermediate_size, bias=False)
        self.fc1 = nn.Linear(sizes.intermediate_size, width, bias=False)

    def forward(self, x: Tensor, turns: Tensor) -> Tensor:
        """`x` is [pictures, patches, width], and `turns` has RoPE's rotations as complex numbers."""
        query, key, value = self.wqkv(self.norm0(x)).unflatten(-1, (3, -1, self.head_dim)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(_rotate(query, turns), _rotate(key, turns), value)
        x = x + self.wo(attended.transpose(1, 2).flatten(2))
        result: Tensor = x + self.fc1(nn.functional.gelu(self.fc0(self.norm1(x)), approximate="tanh"))
        return result


class MoonViT(nn.Module):
    """The encoder, through the shuffle."""

    def __init__(self, sizes: MoonViTSizes) -> None:
        super().__init__()
        self.head_dim = sizes.head_dim
        self.patch_embed = PatchEmbedding(sizes)
        self.blocks = nn.ModuleList(Block(sizes) for _ in range(sizes.num_hidden_layers))
        self.norm = nn.RMSNorm(sizes.hidden_size, _NORM_EPSILON)

    def forward(self, patches: Tensor, grids: Sequence[Grid]) -> Tensor:
        """Take the patches of several pictures as one list, and return their tokens as another.

        Neighbours with one grid run as a batch, so attention needs no mask and no padding.
        """
        runs = [(grid, len(list(run))) for grid, run in itertools.groupby(map(tuple, grids))]
        parts = patches.split([count * frames * rows * columns for (frames, rows, columns), count in runs])
        tokens = []
        for part, ((frames, rows, columns), count) in zip(parts, runs, strict=True):
            tokens.append(self._encode(part.unflatten(0, (count, -1)), (frames, rows, columns)).flatten(0, 1))
        return torch.cat(tokens)

    def _encode(self, patches: Tensor, grid: Grid) -> Tensor:
        hidden = self.patch_embed(patches, grid)
        complex_dtype = torch.promote_types(hidden.dtype, torch.float32).to_complex()
        turns = _turns(grid, self.head_dim).to(hidden.device, complex_dtype)
        for block in self.blocks:
            hidden = block(hidden, turns)
        return shuffle(self.norm(hidden), grid)


class Projector(nn.Module):
    """From the encoder's tokens to the language model's embeddings."""

    def __init__(self, sizes: MoonViTSizes, width: int) -> None:
        super().__init__()
        joined = MERGE**2 * sizes.hidden_size
        self.fc0 = nn.Linear(joined, joined, bias=False)
        self.fc1 = nn.Linear(joined, width, bias=False)
        self.norm = nn.RMSNorm(width, _PROJECTOR_EPSILON)

    def forward(self, tokens: Tensor) -> Tensor:
        embeddings: Tensor = self.norm(self.fc1(nn.functional.gelu(self.fc0(tokens))))
        return embeddings


class VisionTower(nn.Module):
    """The encoder and the projector."""

    def __init__(self, sizes: MoonViTSizes, width: int) -> None:
        super().__init__()
        self.encoder = MoonViT(sizes)
        self.projector = Projector(sizes, width)

    def forward(self, patches: Tensor, grids: Sequence[Grid]) -> Tensor:
        embeddings: Tensor = self.projector(self.encoder(patches, grids))
        return embeddings


def _turns(grid: Grid, head_dim: int) -> Tensor:
    frames, rows, columns = grid
    angles = rope_angles(rows, columns, head_dim).repeat(frames, 1)
    return torch.polar(torch.ones_like(angles), angles)


def _rotate(x: Tensor, turns: Tensor) -> Tensor:
    """Turn each pair of neighbouring channels, in at least fp32."""
    pairs = torch.view_as_complex(x.to(turns.real.dtype).unflatten(-1, (-1, 2)).contiguous())
    return torch.view_as_real(pairs * turns).flatten(-2).to(x.dtype)
