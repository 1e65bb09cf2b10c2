"""The policy: one way to build and run the model, for the engine, the learner and the teachers."""

import contextlib
import copy
import functools
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from ninefold.core.errors import InputError
from ninefold.rl.models import qat
from ninefold.rl.models.families.registry import family_of, why_not_fused
from ninefold.rl.models.flat import FlatLayout
from ninefold.rl.models.forward.decoder import Decoder
from ninefold.rl.models.forward.hf_model import HFModel
from ninefold.rl.models.forward.hf_tree_model import HFTreeModel
from ninefold.rl.models.forward.parity_check import why_no_tree
from ninefold.rl.models.hardware import PRECISIONS, needs_padding, pad_rows, padded_size
from ninefold.rl.models.kernels.softmax import log_softmax
from ninefold.rl.models.packing import MicroBatch, TrainingSample, pack
from ninefold.rl.models.predictions import NO_SCORES, Predictions, TokenScores
from ninefold.rl.models.vision.config import MODULE, is_in_encoder
from ninefold.rl.models.vision.encoder import PictureEncoder
from ninefold.rl.models.vision.pretrained import WHOLE, tower_module

Weights = Mapping[str, Tensor]
Tier = Literal["fused", "general", "plain"]
"""Which forward pass runs. `ninefold.rl.models.forward` describes them."""
BUILD_LOCK = threading.RLock()
"""Held while transformers builds a model, since it changes torch's global settings meanwhile."""
_LOGITS_AT_ONCE = 1 << 25
_LOGITS_AT_ONCE_ON_A_GPU = 1 << 27
"""Each chunk reads the whole head and writes its whole gradient, which on a GPU only many tokens make up for."""


@dataclass(frozen=True)
class PolicySpec:
    """All that a process needs to build a policy, but its weights."""

    config: Any
    """A transformers config."""
    vocabulary_size: int
    """The tokenizer's. Rows of the LM head beyond it are padding and are never scored."""
    quantize: bool
    precision: str = "fp32"
    device: str = "cpu"
    micro_batch_tokens: int = 4096
    fast_path: bool = True
    """Whether to run over token trees if the model can. `tier` says what does run."""
    share_prefixes: bool = True
    recompute: bool = False
    max_context: int | None = None
    """The longest context that will be used, which bounds a micro-batch. With None, the model's own."""
    weights_only: bool = False
    """Whether `quantize` leaves activations unrounded, as an engine that cannot round them does."""
    frozen_encoder: bool = False
    """Whether training leaves the encoder of pictures as it is."""

    def trained(self, weights: Weights) -> Weights:
        """Return those of some weights that an optimiser may change."""
        return {name: weight for name, weight in weights.items() if not (self.frozen_encoder and is_in_encoder(name))}

    @functools.cached_property
    def tier(self) -> Tier:
        """The fastest forward pass that is right for this model. It is pickled with the spec, once it is known."""
        if not self.fast_path or self.why_plain():
            return "plain"
        return "general" if why_not_fused(self.config) else "fused"

    @property
    def adds_gradients_in_place(self) -> bool:
        """Whether a linear layer can add its weight's gradient straight to the step's total, which is never in bf16."""
        return self.tier == "fused" and PRECISIONS[self.precision] != torch.bfloat16

    def why_plain(self) -> str | None:
        """Return why the model cannot run over token trees, or None if it can."""
        if not why_not_fused(self.config):
            return None
        with BUILD_LOCK:
            return why_no_tree(self.config)


def meta_model(config: Any, **options: Any) -> Any:
    """Build the transformers model on the meta device, so without its weights."""
    with BUILD_LOCK, torch.device("meta"):
        model = AutoModelForCausalLM.from_config(copy.deepcopy(config), **options)
        if hasattr(config, WHOLE):
            model.add_module(MODULE, tower_module(config))
        return model


def saved_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the parameters, and the buffers that are saved with them, such as routers' biases."""
    saved = model.state_dict().keys()
    buffers = {name: buffer for name, buffer in model.named_buffers() if name in saved}
    return dict(model.named_parameters()) | buffers


