import contextlib
import itertools
import random
from collections import Counter
from dataclasses import asdict

import pytest
from pydantic import TypeAdapter

from ninefold.core.errors import InputError
from ninefold.envs.agents.scenarios.family import DEPARTMENTS
from ninefold.envs.catalog import FAMILIES
from ninefold.harnesses.demonstrations import HABITS, Demonstrator, draw_demonstration_specs
from ninefold.harnesses.harness import FORMS, Harness
from ninefold.harnesses.loading import PRESETS, load_harness
from ninefold.harnesses.rotation import HarnessConfig, Rotation
from ninefold.harnesses.sampler import SamplerConfig
from ninefold.harnesses.tokens.scratch_tokenizer import byte_renderer
from ninefold.harnesses.tools.toolbox import toolbox
from ninefold.rl.rollout.worker import run_episodes
from support.episodes import ScriptedEngine, make_rollout
from support.runs import compose, renderer, smoke_plan
from support.tasks import GENERATED, TINY, make_task, require


def tools_of(env):
    with contextlib.closing(FAMILIES[env].open(make_task(env))) as opened:
        return opened.tools


def rotation(**settings):
    return Rotation(HarnessConfig(**settings), list(map(tools_of, TINY)))


@pytest.fixture(scope="module")
def harnesses():
    rng, sampled = random.Random(0), rotation(forms=list(FORMS))
    presets = [load_harness(name, "")[form] for name in PRESETS for form in FORMS]
    return presets + [sampled.draw(rng) for _ in range(200)]


def test_sampled_harnesses_are_valid_and_all_different(harnesses):
    assert len(PRESETS) == 5
    assert len(set(harnesses)) == 210
    assert len({harness.style for harness in harnesses}) == 16
    reader = TypeAdapter(Harness)
    assert all(reader.validate_python(asdict(harness)) == harness for harness in harnesses)


@pytest.mark.parametrize("env", GENERATED)
def test_the_solver_passes_under_every_harness_and_an_idle_agent_under_none(harnesses, env, thorough):
    require(env)
    # A token is a byte here, and a department's opening takes up to 8,500 with its tools declared in JSON.
    rng, family, window = random.Random(0), FAMILIES[env], 16_000 if env in DEPARTMENTS else 12_000
    for seed, harness in enumerate(harnesses[:14:2] if env not in TINY and not thorough else harnesses):
        # A browser and a compiler take seconds over each new task.
        level, seed = (1, 0) if env in ("web", "kernel") else (rng.randint(1, min(7, family.max_level)), seed)
        # Five days need compaction, and have a test of their own.
        level = min(level, 3) if env in DEPARTMENTS else level
        task, habits = make_task(env, level, seed), rng.sample(HABITS, rng.randrange(5))
        # It raises unless the verifier passes it.
        assert Demonstrator(byte_renderer(), window).demonstrate(family, task, harness, "Go.", 1.0, habits)
        idle = make_rollout(task, harness, max_context=window)
        run_episodes([idle], ScriptedEngine(renderer().turn(("Done.",))), FAMILIES, renderer())
        assert (idle.stop, idle.score) == ("finished", 0)


def test_draws_follow_the_weights_and_the_seed():
    mixed = rotation(train=["codex", "hermes", "sampled"], weights={"codex": 6, "sampled": 3}, held_out=["openclaw"])
    first, again = ([mixed.draw(rng) for _ in range(2000)] for rng in (random.Random(0), random.Random(0)))
    assert first == again
    counts = Counter(harness.name.partition("-")[0] for harness in first)
    assert counts == pytest.approx({"codex": 1200, "sampled": 600, "hermes": 200}, abs=60)
    assert mixed.draw(random.Random(0), held_out=True).name == "openclaw"


def test_held_out_harnesses_are_new_combinations_of_known_tokens():
    rng, own = random.Random(0), smoke_plan().rotation
    seen, held_out = ([own.draw(rng, held_out=flag) for _ in range(3000)] for flag in (False, True))
    relay, repair = tools_of("relay"), tools_of("repair")
    parts = [lambda h: h.prompt, lambda h: toolbox(h, relay).signatures, lambda h: toolbox(h, repair).signatures]
    for part in parts:
        known, new = set(map(part, seen)), set(map(part, held_out))
        assert not known & new
        tokens = [{token for text in texts for token in renderer().turn((f"{text}\n\n",))} for texts in (known, new)]
        assert tokens[1] <= tokens[0]


def test_no_held_out_naming_occurs_in_training_in_any_file_style():
    rng, own, tools = random.Random(0), rotation(held_out=["sampled", "openclaw"]), tools_of("repair")
    seen, held_out = ([own.draw(rng, held_out=flag) for _ in range(3000)] for flag in (False, True))
    assert not {toolbox(h, tools).signatures for h in seen} & {toolbox(h, tools).signatures for h in held_out}
    assert not {h.tools.dialect for h in seen} & {h.tools.dialect for h in held_out}


@pytest.mark.parametrize(("weight", "share"), [(1, 0.5), (9, 0.9), (1e300, 1)])
def test_budgets_are_measured_in_a_style_as_often_as_training_draws_it(weight, share):
    sampler = SamplerConfig(formats=["xtml"], edits=["exact"])
    own, rng = rotation(train=["codex", "sampled"], weights={"sampled": weight}, sampler=sampler), random.Random(0)
    formats = [variant.format for _ in range(500) for variant in own.variants(own.draw(rng), rng, 2)]
    assert formats.count("xtml") / len(formats) == pytest.approx(share, abs=0.03)


def test_small_rotates_over_the_terse_presets_and_sampled_harnesses():
    config = compose(experiment="small").harness
    assert (set(config.train), config.forms) == ({*PRESETS, "sampled"}, ["terse"])


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"train": []}, "harness.train"),
        ({"train": ["codex"], "held_out": ["codex"]}, "harness.held_out: the name codex is taken"),
        ({"weights": {"codex": 1}}, "harness.weights.codex"),
        ({"weights": {"sampled": float("nan")}}, "harness.weights.sampled"),
    ],
)
def test_a_bad_rotation_names_its_key(settings, named):
    with pytest.raises(InputError, match=named):
        rotation(**settings)


@pytest.mark.parametrize("domain", ["general", "agents", "coding"])
def test_demonstrations_vary_in_length(domain):
    plan = smoke_plan()
    source = plan.domains[domain].sft_source
    shown = Demonstrator(renderer(), 512).stream(
        source, draw_demonstration_specs(source, plan.rotation, [""], random.Random(0))
    )
    lengths = [len(segment.sampled) for (segment,) in itertools.islice(shown, 50)]
    assert max(lengths) > 1.5 * min(lengths)
