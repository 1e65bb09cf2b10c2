"""Putting pictures into a forward pass's embeddings."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers.initialization import no_init_weights

from ninefold.core.errors import RunError
from ninefold.data.pictures.picture import Picture
from ninefold.harnesses.tokens.picture_tokens import PictureSpan
from ninefold.rl.models.k3.configuration import K3MiniConfig
from ninefold.rl.models.vision.config import MODULE, is_in_encoder
from ninefold.rl.models.vision.moonvit import MoonViTTower
from ninefold.rl.models.vision.pretrained import WHOLE, PretrainedTower

CACHE_BYTES = 256 << 20


class Tower(Protocol):
    """A model's encoder and projector, with its way of preparing pixels."""

    module: nn.Module

    def encode(self, pictures: Sequence[Picture]) -> list[Tensor]:
        """Return each picture's embeddings, [rows, hidden size]."""


def has_encoder(config: Any) -> bool:
    """Tell whether the model of a transformers config reads pictures."""
    return hasattr(config, WHOLE) or (isinstance(config, K3MiniConfig) and config.vision is not None)


class PictureEncoder:
    """Runs a model's tower, if it has one, on a policy's weights. It owns none.

    Where no gradient is needed, a picture is encoded once until the weights change.
    """

    def __init__(self, config: Any, device: torch.device, frozen: bool = False) -> None:
        self._tower: Tower | None = None
        if has_encoder(config):
            with no_init_weights(), device:
                self._tower = PretrainedTower(config) if hasattr(config, WHOLE) else MoonViTTower(config)
        self._frozen = frozen
        self._cache: OrderedDict[str, Tensor] = OrderedDict()
        """Embeddings by their picture's digest, from the least recently used on."""
        self._cached_bytes = 0

    def bind(self, weights: Mapping[str, Tensor]) -> None:
        """Run on the tower's part of these weights, without copying them."""
        if self._tower:
            own = {name.removeprefix(f"{MODULE}."): weight for name, weight in weights.items() if is_in_encoder(name)}
            self._tower.module.load_state_dict(own, strict=False, assign=True)
            self.forget()

    def forget(self) -> None:
        """Drop the cached embeddings. Call it whenever the weights change in place."""
        self._cache.clear()
        self._cached_bytes = 0

    def place(self, embedded: Tensor, spans: Sequence[PictureSpan]) -> Tensor:
        """Return the tokens' embeddings [tokens, hidden size], with those of the pictures at their spans."""
        if not spans:
            return embedded
        encoded = self._encode(list(dict.fromkeys(span.picture for span in spans)))
        rows = torch.cat([encoded[span.picture][span.rows.start : span.rows.stop] for span in spans])
        places = [span.start + offset for span in spans for offset in range(len(span.rows))]
        return embedded.index_copy(0, torch.tensor(places, device=embedded.device), rows.to(embedded.dtype))

    def _encode(self, pictures: list[Picture]) -> dict[Picture, Tensor]:
        if self._tower is None:
            raise RunError("a model with no encoder was given a picture")
        if torch.is_grad_enabled() and not self._frozen:
            return dict(zip(pictures, self._tower.encode(pictures), strict=True))
        new = [picture for picture in pictures if picture.digest not in self._cache]
        with torch.no_grad():
            for picture, rows in zip(new, self._tower.encode(new) if new else (), strict=True):
                # A view would keep the whole batch's rows.
                self._cache[picture.digest] = rows.clone()
                self._cached_bytes += rows.nbytes
        encoded = {picture: self._cache[picture.digest] for picture in pictures}
        for picture in pictures:
            self._cache.move_to_end(picture.digest)
        while self._cached_bytes > CACHE_BYTES and len(self._cache) > len(pictures):
            self._cached_bytes -= self._cache.popitem(last=False)[1].nbytes
        return encoded
