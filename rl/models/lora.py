"""LoRA. peft lays adapters out, starts them and names their files; the policy runs on the merged weights.

Merging first is what lets QAT quantise the weight that will be served, and engines need know nothing of adapters.
"""

import functools
import shutil
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from transformers.pytorch_utils import Conv1D

from ninefold.core.errors import InputError
from ninefold.core.settings import setting
from ninefold.rl.models.policy import BUILD_LOCK, Weights, meta_model
from ninefold.rl.models.storage.base import StartingModel
from ninefold.rl.models.storage.sharding import own_rows
from ninefold.rl.models.vision.config import is_in_encoder

ADAPTER = "adapter_model.safetensors"


@dataclass
class LoraConfig:
    """Training low-rank adapters in place of the whole model."""

    rank: int = setting(0, at_least=0)
    """The adapters' rank. 0 trains every weight."""
    alpha: float = setting(16.0, above=0)
    """An adapter's product is scaled by alpha / rank."""


@dataclass(frozen=True, eq=False)
class Adapted(Mapping[str, Tensor]):
    """Base weights with an adapter. Each weight is merged when it is asked for."""

    base: Weights
    factors: Weights
    pairs: Mapping[str, tuple[str, str]]
    """For each adapted weight, the names of A and B."""
    rank: int
    scale: float

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.pairs:
            return self.base[name]
        a, b = (self.factors[factor] for factor in self.pairs[name])
        left, right = self._as_sides(name, a, self.scale * b)
        return (left @ right).add_(self.base[name].to(a.device))

    def __iter__(self) -> Iterator[str]:
        return iter(self.base)

    def __len__(self) -> int:
        return len(self.base)

    def __contains__(self, name: object) -> bool:
        return name in self.base

    def __bool__(self) -> bool:
        return True

    def sides(self, name: str) -> tuple[Tensor, Tensor]:
        """Return views of a weight's factors, such that the merged weight is `base + scale * left @ right`."""
        return self._as_sides(name, *(self.factors[factor] for factor in self.pairs[name]))

    def gradient_sides(self, name: str) -> tuple[Tensor, Tensor]:
        """Return the same views as `sides`, of the factors' `grad`."""
        a, b = (self.factors[factor].grad for factor in self.pairs[name])
        assert a is not None
        assert b is not None
        return self._as_sides(name, a, b)

    def for_rows(self, mesh: DeviceMesh | None) -> "Adapted":
        """Cut a whole adapter down to what this rank needs, to merge it with its own rows of the base."""
        if mesh is None:
            return self
        factors = dict(self.factors)
        for name, (a, b) in self.pairs.items():
            left, right = self.sides(name)
            if left.ndim == 3:
                factors[a] = own_rows(right, mesh).flatten(0, 1)
                factors[b] = own_rows(left, mesh).permute(1, 2, 0).flatten(1)
            elif _is_embedding(a):
                factors[a] = own_rows(left, mesh).T
            else:
                factors[b] = own_rows(left, mesh)
        return replace(self, factors=factors)

    def _as_sides(self, name: str, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """Undo peft's layouts for fused experts, embeddings and plain matrices."""
        if self.base[name].ndim == 3:
            return b.unflatten(1, (self.rank, -1)).permute(2, 0, 1), a.unflatten(0, (-1, self.rank))
        if _is_embedding(self.pairs[name][0]):
            return a.T, b.T
        return b, a


def trained_part(weights: Weights) -> Weights:
    """Return what a learner updates: the adapter's factors if there are any, or else every weight."""
    return weights.factors if isinstance(weights, Adapted) else weights


def read_adapter(folder: Path) -> Weights:
    """Read a saved adapter's factors alone."""
    return load_file(folder / ADAPTER)


class Lora:
    """Makes, loads and saves a run's adapters, which all share one copy of the base weights."""

    def __init__(self, config: LoraConfig, base: StartingModel, name: str, seed: int) -> None:
        import peft

        self._base = base
        model = meta_model(base.config)
        if any(isinstance(each, Conv1D) or getattr(each, "is_transposed", False) for each in model.modules()):
            raise InputError(
                f"lora.rank: {base.config.model_type} stores its weights transposed, which is not supported"
            )
        settings: Any = _targets(model) | {"r": config.rank, "lora_alpha": config.alpha}
        self._config = peft.LoraConfig(task_type="CAUSAL_LM", **settings)
        factors: dict[str, Tensor] = {}
        pairs: dict[str, tuple[str, str]] = {}
        with BUILD_LOCK, warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            for key, layer in peft.get_peft_model(model, self._config).named_modules():
                if isinstance(layer, peft.tuners.lora.LoraLayer):
                    own = _initial_factors(key, layer)
                    module = key.removeprefix("base_model.model.").replace(".base_layer", "")
                    pairs[f"{module}.{getattr(layer, 'parameter_name', 'weight')}"] = (min(own), max(own))
                    factors |= own
        self._config.base_model_name_or_path = name
        self._initial = Adapted({}, factors, pairs, config.rank, config.alpha / config.rank)

    @property
    def factors(self) -> Weights:
        """The adapter as it starts. Unlike `start`, this loads no model."""
        return self._initial.factors

    def start(self, mesh: DeviceMesh | None = None) -> Adapted:
        """Return the base weights with a new adapter. With a `mesh`, the base has only this rank's rows."""
        return replace(self._initial, base=self._whole_base if mesh is None else self._load_base(mesh))

    def load(self, folder: Path, mesh: DeviceMesh | None = None) -> Adapted:
        """Return the base weights with the adapter that `save` wrote."""
        return replace(self.start(mesh), factors=read_adapter(folder))

    def save(self, folder: Path, weights: Weights) -> None:
        """Write an adapter, as peft would."""
        self._base.renderer.tokenizer.save_pretrained(folder)
        self._config.save_pretrained(str(folder))
        save_file({name: factor.cpu() for name, factor in trained_part(weights).items()}, folder / ADAPTER)
        # safetensors writes a file that only its owner can read.
        shutil.copymode(folder / "adapter_config.json", folder / ADAPTER)

    @functools.cached_property
    def _whole_base(self) -> Weights:
        return self._load_base(None)

    def _load_base(self, mesh: DeviceMesh | None) -> Weights:
        """Return the base weights, in bf16 where that loses nothing."""
        weights = dict(self._base.load(mesh))
        for name, weight in weights.items():
            short = weight.bfloat16()
            if torch.equal(short.float(), weight):
                weights[name] = short
            elif mesh is not None:
                # A view of some rows would keep them all alive.
                weights[name] = weight.clone()
        return weights


def _is_embedding(factor: str) -> bool:
    return "lora_embedding" in factor


def _targets(model: nn.Module) -> dict[str, Any]:
    """What peft is to adapt: every matrix but the routers and the encoder's. New markers need the embeddings."""
    module_types = {key: type(module) for key, module in model.named_modules()}
    modules = []
    experts = []
    for key, weight in model.named_parameters():
        if is_in_encoder(key):
            continue
        module = key.removesuffix(".weight")
        is_router = ".gate." in key or ".router." in key
        if (
            weight.ndim == 2
            and not is_router
            and issubclass(module_types.get(module, object), nn.Linear | nn.Embedding)
        ):
            modules.append(module)
        elif weight.ndim == 3 and ".experts." in key:
            experts.append(key)
    return {"target_modules": modules, "target_parameters": experts or None}


def _initial_factors(key: str, layer: Any) -> dict[str, Tensor]:
    """Initialise a layer's factors, and return them under the names that they have in peft's files."""
    for holder in (layer.lora_A, layer.lora_B, layer.lora_embedding_A, layer.lora_embedding_B):
        holder.to_empty(device="cpu")
    layer.reset_lora_parameters("default", init_lora_weights=True)
    own = {name: factor for name, factor in layer.named_parameters() if name.startswith("lora_")}
    return {f"{key}.{name.replace('.default', '')}": factor.detach().float() for name, factor in own.items()}
