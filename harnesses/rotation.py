"""The harnesses that training draws from, and those kept for evaluation."""

import itertools
import math
import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ninefold.core import seeds
from ninefold.core.errors import InputError
from ninefold.core.settings import setting
from ninefold.envs.types import Tool
from ninefold.harnesses.harness import FORMS, Harness
from ninefold.harnesses.loading import load_harness
from ninefold.harnesses.modules import load_modules
from ninefold.harnesses.sampler import SAMPLED, HarnessSampler, SamplerConfig
from ninefold.harnesses.tools.toolbox import check_names

_SAMPLED_EXAMPLES = 4
_MOST_TO_ONE = 1000


@dataclass
class HarnessConfig:
    train: list[str] = field(default_factory=lambda: [SAMPLED])
    """Presets, YAML files, and `sampled`."""
    weights: dict[str, float] = field(default_factory=dict)
    """By name. One that is not named has 1."""
    held_out: list[str] = field(default_factory=lambda: [SAMPLED])
    """With none, nothing is evaluated under held-out harnesses."""
    rotate: bool = True
    """Otherwise the seed draws one harness, and all training is under it."""
    forms: list[str] = setting(["terse"], among=FORMS)
    sampler: SamplerConfig = field(default_factory=SamplerConfig)
    modules: dict[str, Any] = field(default_factory=dict)
    """A user's own, each with a `_target_`, its arguments, and the `share` of harnesses that get it."""


class Rotation:
    def __init__(self, config: HarnessConfig, toolsets: Sequence[tuple[Tool, ...]]) -> None:
        for key in ("train", "forms"):
            if not getattr(config, key):
                raise InputError(f"harness.{key}: needs at least one entry")
        self._config = config
        self._fixed: Harness | None = None
        self.modules, self._shares = load_modules(config.modules, "harness.modules")
        self.named: dict[str, list[Harness]] = {}
        """Each preset and file, in each form."""
        self._names = {False: self._load("train"), True: self._load("held_out")}
        for name, weight in config.weights.items():
            if name not in self._names[False] or not 0 < weight < math.inf:
                raise InputError(
                    f"harness.weights.{name}: needs one of {', '.join(self._names[False])}, and a weight above 0"
                )
        trained, reserved = (
            [h for name in self._names[side] for h in self.named.get(name, ())] for side in (False, True)
        )
        self._sampler = HarnessSampler(
            config.sampler, toolsets, *({h.tools.dialect for h in side} for side in (trained, reserved))
        )
        self._styles = self._count_styles()
        variants = (_restyled(harness, *style) for harness in trained for style in self._styles)
        for harness in itertools.chain(*self.named.values(), variants):
            check_names(harness, toolsets)

    @property
    def holds_out(self) -> bool:
        return bool(self._config.held_out)

    def fix(self, harness: Harness) -> None:
        """From now on, training draws only this."""
        self._fixed, self._styles = harness, {(harness.format, harness.tools.edit): 1}

    def draw(self, rng: random.Random, *, held_out: bool = False) -> Harness:
        if self._fixed and not held_out:
            return self._fixed
        names = self._names[held_out]
        (name,) = rng.choices(names, None if held_out else [self._config.weights.get(name, 1) for name in names])
        if name == SAMPLED:
            harness = self._sampler.draw(rng, rng.choice(self._config.forms), held_out=held_out)
        else:
            harness = rng.choice(self.named[name])
        return _with(harness, [name for name, share in self._shares.items() if rng.random() < share])

    def variants(self, harness: Harness, rng: random.Random, most: int) -> list[Harness]:
        """The harness in some of training's styles, so that their lengths can be compared on one task.

        A style that training seldom draws is as rare here, since the model may not have learnt it.
        """
        styles = rng.sample(list(self._styles), min(most, len(self._styles)), counts=self._styles.values())
        return [_restyled(harness, *style) for style in styles]

    def examples(self) -> list[Harness]:
        """Every named harness, and a few sampled ones."""
        rng, forms = seeds.stream("harness examples"), itertools.cycle(self._config.forms)
        sides = [held_out for held_out, names in self._names.items() if SAMPLED in names]
        drawn = [
            self._sampler.draw(rng, next(forms), held_out=side) for side in sides for _ in range(_SAMPLED_EXAMPLES)
        ]
        added = [name for name, share in self._shares.items() if share]
        return [_with(harness, added) for harness in itertools.chain(*self.named.values(), drawn)]

    def _count_styles(self) -> dict[tuple[Any, Any], int]:
        """How many times as often as the rarest, roughly, training draws each pair of call format and edit style."""
        config, shares = self._config, defaultdict[tuple[Any, Any], float](float)
        # The order decides what a seed draws, so it must not depend on where `sampled` is listed.
        for name in sorted(self._names[False], key=SAMPLED.__eq__):
            named: list[tuple[Any, Any]] = [(each.format, each.tools.edit) for each in self.named.get(name, ())]
            styles = named or list(itertools.product(config.sampler.formats, config.sampler.edits))
            for style in styles:
                shares[style] += config.weights.get(name, 1) / len(styles)
        least = max(min(shares.values()), max(shares.values()) / _MOST_TO_ONE)
        return {style: max(1, round(share / least)) for style, share in shares.items()}

    def _load(self, key: str) -> list[str]:
        names = []
        for reference in getattr(self._config, key):
            name = reference
            if reference != SAMPLED:
                loaded = load_harness(reference, f"harness.{key}")
                forms = [loaded[form] for form in self._config.forms]
                name = forms[0].name
                if name in self.named or name == SAMPLED:
                    raise InputError(f"harness.{key}: the name {name} is taken, in harness.train or harness.held_out")
                self.named[name] = forms
            names.append(name)
        return names


def _with(harness: Harness, modules: list[str]) -> Harness:
    return replace(harness, modules=tuple(dict.fromkeys([*harness.modules, *modules]))) if modules else harness


def _restyled(harness: Harness, format: Any, edit: Any) -> Harness:
    return replace(harness, format=format, tools=replace(harness.tools, edit=edit))
