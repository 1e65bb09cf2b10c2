import functools
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from ninefold.core.cluster import Resources
from ninefold.rl.inference.engine import GenerationRequest
from ninefold.rl.models.packing import TrainingSample
from ninefold.rl.models.storage.checkpoint import load_weights, save_checkpoint
from ninefold.rl.models.storage.store import OutsideModel
from ninefold.rl.training.learners.base import LearnerConfig
from ninefold.rl.training.learners.sharded import LearnerGroup
from support.models import complete, make_engine, make_policy, model_config, random_weights
from support.ranks import LOSS, SAMPLES, assert_same_step, learners, on_both_backends
from support.runs import renderer

K3 = {"per_head": True, "qk_clip": 1.0, "balance": True}
LAYOUTS = {
    "2 ranks": LearnerConfig(2, expert_parallel=2),
    "4 ranks in two groups": LearnerConfig(4, expert_parallel=2),
    "4 ranks": LearnerConfig(4, expert_parallel=4),
    "no copies": LearnerConfig(2, expert_parallel=2, copy_experts=False),
}


@pytest.fixture(scope="module", params=LAYOUTS)
def layout(request):
    if request.param in ("4 ranks", "no copies") and not request.config.getoption("--thorough"):
        pytest.skip("it takes minutes; run it with --thorough")
    return LAYOUTS[request.param]


@pytest.fixture(scope="module")
def group(layout, ray_instance):
    group = LearnerGroup(layout, ray_instance, Resources(), "cpu", 300)
    yield group
    group.shutdown()


@pytest.fixture
def pair(group, ray_instance, tmp_path):
    return functools.partial(on_both_backends, group, ray_instance, tmp_path)


@pytest.mark.parametrize(
    ("family", "kind", "options", "optim"),
    [
        ("qwen3_moe", "adamw", {}, {}),
        ("granitemoe", "muon", {"adapted": True}, {}),
        ("k3_mini", "muon", {"recompute": True}, K3),
    ],
)
def test_ranks_make_one_ranks_update_under_qat_even_if_some_have_no_tokens(pair, layout, family, kind, options, optim):
    models = pair(family, **options)
    one, many = learners(models, kind, **optim)
    loads = assert_same_step(models, one, many)
    assert loads["busiest_rank_unbalanced"] > 1.01
    if layout.copy_experts:
        assert loads["busiest_rank"] < 1.01
        assert loads["expert_copies"] > 0
    else:
        assert (loads["busiest_rank"], loads["expert_copies"]) == (loads["busiest_rank_unbalanced"], 0)
    # One sample leaves every other rank with none.
    assert_same_step(models, one, many, SAMPLES[:1])


def test_a_rank_holds_and_gathers_only_its_share_of_the_experts(pair, group, layout, tmp_path):
    models = pair("qwen3_moe")
    one, many = learners(models)

    def watch(rank):
        network = rank._loaded.model.policy.network
        mix = network.mix_experts
        rank.gathered = set()
        network.mix_experts = lambda *inputs: rank.gathered.add((len(inputs[3]), len(inputs[4]))) or mix(*inputs)

    def on_ranks(action):
        return models.cluster.wait([rank.__ray_call__.remote(action) for rank in group._ranks], 60)

    on_ranks(watch)
    assert_same_step(models, one, many)
    assert on_ranks(lambda rank: rank.gathered) == [{(8 // layout.expert_parallel,) * 2}] * layout.ranks

    def experts_state(path):
        return sum(tensor.numel() for key, tensor in load_file(path).items() if ".experts." in key and tensor.ndim)

    (whole,) = map(experts_state, (tmp_path / "LocalLearner").iterdir())
    assert list(map(experts_state, (tmp_path / "ShardedLearner").iterdir())) == [whole / layout.ranks] * layout.ranks


@pytest.mark.parametrize("saver", [0, 1], ids=["from one rank", "to one rank"])
def test_a_checkpoint_loads_at_another_layout(pair, saver, tmp_path):
    models = pair("qwen3_moe")
    both = learners(models, "muon")
    both[saver].step(SAMPLES, LOSS)
    (tmp_path / "state").mkdir()
    both[saver].start_saving(tmp_path / "state").result()
    both[1 - saver].load_state(tmp_path / "state", 1)
    assert_same_step(models, *both)


def test_replayed_routes_are_followed_and_balanced_even_if_one_rank_is_home_to_them_all(pair, layout):
    models = pair("qwen3_moe")
    engine = make_engine(make_policy("qwen3_moe", 33), record_routes=True)
    (done,) = complete(engine, GenerationRequest(0, [3] * 30, 20, seed=0, temperature=1.0))
    routes = done.routes.copy()
    routes[:] = [0, 1, 1, 0]
    sample = TrainingSample([3] * 30 + done.tokens, range(30, 50), [1.0] * 20, done.logprobs, routes=routes)
    one, many = learners(models)
    assert not torch.allclose(one.scores([sample], replay=True)[0].logprobs, one.logprobs([sample])[0])
    loads = assert_same_step(models, one, many, [sample])
    assert loads["busiest_rank_unbalanced"] > 0.9 * layout.expert_parallel
    assert (loads["busiest_rank"] < 1.05) == layout.copy_experts


def test_teachers_score_as_in_one_process_whether_or_not_their_experts_divide(pair, tmp_path):
    models = pair("qwen3_moe")
    models.store.save_whole(tmp_path / "expert", random_weights(models.spec.config, seed=1))
    config = model_config("qwen3_moe", 33, num_experts=5)
    save_checkpoint(tmp_path / "odd", config, random_weights(config), renderer())
    odd = OutsideModel(
        tmp_path / "odd", replace(models.spec, config=config), functools.partial(load_weights, tmp_path / "odd")
    )
    one, many = learners(models)
    for teacher in (tmp_path / "expert", odd):
        assert many.kl(SAMPLES, teacher) == pytest.approx(one.kl(SAMPLES, teacher), rel=1e-6)
        torch.testing.assert_close(
            many.scores(SAMPLES, 0.7, teacher, top_k=3), one.scores(SAMPLES, 0.7, teacher, top_k=3)
        )
    assert_same_step(models, one, many)
