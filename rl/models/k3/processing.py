"""From pictures to MoonViT's patches and to placeholders in a prompt, as transformers expects of a processor."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from transformers import BaseImageProcessor, BatchFeature, ProcessorMixin
from transformers.image_utils import make_flat_list_of_images

from .moonvit import MERGE, Grid

BEGIN = "<|media_begin|>"
CONTENT = "<|media_content|>"
PLACEHOLDER = "<|media_pad|>"
END = "<|media_end|>"
_MAX_PATCHES = 65_536
_MAX_PATCHES_IN_A_CLIP_FRAME = 16_384
_MAX_PATCHES_A_SIDE = 512
_CHESS_SQUARE = 8
_CHESS_SHADES = np.array([255, 180], dtype=np.uint8)


def fitted_size(width: int, height: int, patch: int, frames: int = 1) -> tuple[int, int]:
    """Return the size that a picture is shrunk to, if it has too many patches in all or along one side."""
    most = _MAX_PATCHES if frames == 1 else _MAX_PATCHES_IN_A_CLIP_FRAME
    patches = max(1, width // patch) * max(1, height // patch)
    scale = min(1, math.sqrt(most / patches), _MAX_PATCHES_A_SIDE * patch / max(width, height))
    return max(1, int(width * scale)), max(1, int(height * scale))


def patch_grid(width: int, height: int, patch: int, frames: int = 1) -> Grid:
    """Return the grid of a picture of this size, once it is shrunk and padded to whole tokens."""
    columns, rows = (MERGE * math.ceil(side / (MERGE * patch)) for side in fitted_size(width, height, patch, frames))
    return frames, rows, columns


def token_count(grid: Grid) -> int:
    """Return how many tokens a picture has. A clip has as many as one of its frames."""
    _, rows, columns = grid
    return rows * columns // MERGE**2


def framed_placeholders(width: int, height: int, grid: Grid) -> str:
    """Return a picture's part of a prompt. It gives the size that the picture had before it was shrunk."""
    return f"{BEGIN}image {width}x{height}{CONTENT}{PLACEHOLDER * token_count(grid)}{END}"


def cut_into_patches(frames: Sequence[Image.Image], patch: int) -> NDArray[np.float32]:
    """Return the patches of a picture or a clip, row by row. Each is flattened as (channel, row, column)."""
    width, height = fitted_size(*frames[0].size, patch, len(frames))
    count, rows, columns = patch_grid(*frames[0].size, patch, len(frames))
    padded = np.zeros((count, rows * patch, columns * patch, 3), dtype=np.uint8)
    for index, frame in enumerate(frames):
        frame = frame.convert("RGBA" if frame.has_transparency_data else "RGB")
        padded[index, :height, :width] = _over_chessboard(frame.resize((width, height), Image.Resampling.BICUBIC))
    patches = padded.reshape(count, rows, patch, columns, patch, 3).transpose(0, 1, 3, 5, 2, 4)
    return patches.reshape(-1, 3 * patch**2).astype(np.float32) / np.float32(127.5) - np.float32(1)


class K3MiniImageProcessor(BaseImageProcessor):
    """Cuts still pictures into patches."""

    model_input_names = ["pixel_values", "image_grid_thw"]  # noqa: RUF012

    def __init__(self, patch_size: int = 14, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.patch_size = patch_size

    def preprocess(self, images: Any, *_: Any, return_tensors: Any = None, **__: Any) -> BatchFeature:
        given: Any = make_flat_list_of_images(images)
        pictures = [each if isinstance(each, Image.Image) else Image.fromarray(np.asarray(each)) for each in given]
        features = {
            "pixel_values": np.concatenate([cut_into_patches([each], self.patch_size) for each in pictures]),
            "image_grid_thw": np.array([patch_grid(*each.size, self.patch_size) for each in pictures]),
            "image_sizes": np.array([(each.height, each.width) for each in pictures]),
        }
        return BatchFeature(features, tensor_type=return_tensors)

    def fetch_images(self, sources: Any) -> Any:
        """Leave Pillow's images as they are, since loading one again would drop its transparency."""
        if isinstance(sources, list):
            return list(map(self.fetch_images, sources))
        return sources if isinstance(sources, Image.Image) else super().fetch_images(sources)


class K3MiniProcessor(ProcessorMixin):
    """The tokenizer and the image processor together."""

    image_token = PLACEHOLDER
    unused_input_names = ["image_sizes"]  # noqa: RUF012

    def __init__(self, image_processor: Any, tokenizer: Any, chat_template: str | None = None, **_: Any) -> None:
        self.image_token_id = tokenizer.convert_tokens_to_ids(PLACEHOLDER)
        super().__init__(image_processor, tokenizer, chat_template=chat_template)

    def replace_image_token(self, image_inputs: Any, image_idx: int, **_: Any) -> str:
        height, width = image_inputs["image_sizes"][image_idx].tolist()
        return framed_placeholders(width, height, image_inputs["image_grid_thw"][image_idx].tolist())


def _over_chessboard(image: Image.Image) -> NDArray[np.uint8]:
    """Return RGB pixels, in which a chessboard shows through whatever is transparent."""
    if image.mode == "RGB":
        return np.asarray(image)
    rows, columns = np.indices((image.height, image.width)) // _CHESS_SQUARE
    board = Image.fromarray(_CHESS_SHADES[(rows + columns) % 2]).convert("RGBA")
    return np.asarray(Image.alpha_composite(board, image).convert("RGB"))
