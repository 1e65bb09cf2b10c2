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
from ninefold.harnesses.demonstrations import EXTRA_TOOLS, Demonstrator, Draft, draw_demonstration_specs
from ninefold.harnesses.harness import FORMS, Harness
from ninefold.harnesses.loading import PRESETS, load_harness
from ninefold.harnesses.rotation import HarnessConfig, Rotation
from ninefold.harnesses.sampler import SamplerConfig
from ninefold.harnesses.tokens.scratch_tokenizer import byte_renderer
from ninefold.harnesses.tools.toolbox import build_toolbox
from ninefold.rl.rollout.worker import run_episodes
from support.episodes import ScriptedEngine, make_rollout
from support.pictures import picture_renderer
from support.runs import compose, renderer, smoke_plan
from support.tasks import GENERATED, TINY, make_task, require


def tools_of(env):
    with contextlib.closing(FAMILIES[env].open(make_task(env))) as opened:
        return opened.tools


def make_rotation(**settings):
    return Rotation(HarnessConfig(**settings), list(map(tools_of, TINY)))


def draw_both_sides(rotation):
    rng = random.Random(0)
    seen = [rotation.draw(rng) for _ in range(3000)]
    held_out = [rotation.draw(rng, held_out=True) for _ in range(3000)]
    return seen, held_out


def declarations(harnesses, env):
    tools = tools_of(env)
    return {build_toolbox(harness, tools).signatures for harness in harnesses}


@pytest.fixture(scope="module")
def harnesses():
    """Every preset in both forms, and then 200 sampled harnesses."""
    rng = random.Random(0)
    rotation = make_rotation(train=["sampled"], forms=list(FORMS))
    presets = [load_harness(name, "")[form] for name in PRESETS for form in FORMS]
    return presets + [rotation.draw(rng) for _ in range(200)]


def test_sampled_harnesses_are_valid_and_all_different(harnesses):
    assert len(PRESETS) == 5
    assert len(set(harnesses)) == 210
    assert len({harness.style for harness in harnesses}) == 16
    reader = TypeAdapter(Harness)
    assert all(reader.validate_python(asdict(harness)) == harness for harness in harnesses)


def a_few(harnesses, env):
    """The harnesses that an environment is tried under by default: the fewer, the slower its episodes are."""
    if env in TINY:
        return harnesses[:70]
    if FAMILIES[env].slow:
        # One that reads and edits, and one that uses the shell and patches.
        return [load_harness(name, "")["terse"] for name in ("claude_code", "codex")]
    # The five presets, and two sampled harnesses.
    return harnesses[:14:2]


@pytest.mark.parametrize("env", GENERATED)
def test_the_solver_passes_under_every_harness_and_an_idle_agent_under_none(harnesses, env, thorough):
    require(env)
    rng = random.Random(0)
    family = FAMILIES[env]
    # A token is a byte here, and a department's opening takes up to 8,500 with its tools declared in JSON.
    window = 16_000 if env in DEPARTMENTS else 12_000
    by_byte = picture_renderer() if env == "visual" else byte_renderer()
    trained = by_byte if env == "visual" else renderer()
    for seed, harness in enumerate(harnesses if thorough else a_few(harnesses, env)):
        if env in ("web", "kernel"):
            # A browser and a compiler take seconds over each new task.
            task = make_task(env)
        else:
            level = rng.randint(1, min(7, family.max_level))
            # Five days need compaction, and have a test of their own.
            task = make_task(env, min(level, 3) if env in DEPARTMENTS else level, seed)
        extra_tools = rng.sample(EXTRA_TOOLS, rng.randrange(5))
        # It raises unless the verifier passes it.
        assert Demonstrator(by_byte, window).demonstrate(family, task, harness, "Go.", 1.0, extra_tools)
        idle = make_rollout(task, harness, max_context=window)
        run_episodes([idle], ScriptedEngine(trained.turn(("Done.",)), stop_ids=trained.stop_ids), FAMILIES, trained)
        assert (idle.stop, idle.score) == ("finished", 0)


def test_draws_follow_the_weights_and_the_seed():
    weights = {"codex": 6, "sampled": 3}
    sampler = SamplerConfig(dialects=10)
    mixed = make_rotation(train=["codex", "hermes", "sampled"], weights=weights, held_out=["openclaw"], sampler=sampler)
    first, again = ([mixed.draw(rng) for _ in range(2000)] for rng in (random.Random(0), random.Random(0)))
    assert first == again
    counts = Counter(harness.name.partition("-")[0] for harness in first)
    assert counts == pytest.approx({"codex": 1200, "sampled": 600, "hermes": 200}, abs=60)
    assert mixed.draw(random.Random(0), held_out=True).name == "openclaw"


def test_held_out_harnesses_are_new_combinations_of_known_tokens():
    def tokens_in(texts):
        return {token for text in texts for token in renderer().turn((f"{text}\n\n",))}

    seen, held_out = draw_both_sides(smoke_plan().rotation)
    pairs = [({harness.prompt for harness in seen}, {harness.prompt for harness in held_out})]
    pairs += [(declarations(seen, env), declarations(held_out, env)) for env in ("relay", "repair")]
    for known, new in pairs:
        assert not known & new
        assert tokens_in(new) <= tokens_in(known)


def test_no_held_out_naming_occurs_in_training_in_any_file_style():
    seen, held_out = draw_both_sides(make_rotation(held_out=["sampled", "openclaw"]))
    assert not declarations(seen, "repair") & declarations(held_out, "repair")
    assert not {harness.tools.dialect for harness in seen} & {harness.tools.dialect for harness in held_out}


@pytest.mark.parametrize(("weight", "share"), [(1, 0.5), (9, 0.9), (1e300, 1)])
def test_budgets_are_measured_in_a_style_as_often_as_training_draws_it(weight, share):
    sampler = SamplerConfig(formats=["xtml"], edits=["exact"], dialects=10)
    rotation = make_rotation(train=["codex", "sampled"], weights={"sampled": weight}, sampler=sampler)
    rng = random.Random(0)
    formats = [variant.format for _ in range(500) for variant in rotation.variants(rotation.draw(rng), rng, 2)]
    assert formats.count("xtml") / len(formats) == pytest.approx(share, abs=0.03)


def test_small_rotates_over_the_terse_presets_and_sampled_harnesses():
    config = compose(experiment="small").harness
    assert (set(config.train), config.forms) == ({*PRESETS, "sampled", "native"}, ["terse"])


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
        make_rotation(**settings)


@pytest.mark.parametrize("domain", ["general", "agents", "coding"])
def test_demonstrations_vary_in_length(domain):
    plan = smoke_plan()
    source = plan.domains[domain].sft_source
    specs = draw_demonstration_specs(source, plan.rotation, [""], random.Random(0))
    demonstrations = Demonstrator(renderer(), 512).stream(source, map(Draft, specs))
    lengths = [len(segment.sampled) for (segment,) in itertools.islice(demonstrations, 50)]
    assert max(lengths) > 1.5 * min(lengths)
