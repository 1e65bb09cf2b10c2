"""The plain path: transformers' own forward pass, one sample at a time. Tests hold the other tiers to it."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM
from transformers.initialization import no_init_weights

from ninefold.harnesses.tokens.picture_tokens import has_pictures, picture_spans
from ninefold.rl.models import qat
from ninefold.rl.models.packing import MicroBatch
from ninefold.rl.models.vision.encoder import PictureEncoder


class HFModel:
    """A transformers model that runs on a policy's weights."""

    logit_scale = 1.0

    def __init__(
        self, config: Any, quantize: bool, dtype: torch.dtype, device: torch.device, encoder: PictureEncoder
    ) -> None:
        self._encoder = encoder
        with no_init_weights(), device:
            model = AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=dtype, experts_implementation="eager")
        # Dropout would make the learner's probabilities differ from the engine's.
        self.model: Any = model.eval()
        self._device = device
        if quantize:
            qat.quantize_activations(self.model)

    @staticmethod
    def block_of(name: str) -> str:
        """Return the block that a weight belongs to. Here each is its own."""
        return name

    def bind(self, weights: Mapping[str, Tensor]) -> None:
        """Run on these weights, without copying them."""
        self.model.load_state_dict(weights, strict=False, assign=True)
        self.model.tie_weights()

    def inputs(self, sequences: Sequence[Sequence[int]]) -> dict[str, Tensor]:
        """Return the model's arguments for sequences of one length: their ids, or their embeddings for pictures."""
        ids = torch.tensor(sequences, device=self._device)
        if not any(map(has_pictures, sequences)):
            return {"input_ids": ids}
        embedded = self.model.get_input_embeddings()(ids.clamp(min=0))
        spans = [list(picture_spans(tokens)) for tokens in sequences]
        return {"inputs_embeds": torch.stack(list(map(self._encoder.place, embedded, spans)))}

    def features(self, batch: MicroBatch) -> Tensor:
        """Return the logits of each trained token, since a model's head may be more than one matmul."""
        logits = []
        for sample in batch.samples:
            output = self.model(**self.inputs([sample.inputs]), use_cache=False)
            logits.append(output.logits[0, [position - 1 for position in sample.trained]])
        return torch.cat(logits)

    def logits(self, features: Tensor) -> Tensor:
        """Return the features, which are logits already."""
        return features
