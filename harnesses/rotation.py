"""The harnesses that training draws from, and those that are held out for evaluation."""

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
from ninefold.harnesses.harness import FORMS, NATIVE, Harness
from ninefold.harnesses.loading import load_harness
from ninefold.harnesses.modules import load_modules
from ninefold.harnesses.sampler import SAMPLED, HarnessSampler, SamplerConfig
from ninefold.harnesses.tools.toolbox import check_names

_SAMPLED_EXAMPLES = 4
_MAX_STYLE_COUNT = 1000
_Style = tuple[Any, Any]
"""A call format and an edit style."""


@dataclass
class HarnessConfig:
    """The harnesses (system prompt, tool names, call format, context management) to train and evaluate under."""

    train: list[str] = field(default_factory=lambda: [SAMPLED, NATIVE])
    """The harnesses that training draws from: `native` for the model's own chat format, presets, paths of YAML files,
    `plain`, or `sampled` for random ones."""
    weights: dict[str, float] = field(default_factory=dict)
    """How often each entry of `harness.train` is drawn, by its name. One that is not listed has weight 1."""
    held_out: list[str] = field(default_factory=lambda: [SAMPLED])
    """Harnesses for evaluation only, written as in `harness.train`. An empty list skips that evaluation."""
    rotate: bool = True
    """Draw a harness for each group of rollouts. If false, the seed draws one, and all training is under it."""
    forms: list[str] = setting(["terse"], choices=FORMS)
    """`terse`, `full` or both. The full form has a longer prompt, and may declare tools as JSON schemas."""
    sampler: SamplerConfig = field(default_factory=SamplerConfig)
    modules: dict[str, Any] = field(default_factory=dict)
    """Your own harness modules by name, each with a `_target_`, its arguments, and the `share` of harnesses with it."""


class Rotation:
    """Draws the harness for each group of rollouts, so that the policy learns the task and not one interface."""

    def __init__(self, config: HarnessConfig, toolsets: Sequence[tuple[Tool, ...]]) -> None:
        """`toolsets` has the tools of each environment in the run."""
        for key in ("train", "forms"):
            if not getattr(config, key):
                raise InputError(f"harness.{key}: needs at least one entry")
        self._config = config
        self._fixed: Harness | None = None
        self.modules, self._module_shares = load_modules(config.modules, "harness.modules")
        self.named: dict[str, list[Harness]] = {}
        """Each preset and file, by name, in each of the config's forms."""
        self._train_names = self._load(config.train, "harness.train")
        self._held_out_names = self._load(config.held_out, "harness.held_out")
        for name, weight in config.weights.items():
            # Experiments weigh these two, and a user may list other harnesses in their place.
            if name not in (*self._train_names, SAMPLED, NATIVE) or not 0 < weight < math.inf:
                choices = ", ".join(self._train_names)
                raise InputError(f"harness.weights.{name}: needs one of {choices}, and a weight above 0")

        train = self._named_harnesses(self._train_names)
        held_out = self._named_harnesses(self._held_out_names)
        self._sampler = HarnessSampler(
            config.sampler,
            toolsets,
            train_dialects={harness.tools.dialect for harness in train},
            held_out_dialects={harness.tools.dialect for harness in held_out},
        )
        self._style_counts = self._count_styles()
        variants = [_with_style(harness, style) for harness in train for style in self._style_counts]
        for harness in [*train, *held_out, *variants]:
            check_names(harness, toolsets)

    @property
    def holds_out(self) -> bool:
        """Whether there are any held-out harnesses."""
        return bool(self._config.held_out)

    def fix(self, harness: Harness) -> None:
        """Make every later draw for training return this harness."""
        self._fixed = harness
        self._style_counts = {_style_of(harness): 1}

    def draw(self, rng: random.Random, *, held_out: bool = False) -> Harness:
        """Draw a training harness by weight, or a held-out one uniformly. Each module is added with its own chance."""
        config = self._config
        if held_out:
            (name,) = rng.choices(self._held_out_names)
        elif self._fixed:
            return self._fixed
        else:
            weights = [config.weights.get(name, 1) for name in self._train_names]
            (name,) = rng.choices(self._train_names, weights)

        if name == SAMPLED:
            harness = self._sampler.draw(rng, rng.choice(config.forms), held_out=held_out)
        else:
            harness = rng.choice(self.named[name])
        modules = [module for module, share in self._module_shares.items() if rng.random() < share]
        return _with_modules(harness, modules)

    def variants(self, harness: Harness, rng: random.Random, most: int) -> list[Harness]:
        """Return the harness in up to `most` of training's styles, so that their lengths can be compared on one task.

        A style that training seldom draws is as rare here, since the model may not have learnt it.
        """
        styles = list(self._style_counts)
        drawn = rng.sample(styles, min(most, len(styles)), counts=self._style_counts.values())
        return [_with_style(harness, style) for style in drawn]

    def examples(self) -> list[Harness]:
        """Return every named harness and a few sampled ones, with all modules, for the checks before a run."""
        rng = seeds.stream("harness examples")
        forms = itertools.cycle(self._config.forms)
        harnesses = self._named_harnesses(list(self.named))
        for names, held_out in ((self._train_names, False), (self._held_out_names, True)):
            if SAMPLED in names:
                harnesses += [self._sampler.draw(rng, next(forms), held_out=held_out) for _ in range(_SAMPLED_EXAMPLES)]
        modules = [module for module, share in self._module_shares.items() if share]
        return [_with_modules(harness, modules) for harness in harnesses]

    def _load(self, references: list[str], key: str) -> list[str]:
        """Load the presets and files in the setting `key` into `named`, and return the name of every entry."""
        names = []
        for reference in references:
            if reference == SAMPLED:
                names.append(SAMPLED)
                continue
            by_form = load_harness(reference, key)
            harnesses = [by_form[form] for form in self._config.forms]
            name = harnesses[0].name
            if name in self.named or name == SAMPLED:
                raise InputError(f"{key}: the name {name} is taken, in harness.train or harness.held_out")
            self.named[name] = harnesses
            names.append(name)
        return names

    def _named_harnesses(self, names: list[str]) -> list[Harness]:
        return [harness for name in names if name != SAMPLED for harness in self.named[name]]

    def _count_styles(self) -> dict[_Style, int]:
        """Return how often training draws each style, as a whole multiple of how often it draws the rarest."""
        config = self._config
        weights: dict[_Style, float] = defaultdict(float)
        # `sampled` goes last. The order decides what a seed draws, so it must not depend on where that is listed.
        for name in sorted(self._train_names, key=lambda name: name == SAMPLED):
            if name == SAMPLED:
                styles = list(itertools.product(config.sampler.formats, config.sampler.edits))
            else:
                styles = [_style_of(harness) for harness in self.named[name]]
            for style in styles:
                weights[style] += config.weights.get(name, 1) / len(styles)
        unit = max(min(weights.values()), max(weights.values()) / _MAX_STYLE_COUNT)
        return {style: max(1, round(weight / unit)) for style, weight in weights.items()}


def _style_of(harness: Harness) -> _Style:
    return harness.format, harness.tools.edit


def _with_style(harness: Harness, style: _Style) -> Harness:
    call_format, edit = style
    return replace(harness, format=call_format, tools=replace(harness.tools, edit=edit))


def _with_modules(harness: Harness, modules: list[str]) -> Harness:
    if not modules:
        return harness
    return replace(harness, modules=tuple(dict.fromkeys([*harness.modules, *modules])))
