"""The plain path: transformers' own forward pass, one row at a time. Tests hold the fast path to it."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM
from transformers.initialization import no_init_weights

from ninefold.rl.models import qat
from ninefold.rl.models.packing import MicroBatch


class HFModel:
    logit_scale = 1.0

    def __init__(self, config: Any, quantize: bool, dtype: torch.dtype, device: torch.device) -> None:
        with no_init_weights(), device:
            model = AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=dtype, experts_implementation="eager")
        # Dropout would make the learner's probabilities differ from the engine's.
        self.model: Any = model.eval()
        self._device = device
        if quantize:
            qat.quantize_activations(self.model)

    @staticmethod
    def block_of(name: str) -> str:
        return name

    def bind(self, weights: Mapping[str, Tensor]) -> None:
        self.model.load_state_dict(weights, strict=False, assign=True)
        self.model.tie_weights()

    def features(self, batch: MicroBatch) -> Tensor:
        """The logits themselves, since a model may do more to them than one product."""
        outputs = (self.model(torch.tensor([row.inputs], device=self._device), use_cache=False) for row in batch.rows)
        return torch.cat(
            [out.logits[0, [p - 1 for p in row.trained]] for out, row in zip(outputs, batch.rows, strict=True)]
        )

    def logits(self, features: Tensor) -> Tensor:
        return features
