"""LoRA. peft lays adapters out, starts them and names their files; the policy runs on the merged weights.

Merging first is what lets QAT quantise the weight that will be served, and leaves engines none the wiser.
"""

import functools
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ninefold.core.errors import InputError
from ninefold.core.settings import setting
from ninefold.rl.models.base import StartingModel
from ninefold.rl.models.policy import BUILDING, Weights, meta_model

ADAPTER = "adapter_model.safetensors"


@dataclass
class LoraConfig:
    rank: int = setting(0, least=0)
    """0 trains every weight."""
    alpha: float = setting(16.0, above=0)


@dataclass(frozen=True, eq=False)
class Adapted(Mapping[str, Tensor]):
    """Weights that are merged as each is asked for."""

    base: Weights
    factors: Weights
    pairs: Mapping[str, tuple[str, str]]
    """For each adapted weight, the names of A and B."""
    scale: float

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.pairs:
            return self.base[name]
        delta = self._delta(name, *(self.factors[factor] for factor in self.pairs[name]))
        return delta + self.base[name].to(delta.device)

    def __iter__(self) -> Iterator[str]:
        return iter(self.base)

    def __len__(self) -> int:
        return len(self.base)

    def __contains__(self, name: object) -> bool:
        return name in self.base

    def __bool__(self) -> bool:
        return True

    def absorb(self, name: str, gradient: Tensor) -> None:
        """Add to the factors' `grad` what follows from a merged weight's gradient."""
        if factors := [self.factors[factor] for factor in self.pairs.get(name, ())]:
            with torch.enable_grad():
                leaves = [factor.detach().requires_grad_() for factor in factors]
                slopes = torch.autograd.grad(self._delta(name, *leaves), leaves, gradient.to(leaves[0].dtype))
            for factor, slope in zip(factors, slopes, strict=True):
                factor.grad += slope  # type: ignore[operator]

    def _delta(self, name: str, a: Tensor, b: Tensor) -> Tensor:
        """In peft's layouts, for fused experts, a lookup table and a plain matrix."""
        if len(shape := self.base[name].shape) == 3:
            return (self.scale * b).unflatten(1, (-1, shape[0])).permute(2, 0, 1) @ a.unflatten(0, (shape[0], -1))
        return a.T @ (self.scale * b).T if "lora_embedding" in self.pairs[name][0] else (self.scale * b) @ a


def trained_part(weights: Weights) -> Weights:
    return weights.factors if isinstance(weights, Adapted) else weights


def with_trained(weights: Weights, trained: Weights) -> Weights:
    return replace(weights, factors=trained) if isinstance(weights, Adapted) else trained


class Lora:
    """Every adapter of a run, over one copy of the base weights."""

    def __init__(self, config: LoraConfig, base: StartingModel, name: str, seed: int) -> None:
        import peft

        model, self._base = meta_model(base.config), base
        if any(isinstance(each, Conv1D) or getattr(each, "is_transposed", False) for each in model.modules()):
            raise InputError(
                f"lora.rank: {base.config.model_type} stores its weights transposed, which is not supported"
            )
        # The tables are adapted too, or the policy could never learn to write a new marker.
        kinds = {key: type(module) for key, module in model.named_modules()}
        matrices = [key for key, weight in model.named_parameters() if weight.ndim == 2]
        modules = [key.removesuffix(".weight") for key in matrices if ".gate." not in key and ".router." not in key]
        modules = [key for key in modules if issubclass(kinds.get(key, object), nn.Linear | nn.Embedding)]
        experts = [key for key, weight in model.named_parameters() if weight.ndim == 3 and ".experts." in key]
        settings: Any = {"target_modules": modules, "target_parameters": experts or None, "lora_alpha": config.alpha}
        self._config = peft.LoraConfig(r=config.rank, task_type="CAUSAL_LM", **settings)
        factors, pairs = dict[str, Tensor](), dict[str, tuple[str, str]]()
        with BUILDING, warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            for key, layer in peft.get_peft_model(model, self._config).named_modules():
                if isinstance(layer, peft.tuners.lora.LoraLayer):
                    own = _started(key, layer)
                    weight = key.removeprefix("base_model.model.").replace(".base_layer", "")
                    pairs[f"{weight}.{getattr(layer, 'parameter_name', 'weight')}"] = min(own), max(own)
                    factors |= own
        self._config.base_model_name_or_path = name
        self._blank = Adapted({}, factors, pairs, config.alpha / config.rank)

    @property
    def factors(self) -> Weights:
        """The adapter as it starts. Unlike `start`, this loads no model."""
        return self._blank.factors

    def start(self) -> Adapted:
        return replace(self._blank, base=self._weights)

    def load(self, folder: Path) -> Adapted:
        return replace(self.start(), factors=load_file(folder / ADAPTER))

    def save(self, folder: Path, weights: Weights) -> None:
        self._base.renderer.tokenizer.save_pretrained(folder)
        self._config.save_pretrained(str(folder))
        save_file({name: factor.cpu() for name, factor in trained_part(weights).items()}, folder / ADAPTER)

    @functools.cached_property
    def _weights(self) -> Weights:
        """In bf16 where that loses nothing."""
        weights = dict(self._base.weights())
        for name, weight in weights.items():
            weights[name] = short if torch.equal((short := weight.bfloat16()).float(), weight) else weight
        return weights


def _started(key: str, layer: Any) -> dict[str, Tensor]:
    """The layer's new factors, under the names that they have in peft's files."""
    for holder in (layer.lora_A, layer.lora_B, layer.lora_embedding_A, layer.lora_embedding_B):
        holder.to_empty(device="cpu")
    layer.reset_lora_parameters("default", init_lora_weights=True)
    own = {name: factor for name, factor in layer.named_parameters() if name.startswith("lora_")}
    return {f"{key}.{name.replace('.default', '')}": factor.detach().float() for name, factor in own.items()}
