"""What is refused, what is suggested instead, and the automatic KV cache."""

import logging
import re
from dataclasses import replace
from types import SimpleNamespace

import pytest

from ninefold.core.errors import InputError
from ninefold.pipeline.memory import fitting
from ninefold.pipeline.memory.fitting import checked_plan, with_cache, with_teachers
from ninefold.pipeline.memory.hardware import GB
from ninefold.pipeline.memory.holdings import Part, Phase, token_bytes
from ninefold.pipeline.memory.plan import plan_memory
from ninefold.rl.training.nodes import Node
from support.memory import described

NODE = ("hardware.gpus=8", "hardware.gpu_gb=80")
ONE_GPU = ("hardware.gpus=1", "hardware.gpu_gb=80", "learner.ranks=1", "rollout.actors=1")
ON_CPUS = ("hardware.gpus=0", "hardware.cpus=4", "device=cpu", "learner.ranks=1", "rollout.actors=1")


def fullest_gpu(*words):
    return max((own for own in plan_memory(described(*words)).devices if own.is_gpu), key=lambda own: own.peak.total)


@pytest.mark.parametrize(
    ("words", "keys"),
    [
        ((*NODE, "rollout.cache_megabytes=70000"), ["rollout.cache_megabytes"]),
        ((*NODE, "learner.recompute=false", "micro_batch_tokens=32768"), ["learner.recompute"]),
        ((*NODE, "model=Qwen/Qwen3-8B", "learner.ranks=1"), ["learner.ranks"]),
        ((*ONE_GPU, "hardware.gpu_gb=60"), ["lora.rank"]),
        ((*ONE_GPU, "hardware.gpu_gb=48"), ["rollout.cache_megabytes", "lora.rank"]),
    ],
)
def test_a_refusal_names_settings_with_which_the_run_fits(words, keys):
    with pytest.raises(InputError, match=rf"^{keys[0]}: GPU 0 needs [\d.]+ GB for \w+ in the \w+ stage") as refusal:
        checked_plan(described(*words))
    suggested = str(refusal.value).partition("It would fit with ")[2].split()
    assert [word.partition("=")[0] for word in suggested] == keys
    checked_plan(described(*words, *suggested))


def test_by_default_ranks_keep_every_teacher_only_if_they_have_room():
    assert with_teachers(described(*NODE)).config.resident_teachers is None
    tight = described(*NODE, "hardware.gpu_gb=44")
    with pytest.raises(InputError, match="in the mopd stage"):
        checked_plan(tight)
    checked_plan(with_teachers(tight))


def test_a_model_that_nothing_fits_is_named():
    with pytest.raises(InputError, match=r"^model: GPU 0 needs .* and has 8\.00\. .* No setting makes it fit"):
        checked_plan(described(*ONE_GPU, "hardware.gpu_gb=8"))


def test_only_the_stages_that_are_left_must_fit():
    setup = described(*ONE_GPU, "hardware.gpu_gb=60")
    assert plan_memory(setup).devices[0].peak.total > 60 * GB
    assert checked_plan(replace(setup, kinds={"export", "eval"})).devices[0].peak.stage == "eval"
    assert str(checked_plan(replace(setup, kinds=set()))) == "memory: no stage is left to run"


def test_a_host_is_refused_only_if_it_surely_cannot_hold_the_run(caplog, monkeypatch):
    setup = described(*ON_CPUS, "rollout.cache_megabytes=1000000")
    (host,) = plan_memory(setup).devices
    assert host.at_limits > 1.05 * host.peak.total

    def check(memory, swap=0):
        monkeypatch.setattr(fitting.psutil, "swap_memory", lambda: SimpleNamespace(total=swap))
        monkeypatch.setattr(fitting.sys, "platform", "linux")
        found = replace(setup.placement, nodes=(Node(4, host_bytes=round(memory)),))
        config = replace(setup.config, hardware=replace(setup.config.hardware, gpus=None))
        caplog.clear()
        with caplog.at_level(logging.WARNING):
            checked_plan(replace(setup, config=config, placement=found))
        return caplog.text

    assert not check(host.at_limits)
    assert "may need up to" in check(0.95 * host.peak.total)
    assert "may need up to" in check(0.6 * host.peak.total, swap=host.peak.total // 2)
    with pytest.raises(InputError, match=r"host needs"):
        check(0.6 * host.peak.total)


def test_an_automatic_cache_takes_the_room_that_the_plan_leaves_on_each_gpu():
    def automatic(gpu_gb):
        setup = described(*NODE, f"hardware.gpu_gb={gpu_gb}", "rollout.cache_megabytes=null")
        return replace(setup, config=with_cache(setup))

    assert 0.9 * 80 * GB < checked_plan(automatic(80)).devices[0].peak.total < 80 * GB
    roomy = automatic(1000)
    assert roomy.config.rollout.cache_megabytes * 2**20 / token_bytes(roomy.spec) == pytest.approx(64 * 8192, rel=0.01)


def test_an_automatic_cache_takes_at_most_a_quarter_of_a_host():
    setup = described(*ON_CPUS, "hardware.host_gb=400", "rollout.cache_megabytes=null")
    assert with_cache(setup).rollout.cache_megabytes * 2**20 == pytest.approx(100 * GB, rel=0.01)


def test_colocated_processes_take_turns_in_memory_unless_they_overlap():
    in_turn, at_once = (fullest_gpu(*NODE, f"placement.lag={lag}") for lag in (0, 1))
    sampling, learning = (in_turn.heaviest(phase).parts for phase in (Phase.SAMPLING, Phase.LEARNING))
    assert not (sampling[Part.GRADIENTS] or learning[Part.KV_CACHE] or learning[Part.ENGINE_WEIGHTS])
    assert at_once.peak.total >= learning.total() + sampling[Part.KV_CACHE] + sampling[Part.ENGINE_WEIGHTS]


def test_separate_gpus_each_hold_one_side():
    plan = plan_memory(described(*NODE, "placement.mode=separate", "learner.ranks=6", "rollout.actors=2"))
    sides = [
        [bool(own.peak.parts[part]) for part in (Part.MASTERS, Part.KV_CACHE)] for own in plan.devices if own.is_gpu
    ]
    assert sides == [[True, False]] * 6 + [[False, True]] * 2
    assert re.findall(r"^  (\w.*): peak", str(plan), re.MULTILINE) == ["GPUs 0-5", "GPUs 6-7", "host"]


def test_each_chain_adds_a_learner_to_the_drivers_gpu():
    words = (*NODE, "learner.ranks=1", "rollout.actors=2", "stages=[experts]")
    one, three = (fullest_gpu(*words, f"placement.chains={chains}").peak.parts for chains in (1, 3))
    assert three[Part.MASTERS] == 3 * one[Part.MASTERS] > 0


def test_vllm_takes_no_memory_on_the_runs_gpus():
    own = fullest_gpu(*ONE_GPU, "rollout.vllm.urls=[http://127.0.0.1:1]")
    assert not any(moment.parts[Part.KV_CACHE] or moment.parts[Part.ENGINE_WEIGHTS] for moment in own.moments)
