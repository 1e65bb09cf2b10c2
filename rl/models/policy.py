"""The policy: one way to build and run the model, for the engine, the learner and the teachers."""

import contextlib
import copy
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

from ninefold.core.errors import InputError
from ninefold.rl.models import qat
from ninefold.rl.models.flat import Layout
from ninefold.rl.models.forward.decoder import Decoder, is_hybrid
from ninefold.rl.models.forward.hf_model import HFModel
from ninefold.rl.models.forward.hybrid import HybridDecoder
from ninefold.rl.models.hardware import PRECISIONS, padded
from ninefold.rl.models.k3.configuration import K3MiniConfig
from ninefold.rl.models.k3.modeling import K3MiniForCausalLM
from ninefold.rl.models.kernels.softmax import log_softmax, target_logprobs
from ninefold.rl.models.packing import MicroBatch, TrainingSample, pack

Weights = Mapping[str, Tensor]
BUILDING = threading.RLock()
"""transformers changes torch's global settings while it builds a model."""
_LOGITS_AT_ONCE = 1 << 25

# Ninefold reads `k3_mini` with its own copy of the code. Saved folders carry another, for everyone else.
AutoConfig.register(K3MiniConfig.model_type, K3MiniConfig)
AutoModelForCausalLM.register(K3MiniConfig, K3MiniForCausalLM)
K3MiniConfig.register_for_auto_class()
K3MiniForCausalLM.register_for_auto_class("AutoModelForCausalLM")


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
    fast_path: bool = True
    share_prefixes: bool = True
    recompute: bool = False


def meta_model(config: Any, **options: Any) -> Any:
    """The model without its weights."""
    with BUILDING, torch.device("meta"):
        return AutoModelForCausalLM.from_config(copy.deepcopy(config), **options)


def saved_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The parameters, and the buffers that are saved with them. Those, such as routers' biases, get no gradient."""
    saved = model.state_dict().keys()
    return dict(model.named_parameters()) | {name: buffer for name, buffer in model.named_buffers() if name in saved}


def check_supported(config: Any, quantize: bool) -> None:
    if config.is_encoder_decoder or type(config) not in AutoModelForCausalLM._model_mapping:
        raise InputError(f"model: {config.model_type} is not a decoder-only language model")
    model = meta_model(config)
    if any(getattr(module, "is_causal", True) is False for module in model.modules()):
        raise InputError(f"model: {config.model_type} is not a decoder-only language model")
    if whole := [name for name, tensor in saved_tensors(model).items() if not tensor.is_floating_point()]:
        raise InputError(f"model: {config.model_type} saves {min(whole)}, and only floating-point weights are carried")
    if quantize:
        qat.quantized_weights(model)


