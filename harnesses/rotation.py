"""The harnesses that training draws from, and those that are held out for evaluation."""

import itertools
import math
import random
from collections import defaultdict
from collections.abc import Collection, Sequence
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
    `plain`, `sampled` for random ones, or the real agents `mini_swe_agent` and `codex_cli`."""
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

    def __init__(
        self,
        config: HarnessConfig,
        toolsets: Sequence[tuple[Tool, ...]],
        workspaces: Collection[str] = (),
        own_agents: Collection[str] = (),
    ) -> None:
        """`toolsets` has the tools of each environment in the run.

        `workspaces` names the environments that a program can work in, and `own_agents` those that need no harness.
        """
        for key in ("train", "forms"):
            if not getattr(config, key):
                raise InputError(f"harness.{key}: needs at least one entry")
        self._config = config
        self._workspaces = workspaces
        self._own_agents = own_agents
        self._native = load_harness(NATIVE, "harness")[config.forms[0]]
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

        train = self._named_harnesses(self._simulated(self._train_names))
        held_out = self._named_harnesses(self._simulated(self._held_out_names))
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

    @property
    def programs(self) -> list[Harness]:
        """The harnesses that run a program, of training and held out."""
        return [harness for harness, *_ in self.named.values() if harness.program]

    def check_programs(self, envs: Collection[str]) -> None:
        """Raise InputError if no environment of the run suits a program, or one of them has no harness."""
        if self.programs and not self._workspaces:
            raise InputError(
                f"harness: {self.programs[0].name} runs a program, which needs tasks that are a workspace and have no "
                "other tools, such as those of repository or harbor. This run has none"
            )
        others = self._without_workspace(envs)
        for key, names in (("train", self._train_names), ("held_out", self._held_out_names)):
            if names and others and not self._simulated(names):
                raise InputError(
                    f"harness.{key}: has only programs, and {others[0]} tasks are not a workspace that one can work "
                    "in. Add a harness for them, such as native or sampled"
                )

    def fix(self, harness: Harness) -> None:
        """Make every later draw for training return this harness."""
        self._fixed = harness
        self._style_counts = {} if harness.program else {_style_of(harness): 1}

    def draw_for_all(self, rng: random.Random, envs: Collection[str]) -> Harness:
        """Draw a training harness that suits every one of these environments."""
        names = self._train_names
        return self._draw_among(self._simulated(names) if self._without_workspace(envs) else names, rng)

    def draw(self, rng: random.Random, env: str | None = None, *, held_out: bool = False) -> Harness:
        """Draw a harness for a task of `env`: one of training's by weight, or a held-out one uniformly.

        With no `env`, a script or a teacher writes the turns, and no program can act. `native` then stands in for one,
        since that is the format which the program is served in.
        """
        if env in self._own_agents:
            return self._native
        names = self._held_out_names if held_out else self._train_names
        if env is not None and env not in self._workspaces:
            names = self._simulated(names)
        harness = self._fixed if self._fixed and not held_out else self._draw_among(names, rng, held_out=held_out)
        return self._native if harness.program and env is None else harness

    def for_gateway(self, env: str) -> list[Harness]:
        """Return every harness under which an outside agent may play a task of `env`."""
        if env in self._own_agents:
            return [self._native]
        return self.programs if env in self._workspaces else []

    def for_budgets(self, rng: random.Random, env: str, most: int) -> list[list[Harness]]:
        """Return sets of harnesses, under each of which a task's budget is measured.

        The simulated harnesses share a budget, and are one set of `variants`. Each program has a budget of its own.
        """
        if env in self._own_agents:
            return [[self._native]]
        if self._fixed and self._fixed.program:
            return [[self._fixed]]
        sets = []
        if self._style_counts:
            harness = self._fixed or self._draw_among(self._simulated(self._train_names), rng)
            sets.append(self.variants(harness, rng, most))
        if env in self._workspaces and not self._fixed:
            sets += [[program] for program in self.programs if program.name in self._train_names]
        return sets

    def variants(self, harness: Harness, rng: random.Random, most: int) -> list[Harness]:
        """Return the harness in up to `most` of training's styles, so that their lengths can be compared on one task.

        A style that training seldom draws is as rare here, since the model may not have learnt it.
        """
        styles = list(self._style_counts)
        drawn = rng.sample(styles, min(most, len(styles)), counts=self._style_counts.values())
        return [_with_style(harness, style) for style in drawn]

    def examples(self) -> list[Harness]:
        """Return every named harness and a few sampled ones, with all modules, for the checks before a run.

        A solver plays under these, so `native` stands in for the programs.
        """
        rng = seeds.stream("harness examples")
        forms = itertools.cycle(self._config.forms)
        harnesses = self._named_harnesses(self._simulated(list(self.named)))
        if self.programs and NATIVE not in self.named:
            harnesses.append(self._native)
        for names, held_out in ((self._train_names, False), (self._held_out_names, True)):
            if SAMPLED in names:
                harnesses += [self._sampler.draw(rng, next(forms), held_out=held_out) for _ in range(_SAMPLED_EXAMPLES)]
        modules = [module for module, share in self._module_shares.items() if share]
        return [_with_modules(harness, modules) for harness in harnesses]

    def _draw_among(self, names: list[str], rng: random.Random, *, held_out: bool = False) -> Harness:
        """Draw one of these entries. Each module is added with its own chance."""
        config = self._config
        weights = None if held_out else [config.weights.get(name, 1) for name in names]
        (name,) = rng.choices(names, weights)
        if name == SAMPLED:
            harness = self._sampler.draw(rng, rng.choice(config.forms), held_out=held_out)
        else:
            harness = rng.choice(self.named[name])
        modules = [module for module, share in self._module_shares.items() if rng.random() < share]
        return harness if harness.program else _with_modules(harness, modules)

    def _simulated(self, names: list[str]) -> list[str]:
        return [name for name in names if name == SAMPLED or not self.named[name][0].program]

    def _without_workspace(self, envs: Collection[str]) -> list[str]:
        """Return the environments that need a simulated harness."""
        return [env for env in envs if env not in self._workspaces and env not in self._own_agents]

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
        for name in sorted(self._simulated(self._train_names), key=lambda name: name == SAMPLED):
            if name == SAMPLED:
                styles = list(itertools.product(config.sampler.formats, config.sampler.edits))
            else:
                styles = [_style_of(harness) for harness in self.named[name]]
            for style in styles:
                weights[style] += config.weights.get(name, 1) / len(styles)
        if not weights:
            return {}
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
