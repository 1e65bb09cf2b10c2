"""The temporary memory of running a model on some tokens. Tests hold it to traces of the tensors that are alive."""

from typing import NamedTuple

from ninefold.pipeline.memory.model import ModelSizes
from ninefold.rl.models.hardware import PRECISIONS
from ninefold.rl.models.policy import PolicySpec, logits_at_once

FP32 = 4
_KEPT_BY_TIER = {"fused": 1.0, "general": 1.5, "plain": 2.0}
"""What a layer keeps for its backward pass, against its matmuls' inputs and outputs. Unfused ops keep their own."""
_IN_BACKWARD = 0.5
"""The gradients that a layer's backward pass holds at once, against what the layer kept."""
_COPIES_TO_DRAW = 4
_COPIES_FOR_KL = 5
"""Both are of the logits, in fp32."""


class Temporaries(NamedTuple):
    """Bytes, at the peak of a pass."""

    activations: int
    logits: int


class ForwardPass:
    """Sizes the passes of one policy."""

    def __init__(self, spec: PolicySpec, model: ModelSizes) -> None:
        self._spec = spec
        self._model = model
        self._itemsize = PRECISIONS[spec.precision].itemsize
        self._layers = [round(_KEPT_BY_TIER[spec.tier] * width * self._itemsize) for width in model.matmul_widths]
        """Each layer's bytes for a token."""

    def training(self, tokens: int, adds_in_place: bool = False) -> Temporaries:
        """Size a forward and a backward pass. The peak is in the LM head, or else in a layer's backward pass.

        `adds_in_place` says that the LM head's gradient goes straight into the step's total.
        """
        model = self._model
        widest = max(self._layers)
        hidden = model.hidden * self._itemsize
        kept = len(self._layers) * hidden if self._spec.recompute else sum(self._layers)
        # The last hidden states and their gradients stay until the backward pass ends.
        kept = tokens * (kept + 3 * hidden)
        gradients = max(round(_IN_BACKWARD * tokens * widest), model.largest_in_layers * self._itemsize)
        in_layer = gradients + (tokens * widest if self._spec.recompute else 0)
        in_head = self._logits(tokens, copies=2) + (0 if adds_in_place else model.head * self._itemsize)
        return Temporaries(kept + max(0, in_layer - in_head), in_head)

    def scoring(self, tokens: int, with_kl: bool) -> Temporaries:
        """Size a pass with no gradient, for log-probabilities or for a KL over the whole vocabulary."""
        copies = _COPIES_FOR_KL * FP32 // self._itemsize if with_kl else 1
        return Temporaries(tokens * max(self._layers), self._logits(tokens, copies))

    def sampling(self, tokens: int, rows: int) -> Temporaries:
        """Size an engine's step, which computes `tokens` and draws a token for each of its `rows`."""
        return Temporaries(tokens * max(self._layers), rows * self._model.vocabulary * _COPIES_TO_DRAW * FP32)

    def _logits(self, tokens: int, copies: int) -> int:
        every = tokens * self._model.vocabulary
        chunk = min(every, logits_at_once(self._spec.device))
        # On the plain path, transformers returns every token's logits, which are then picked and joined.
        whole = 3 * every if self._spec.tier == "plain" else 0
        return (whole + chunk * copies) * self._itemsize