class Policy:
    """A working copy of some master weights: quantised once when loaded, and held in the type of the products.

    The gradient with respect to this copy is the straight-through gradient of the masters.
    """

    def __init__(self, spec: PolicySpec, *, weightless: bool = False) -> None:
        self.spec = spec
        self.dtype, self.device = PRECISIONS[spec.precision], torch.device(spec.device)
        self.master_dtype = torch.promote_types(self.dtype, torch.float32)
        self.stamp = object()
        """Replaced whenever weights are loaded. `version` can repeat, since a resumed stage sets it."""
        model, fast = meta_model(spec.config), HybridDecoder if is_hybrid(spec.config) else Decoder
        with BUILDING:
            self.network: Decoder | HFModel = (
                fast(model, spec.quantize, self.device, spec.recompute)
                if spec.fast_path
                else HFModel(spec.config, spec.quantize, self.dtype, self.device)
            )
        self.layout = Layout(
            {name: weight.shape for name, weight in saved_tensors(model).items()}, self.network.block_of
        )
        self._quantized = qat.quantized_weights(model) if spec.quantize else {}
        self._bind(torch.empty(self.layout.size, dtype=self.dtype, device="meta" if weightless else self.device))
        self.version = 0

    def update_weights(self, flat: Tensor, version: int) -> None:
        """Run on another policy's `flat`, or its bytes. On the same device nothing is copied."""
        self._bind(flat.view(self.dtype).to(self.device))
        self.version = version

    def release(self) -> None:
        """Let go of the weights, until `adopt` or `load` brings others."""
        self._bind(torch.empty_like(self.flat, device="meta"))

    def _bind(self, flat: Tensor) -> None:
        self.flat, self.parameters = flat, self.layout.named(flat)
        self._leaves = {name: nn.Parameter(block) for name, block in self.layout.blocks(self.flat).items()}
        self.network.bind(self._leaves)

    def load(self, masters: Weights) -> None:
        if self.flat.is_meta:
            self._bind(torch.empty_like(self.flat, device=self.device))
        for name, parameter in self.parameters.items():
            parameter.copy_(self._rounded(name, masters[name]))
        self.version += 1
        self.stamp = object()

    def working(self, masters: Weights) -> dict[str, Tensor]:
        """What `load` would make of some masters, in blocks, with gradients that reach them."""
        return self.layout.joined({name: self._rounded(name, masters[name]).to(self.dtype) for name in masters})

    def _rounded(self, name: str, master: Tensor) -> Tensor:
        return qat.rounded(master.to(self.device), self._quantized[name]) if name in self._quantized else master

    @contextlib.contextmanager
    def draining(self, absorb: Callable[[str, Tensor], None]) -> Iterator[None]:
        """Backward passes hand over each block's gradient, and free it, as soon as it is made."""

        def drain(block: str, leaf: Tensor) -> None:
            gradient, leaf.grad = leaf.grad, None
            assert gradient is not None
            absorb(block, gradient)

        with contextlib.ExitStack() as hooks:
            for block, leaf in self._leaves.items():
                hooks.enter_context(leaf.register_post_accumulate_grad_hook(functools.partial(drain, block)))
            yield

    def packs(
        self, rows: Sequence[TrainingSample], *, replay: bool = False, whole: bool = False
    ) -> Iterator[MicroBatch]:
        """`replay` sends each token to the experts in its row's `routes`. `whole` makes one pack of them all."""
        share = self.spec.share_prefixes and self.spec.fast_path
        return pack(rows, sys.maxsize if whole else self.spec.micro_batch_tokens, share, replay, self.device)

    def chunks(self, batch: MicroBatch) -> list[slice]:
        """Slices of a pack's trained tokens, few enough that their logits are small."""
        count = len(batch.targets)
        size = padded(-(-count // (count * self.spec.vocabulary_size // _LOGITS_AT_ONCE + 1)))
        return [slice(start, start + size) for start in range(0, count, size)]

    def logits(self, features: Tensor) -> Tensor:
        count = len(features)
        return self.network.logits(nn.functional.pad(features, (0, 0, 0, padded(count) - count)))

    def score(self, features: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        """The log-probability of each target, and the entropy at its place."""
        logits, count = self.logits(features), len(targets)
        targets = nn.functional.pad(targets, (0, len(logits) - count))
        scale = self.network.logit_scale / temperature
        logprobs, entropies = target_logprobs(logits, targets, self.spec.vocabulary_size, scale)
        return logprobs[:count], entropies[:count]

    def distributions(self, features: Tensor) -> Tensor:
        """Log-probabilities [len(features), vocabulary]."""
        return log_softmax(self.logits(features)[: len(features)], self.spec.vocabulary_size, self.network.logit_scale)

    @torch.no_grad()
    def logprobs(self, rows: Sequence[TrainingSample], temperature: float) -> list[Tensor]:
        """For each row, the log-probabilities of its trained tokens."""
        results = [torch.zeros(0)] * len(rows)
        for batch in self.packs(rows):
            features = self.network.features(batch)
            flat = torch.cat([self.score(features[c], batch.targets[c], temperature)[0] for c in self.chunks(batch)])
            for index, values in zip(
                batch.members, flat.cpu().split([len(r.trained) for r in batch.rows]), strict=True
            ):
                results[index] = values
        return results
