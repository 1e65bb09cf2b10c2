"""The settings for pictures, and the names of the encoder's weights."""

from dataclasses import dataclass, field
from typing import Any

from ninefold.core.settings import setting

MODULE = "vision"
"""The language model's attribute that has the encoder and its projector."""


@dataclass
class VisionConfig:
    """How the model reads pictures."""

    enabled: bool | None = None
    """Whether the model has an encoder. With null, a pretrained model keeps its own, and `k3_mini` gets one if any
    prompt has a picture."""
    frozen: bool | None = None
    """Whether training leaves the encoder and its projector as they are. With null, it trains only those of a model
    from scratch."""
    processor: dict[str, Any] = field(default_factory=dict)
    """Settings for a pretrained model's image processor, as in `+vision.processor.do_image_splitting=false`. They
    become the export's."""
    width: int = setting(64, at_least=2)
    """For `k3_mini` from scratch, like the keys below: the encoder's hidden size. K3's is 1024."""
    layers: int = setting(2, at_least=1)
    """The encoder's layers. K3 has 27."""
    heads: int = setting(4, at_least=1)
    """Attention heads in each layer. K3 has 12."""
    head_width: int = setting(16, at_least=4)
    """The size of one attention head, a multiple of 4. K3's is 128."""
    mlp_width: int = setting(256, at_least=1)
    """The intermediate size of each MLP. K3's is 4096."""
    patch: int = setting(14, at_least=1)
    """A patch's side in pixels. A token is 2 x 2 patches."""
    position_table: int = setting(8, at_least=1)
    """The side of the learnt table of positions, which is resized to each picture. K3's is 64."""


def is_in_encoder(name: str) -> bool:
    """Tell whether a weight or a module, by its name in the model, is the encoder's or its projector's."""
    return name.startswith(f"{MODULE}.")
