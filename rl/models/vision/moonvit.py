"""`k3_mini`'s pictures: how its prompts write them, and how its tower is called."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ninefold.core.errors import InputError
from ninefold.data.pictures.picture import Picture
from ninefold.rl.models.k3 import processing
from ninefold.rl.models.k3.moonvit import Grid, MoonViTSizes, VisionTower
from ninefold.rl.models.k3.processing import K3MiniImageProcessor, K3MiniProcessor
from ninefold.rl.models.vision.config import VisionConfig

# Saved folders carry a copy of the code, as they do for the model.
K3MiniImageProcessor.register_for_auto_class()
K3MiniProcessor.register_for_auto_class()


def moonvit_sizes(config: VisionConfig) -> dict[str, int]:
    """Return what `K3MiniConfig.vision` holds for an encoder of these sizes."""
    if config.head_width % 4:
        raise InputError("vision.head_width: must be a multiple of 4")
    if config.width % 2:
        raise InputError("vision.width: must be even")
    sizes = MoonViTSizes(
        hidden_size=config.width,
        num_hidden_layers=config.layers,
        num_attention_heads=config.heads,
        head_dim=config.head_width,
        intermediate_size=config.mlp_width,
        patch_size=config.patch,
        position_table_size=config.position_table,
    )
    return asdict(sizes)


@dataclass(frozen=True)
class MoonViTFormat:
    """The `PictureFormat` of `k3_mini`."""

    patch: int
    placeholder = processing.PLACEHOLDER
    can_sanitize = True
    tokens = (processing.BEGIN, processing.CONTENT, processing.PLACEHOLDER, processing.END)

    def grid(self, picture: Picture) -> Grid:
        return processing.patch_grid(picture.width, picture.height, self.patch, picture.frames)

    def expansion(self, picture: Picture) -> str:
        return processing.framed_placeholders(picture.width, picture.height, self.grid(picture))

    def save_processor(self, folder: Path, tokenizer: Any) -> None:
        K3MiniProcessor(K3MiniImageProcessor(self.patch), tokenizer, tokenizer.chat_template).save_pretrained(folder)


class MoonViTTower:
    """The `Tower` of `k3_mini`."""

    def __init__(self, config: Any) -> None:
        sizes = MoonViTSizes(**config.vision)
        self.module: nn.Module = VisionTower(sizes, config.hidden_size)
        self._format = MoonViTFormat(sizes.patch_size)

    def encode(self, pictures: Sequence[Picture]) -> list[Tensor]:
        # Pictures with one grid run as a batch only if they are neighbours.
        ordered = sorted(pictures, key=self._format.grid)
        grids = list(map(self._format.grid, ordered))
        patches = np.concatenate([processing.cut_into_patches(each.images(), self._format.patch) for each in ordered])
        rows = self.module(torch.from_numpy(patches), grids).split(list(map(processing.token_count, grids)))
        by_picture = dict(zip(ordered, rows, strict=True))
        return [by_picture[picture] for picture in pictures]