def check_supported(config: Any, quantize: bool) -> None:
    """Raise InputError if a model cannot be trained on any tier."""
    if config.is_encoder_decoder or type(config) not in AutoModelForCausalLM._model_mapping:
        raise InputError(f"model: {config.model_type} is not a decoder-only language model")
    model = meta_model(config)
    modules = (module for name, module in model.named_modules() if not is_in_encoder(name))
    if any(getattr(module, "is_causal", True) is False for module in modules):
        raise InputError(f"model: {config.model_type} is not a decoder-only language model")
    integers = [name for name, tensor in saved_tensors(model).items() if not tensor.is_floating_point()]
    if integers:
        raise InputError(
            f"model: {config.model_type} saves {min(integers)}, and only floating-point weights are carried"
        )
    if quantize:
        qat.quantized_weights(model)


def logits_at_once(device: str) -> int:
    """Return about how many logits the learner holds at a time, on this kind of device."""
    return _LOGITS_AT_ONCE if device == "cpu" else _LOGITS_AT_ONCE_ON_A_GPU


class Policy:
    """A model that runs on a working copy of some master weights: quantised once when loaded, and in the compute dtype.

    The gradient with respect to this copy is the straight-through gradient of the masters.
    """

    def __init__(self, spec: PolicySpec, *, weightless: bool = False) -> None:
        """With `weightless`, no memory is taken until `load` or `update_weights`."""
        self.spec = spec
        self.dtype = PRECISIONS[spec.precision]
        self.device = torch.device(spec.device)
        self.master_dtype = torch.promote_types(self.dtype, torch.float32)
        self.version = 0
        model = meta_model(spec.config)
        with BUILD_LOCK:
            self.encoder = PictureEncoder(spec.config, self.device, spec.frozen_encoder)
            self.network = self._build_network(model)
        shapes = {name: weight.shape for name, weight in saved_tensors(model).items()}
        self.layout = FlatLayout(shapes, self.network.block_of)
        self._quantized = qat.quantized_weights(model) if spec.quantize else {}
        self._bind(torch.empty(self.layout.size, dtype=self.dtype, device="meta" if weightless else self.device))

    def _build_network(self, model: Any) -> Decoder | HFModel:
        spec = self.spec
        rounds_activations = spec.quantize and not spec.weights_only
        if spec.tier == "plain":
            return HFModel(spec.config, rounds_activations, self.dtype, self.device, self.encoder)
        if spec.tier == "general":
            return HFTreeModel(spec.config, rounds_activations, self.dtype, self.device, self.encoder)
        family = family_of(spec.config)
        assert family.decoder
        return family.decoder(model, rounds_activations, self.device, self.encoder, spec.recompute, family.router)

    def allocate(self) -> Tensor:
        """Return `flat`, after taking memory for it if it has none."""
        if self.flat.is_meta:
            self._bind(torch.empty_like(self.flat, device=self.device))
        return self.flat

    def load(self, masters: Weights) -> None:
        """Make the working copy from master weights, and count up `version`."""
        self.allocate()
        for name, parameter in self.parameters.items():
            # Where the masters are the working copy itself, PyTorch copies nothing.
            parameter.copy_(self.quantize(name, masters[name]))
        self.encoder.forget()
        self.version += 1

    def update_weights(self, flat: Tensor, version: int) -> None:
        """Run on another policy's `flat`, or its bytes. A CPU runs on them in place, and a GPU overwrites its own."""
        flat = flat.view(self.dtype)
        if self.device.type == "cpu":
            self._bind(flat.cpu())
        else:
            self.allocate().copy_(flat)
            self.encoder.forget()
        self.version = version

    def release(self) -> None:
        """Let go of the weights, until `update_weights` or `load` brings others."""
        self._bind(torch.empty_like(self.flat, device="meta"))

    def free_cached_memory(self) -> None:
        """On a GPU, hand back the blocks that PyTorch has cached, so that another process can have them."""
        if self.device.type != "cpu":
            torch.cuda.empty_cache()

    def is_quantized(self, name: str) -> bool:
        """Tell whether the working copy rounds this weight."""
        return name in self._quantized

    def quantize(self, name: str, master: Tensor) -> Tensor:
        """Return a master weight, or some of its rows, rounded if the working copy rounds it."""
        if name not in self._quantized:
            return master
        return qat.quantize_weight(master.to(self.device), self._quantized[name])

    @contextlib.contextmanager
    def running_on(self, blocks: Mapping[str, Tensor]) -> Iterator[None]:
        """Within this, the forward pass runs on these tensors, in place of the blocks of `flat`."""
        self._bind_network(blocks)
        try:
            yield
        finally:
            self._bind_network(self.blocks)

    def _bind(self, flat: Tensor) -> None:
        self.flat = flat
        self.parameters = self.layout.named(flat)
        self.blocks: Weights = {name: nn.Parameter(block) for name, block in self.layout.blocks(flat).items()}
        self._bind_network(self.blocks)

    def _bind_network(self, blocks: Mapping[str, Tensor]) -> None:
        # While another thread builds a model, transformers does not tie weights.
        with BUILD_LOCK:
            self.network.bind(blocks)
            self.encoder.bind(blocks)

    def micro_batches(
        self, samples: Sequence[TrainingSample], *, replay: bool = False, whole: bool = False
    ) -> Iterator[MicroBatch]:
        """Pack samples into micro-batches, or with `whole` into one.

        `replay` sends each token to the experts in its sample's `routes`.
        """
        share = self.spec.share_prefixes and self.spec.tier != "plain"
        max_tokens = sys.maxsize if whole else self.spec.micro_batch_tokens
        pad = needs_padding(self.device, self.dtype)
        return pack(samples, max_tokens, share, replay, self.device, self.spec.max_context, pad)

    def chunks(self, batch: MicroBatch) -> list[slice]:
        """Cut a micro-batch's trained tokens into slices whose logits take little memory."""
        tokens = len(batch.targets)
        count = tokens * self.spec.vocabulary_size // logits_at_once(self.device.type) + 1
        size = padded_size(-(-tokens // count))
        return [slice(start, start + size) for start in range(0, tokens, size)]

    def logits(self, features: Tensor) -> Tensor:
        """Apply the LM head. The result may have rows of padding at its end."""
        return self.network.logits(pad_rows(features))

    def predict(self, features: Tensor, targets: Tensor, temperature: float) -> Predictions:
        """Apply the LM head at positions that each have a target token."""
        scale = self.network.logit_scale / temperature
        return Predictions(self.logits(features), targets, self.spec.vocabulary_size, scale)

    def distributions(self, features: Tensor) -> Tensor:
        """Return log-probabilities [len(features), vocabulary]."""
        return log_softmax(self.logits(features)[: len(features)], self.spec.vocabulary_size, self.network.logit_scale)

    def logprobs(self, samples: Sequence[TrainingSample], temperature: float) -> list[Tensor]:
        """Return, for each sample, the log-probabilities of its trained tokens."""
        return [scores.logprobs for scores in self.scores(samples, temperature)]

    @torch.no_grad()
    def scores(
        self, samples: Sequence[TrainingSample], temperature: float, top_k: int = 0, replay: bool = False
    ) -> list[TokenScores]:
        """Return, for each sample, the scores of its trained tokens."""
        by_index: dict[int, TokenScores] = {}
        for batch in self.micro_batches(samples, replay=replay):
            by_index |= self.batch_scores(batch, temperature, top_k)
        return [by_index.get(index, NO_SCORES) for index in range(len(samples))]

    def batch_scores(self, batch: MicroBatch, temperature: float, top_k: int) -> dict[int, TokenScores]:
        """Return the scores of each sample's trained tokens, by the sample's index before packing."""
        features = self.network.features(batch)
        chunks = [
            self.predict(features[chunk], batch.targets[chunk], temperature).scores(top_k)
            for chunk in self.chunks(batch)
        ]
        lengths = [len(sample.trained) for sample in batch.samples]
        fields = [torch.cat(parts).cpu().split(lengths) for parts in zip(*chunks, strict=True)]
        return {index: TokenScores(*own) for index, *own in zip(batch.indices, *fields, strict=True)}
