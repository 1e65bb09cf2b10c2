"""The policy: one way to build and run the model, for the engine, the learner and the teachers."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM
from transformers.initialization import no_init_weights

from ninefold.errors import InputError
from ninefold.rl.mx import fake_quantize
from ninefold.rl.policy import attention, qat
from ninefold.rl.policy.hardware import PRECISIONS, padded
from ninefold.rl.policy.packing import Pack, Row, pack

Weights = Mapping[str, Tensor]
DENSE_FAMILIES = ("llama", "qwen2", "qwen3")
MOE_FAMILIES = ("qwen3_moe", "granitemoe")


@dataclass(frozen=True)
class PolicySpec:
    config: Any
    """A transformers config."""
    vocabulary_size: int
    """The tokenizer's. Rows of the head beyond it are padding and are never scored."""
    quantize: bool
    precision: str = "fp32"
    device: str = "cpu"
    micro_batch_tokens: int = 4096


def check_supported(config: Any, quantize: bool) -> None:
    if config.model_type not in DENSE_FAMILIES + MOE_FAMILIES:
        raise InputError(f"model: {config.model_type} is not one of {', '.join(DENSE_FAMILIES + MOE_FAMILIES)}")
    if getattr(config, "sliding_window", None):
        raise InputError("model: sliding-window attention is not supported")
    if quantize:
        with torch.device("meta"):
            qat.quantized_weights(AutoModelForCausalLM.from_config(copy.deepcopy(config)))


class Policy:
    """A working copy of some master weights: quantised once when loaded, and held in the type of the products.

    The gradient with respect to this copy is the straight-through gradient of the masters.
    """

    def __init__(self, spec: PolicySpec) -> None:
        self.spec = spec
        self.dtype, self.device = PRECISIONS[spec.precision], torch.device(spec.device)
        self.version = 0
        options = {"experts_implementation": qat.EXPERTS} if spec.config.model_type in MOE_FAMILIES else {}
        with no_init_weights():
            model = AutoModelForCausalLM.from_config(
                copy.deepcopy(spec.config), dtype=self.dtype, attn_implementation=attention.NAME, **options
            )
        model.tie_weights()
        # Dropout would make the learner's probabilities differ from the engine's.
        self.model: Any = model.to(self.device).eval()
        self.parameters: dict[str, nn.Parameter] = dict(self.model.named_parameters())
        self._quantized = qat.quantized_weights(self.model) if spec.quantize else set()
        if spec.quantize:
            qat.quantize_activations(self.model)

    @torch.no_grad()
    def load(self, masters: Weights) -> None:
        for name, parameter in self.parameters.items():
            parameter.copy_(fake_quantize(masters[name], "mxfp4") if name in self._quantized else masters[name])
        self.version += 1

    @torch.no_grad()
    def to_bytes(self) -> Tensor:
        """The working copy as one flat uint8 tensor, for another policy of the same spec."""
        return torch.cat([parameter.flatten() for parameter in self.parameters.values()]).view(torch.uint8).cpu()

    @torch.no_grad()
    def load_bytes(self, flat: Tensor, version: int) -> None:
        parameters = list(self.parameters.values())
        for parameter, values in zip(
            parameters, flat.view(self.dtype).split([p.numel() for p in parameters]), strict=True
        ):
            parameter.copy_(values.view_as(parameter))
        self.version = version

    def distributions(
        self, tokens: Tensor, positions: Tensor, layout: attention.Layout, at: Tensor, temperature: float
    ) -> Tensor:
        """Log-probabilities [len(at), vocabulary] of the token that follows each node in `at`."""
        body = self.model.base_model(
            input_ids=tokens[None], position_ids=positions[None], use_cache=False, layout=layout
        )
        hidden = body.last_hidden_state.squeeze(0).index_select(
            0, nn.functional.pad(at, (0, padded(len(at)) - len(at)))
        )
        logits = self.model.lm_head(hidden)[: len(at), : self.spec.vocabulary_size]
        logits = logits.to(torch.promote_types(self.dtype, torch.float32))
        divisor = temperature * getattr(self.spec.config, "logits_scaling", 1.0)
        return (logits if divisor == 1 else logits / divisor).log_softmax(-1)

    def packs(self, rows: Sequence[Row]) -> Iterator[Pack]:
        return pack(rows, self.spec.micro_batch_tokens, self.dtype, self.device)

    def predict(self, batch: Pack, temperature: float) -> Tensor:
        """Log-probabilities [len(batch.predictors), vocabulary]."""
        return self.distributions(batch.tokens, batch.positions, batch, batch.predictors, temperature)

    @torch.no_grad()
    def logprobs(self, rows: Sequence[Row], temperature: float) -> list[Tensor]:
        """For each row, the log-probabilities of its trained tokens."""
        results = [torch.zeros(0)] * len(rows)
        for batch in self.packs(rows):
            flat = self.predict(batch, temperature)[batch.predicted_by, batch.targets].cpu()
            for row, values in zip(batch.rows, flat.split([len(rows[r].trained) for r in batch.rows]), strict=True):
                results[row] = values
        return results
