import contextlib
import functools
import logging
import os
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from safetensors import SafetensorError
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

from ninefold.core.cluster import Resources
from ninefold.core.errors import RunError
from ninefold.data.pictures.text import illustrated
from ninefold.harnesses.messages import Message
from ninefold.rl.algorithms.losses import LossConfig
from ninefold.rl.models.packing import TrainingSample
from ninefold.rl.models.policy import PolicySpec
from ninefold.rl.models.storage.base import from_pretrained
from ninefold.rl.models.storage.checkpoint import is_packed, load_model, load_weights, save_checkpoint
from ninefold.rl.models.storage.export import export
from ninefold.rl.models.storage.store import ModelStore, OutsideModel
from ninefold.rl.rollout.weight_sync import write_served
from ninefold.rl.training.learners.base import LearnerConfig
from ninefold.rl.training.learners.local import LocalBackend
from ninefold.rl.training.learners.sharded import LearnerGroup, ShardedBackend
from ninefold.rl.training.optim.optimizers import OptimConfig
from support.losses import check_hand_worked_values
from support.models import make_lora, model_config, random_weights
from support.pictures import picture, pretrained_vlm, seeing_k3
from support.pretrained import pretrained
from support.ranks import LOSS, SAMPLES, assert_same_step, learners, masters, on_both_backends, published
from support.runs import renderer


@pytest.fixture(scope="module")
def group(ray_instance):
    group = LearnerGroup(LearnerConfig(ranks=2), ray_instance, Resources(), "cpu", 300)
    yield group
    group.shutdown()


@pytest.fixture
def pair(group, ray_instance, tmp_path):
    return functools.partial(on_both_backends, group, ray_instance, tmp_path)


@pytest.mark.parametrize(
    ("family", "kind", "options", "optim"),
    [
        ("llama", "adamw", {}, {}),
        ("qwen3_moe", "muon", {"recompute": True}, {}),
        ("granitemoe", "muon", {"adapted": True}, {}),
        ("k3_mini", "muon", {}, {"per_head": True, "qk_clip": 1.0, "balance": True}),
    ],
)
def test_two_ranks_with_uneven_batches_make_one_ranks_update_under_qat(pair, family, kind, options, optim):
    models = pair(family, **options)
    one, two = learners(models, kind, **optim)
    assert len(list(one.policy.micro_batches(SAMPLES))) == 3
    assert_same_step(models, one, two)
    assert_same_step(models, one, two)
    assert_same_step(models, one, two, SAMPLES[-1:])
    assert any(not torch.equal(weight, one.weights[name]) for name, weight in published(models, two).items())


@pytest.mark.parametrize("family", ["qwen3_moe", "k3_mini"])
def test_the_compiled_kernels_work_under_checkpointing(pair, family):
    one, two = learners(pair(family, precision="fp32", quantize=False, recompute=True))
    assert two.step(SAMPLES, LOSS) == pytest.approx(one.step(SAMPLES, LOSS), rel=1e-3)


@pytest.mark.parametrize("kind", ["adamw", "muon"])
@pytest.mark.parametrize("saver", [0, 1], ids=["one to two", "two to one"])
def test_a_checkpoint_loads_at_another_world_size(pair, kind, saver, tmp_path):
    models = pair("qwen3_moe")
    both = learners(models, kind)
    both[saver].step(SAMPLES, LOSS)
    (tmp_path / "state").mkdir()
    saving = both[saver].start_saving(tmp_path / "state")
    # What comes before an update changes nothing in a checkpoint that is being written.
    both[saver].backward(SAMPLES[-1:], LOSS)
    saving.result()
    assert len(list((tmp_path / "state").iterdir())) == saver + 1
    both[1 - saver].load_state(tmp_path / "state", 1)
    assert_same_step(models, *both)


def test_an_adapters_checkpoint_is_written_once_and_a_ranks_failed_write_is_raised(pair, tmp_path):
    models = pair("llama", adapted=True)
    one, two = learners(models)
    one.step(SAMPLES, LOSS)
    (tmp_path / "state").mkdir()
    one.start_saving(tmp_path / "state").result()
    two.load_state(tmp_path / "state", 1)
    assert_same_step(models, one, two)
    assert [path.name for path in (tmp_path / "ShardedLearner").iterdir()] == ["learner-00000.safetensors"]
    with pytest.raises(SafetensorError, match="No such file"):
        two.start_saving(tmp_path / "absent").result()


def test_in_bf16_ranks_add_up_the_same_gradient_in_fp32_as_one_process(pair):
    models = pair("llama", precision="bf16")
    moments = []
    for learner in learners(models):
        # Four micro-batches, so that none is halved.
        learner.step([*SAMPLES, TrainingSample([30] * 60, [59], [1.0], [-3.0])], LOSS)
        moments.append(masters(models, learner, "exp_avg"))
    for name, moment in moments[0].items():
        assert (moments[1][name] - moment).norm() < 1e-5 * moment.norm(), name


@pytest.mark.parametrize("adapted", [False, True])
def test_ranks_score_teachers_and_save_models_as_one_process_does(pair, adapted, tmp_path):
    models = pair("qwen3_moe", adapted)
    one, two = learners(models)
    one.save_model(models.store, tmp_path / "first")
    assert_same_step(models, one, two)
    for learner in (one, two):
        learner.save_model(models.store, tmp_path / f"saved-{learner is two}")
        learner.publish().use(
            functools.partial(write_served, tmp_path / f"served-{learner is two}", renderer=renderer())
        )
    for kind in ("saved", "served"):
        by_one, by_two = (dict(models.store.load(tmp_path / f"{kind}-{is_two}")) for is_two in (False, True))
        torch.testing.assert_close(by_two, by_one, rtol=0, atol=1e-6)

    models.store.save_whole(tmp_path / "other", random_weights(models.spec.config, seed=1))
    # Scoring between updates must leave no weights gathered, and one teacher's place serves the next.
    for teacher in (tmp_path / "first", tmp_path / "saved-False", tmp_path / "other", tmp_path / "base"):
        assert_same_step(models, one, two)
        assert two.kl(SAMPLES, teacher) == pytest.approx(one.kl(SAMPLES, teacher), rel=1e-6)
        assert one.kl(SAMPLES, teacher) > 1e-4
        for scorer in (teacher, None):
            torch.testing.assert_close(two.logprobs(SAMPLES, 0.7, scorer), one.logprobs(SAMPLES, 0.7, scorer))


def test_each_named_loss_has_its_hand_worked_value_on_two_ranks(pair, tmp_path):
    models = pair("llama", quantize=False)
    models.store.save_whole(tmp_path / "reference", random_weights(models.spec.config, seed=1))
    spec = replace(models.spec, micro_batch_tokens=16)
    new_learner = functools.partial(models.backends[1].learner, None, spec, OptimConfig("adamw", 1e-3), 2)
    check_hand_worked_values(new_learner, LossConfig(), tmp_path / "reference")


@pytest.mark.parametrize("family", ["qwen3_moe", "mistral"])
def test_ranks_run_a_teacher_of_another_architecture_as_one_process_does(pair, tmp_path, family):
    models = pair("llama")
    config = model_config(family, 33, hidden_size=96)
    save_checkpoint(tmp_path / "teacher", config, random_weights(config), renderer())
    spec = replace(models.spec, config=config, quantize=False)
    teacher = OutsideModel(tmp_path / "teacher", spec, functools.partial(load_weights, tmp_path / "teacher"))
    one, two = learners(models)
    assert two.kl(SAMPLES, teacher) == pytest.approx(one.kl(SAMPLES, teacher), rel=1e-6)
    torch.testing.assert_close(two.scores(SAMPLES, 0.7, teacher, top_k=3), one.scores(SAMPLES, 0.7, teacher, top_k=3))
    assert_same_step(models, one, two)


def test_ranks_get_the_rows_of_a_packed_export(pair, tmp_path):
    models = pair("qwen3_moe")
    export(tmp_path / "base", tmp_path / "export", quantized=True, packed=True)
    assert is_packed(tmp_path / "export")
    one, two = (backend.load(tmp_path / "export", models.spec) for backend in models.backends)
    torch.testing.assert_close(published(models, two), published(models, one), rtol=0, atol=0)


def test_a_job_runs_once_on_a_rank_and_its_warnings_reach_the_driver(pair, caplog):
    def job():
        logging.getLogger("ninefold.any").warning("rank %d of %d", distributed.get_rank(), distributed.get_world_size())

    pair("llama").backends[1].run(job)
    assert caplog.messages == ["rank 0 of 2"]


@contextlib.contextmanager
def last_of_three():
    """The mesh of the last of three ranks, with no others to talk to."""
    distributed.init_process_group("fake", store=FakeStore(), rank=2, world_size=3)
    try:
        yield init_device_mesh("cpu", (3,))
    finally:
        distributed.destroy_process_group()


def last_third(weights):
    return {name: weight[2 * -(-len(weight) // 3) :] for name, weight in weights.items()}


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "granitemoe", "k3_mini", "kimi_linear"])
def test_a_rank_reads_only_its_own_rows(family, tied, tmp_path):
    config = model_config(family, 33, tie_word_embeddings=tied)
    weights = random_weights(config)
    save_checkpoint(tmp_path, config, weights, renderer())
    with last_of_three() as mesh:
        torch.testing.assert_close(load_weights(tmp_path, mesh), last_third(weights), rtol=0, atol=0)
        read = [getattr(weight, "to_local", weight.detach)() for weight in load_model(tmp_path, mesh).parameters()]
    # Four experts leave the last of three ranks none, so those are read whole.
    most = 0.9 if family == "granitemoe" else 0.4
    assert sum(map(torch.numel, read)) < most * sum(map(torch.numel, weights.values()))


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe"], ids=["two experts", "no expert"])
def test_a_rank_merges_an_adapter_into_its_own_rows_alone(family):
    lora = make_lora(model_config(family, 34))
    factors = {name: torch.randn_like(factor) for name, factor in lora.factors.items()}
    with last_of_three() as mesh:
        own = replace(lora.start(mesh), factors=factors).for_rows(mesh)
    torch.testing.assert_close(dict(own), last_third(replace(lora.start(), factors=factors)), check_dtype=False)
    assert sum(map(torch.numel, own.factors.values())) < 0.6 * sum(map(torch.numel, factors.values()))


def test_a_rank_reads_the_files_in_the_index_and_no_others(tmp_path):
    config = model_config("llama", 33)
    save_checkpoint(tmp_path / "stale", config, random_weights(config, seed=1), renderer())
    weights = random_weights(config)
    save_checkpoint(tmp_path / "whole", config, weights, renderer())
    load_model(tmp_path / "whole").save_pretrained(tmp_path / "split", max_shard_size="50KB")
    (tmp_path / "stale/model.safetensors").rename(tmp_path / "split/model_old.safetensors")
    with last_of_three() as mesh:
        torch.testing.assert_close(load_weights(tmp_path / "split", mesh), last_third(weights), rtol=0, atol=0)


def test_a_rank_gets_its_rows_of_the_new_markers(tmp_path):
    pretrained(tmp_path / "model")
    base = from_pretrained(str(tmp_path / "model"))
    assert base.new_markers
    with last_of_three() as mesh:
        torch.testing.assert_close(base.load(mesh), last_third(base.load()), rtol=0, atol=0)


def test_a_checkpoint_is_finished_while_a_rank_is_stuck(pair, group, tmp_path, long_trial):
    def failing(*arguments):
        return 1 / 0 if distributed.get_rank() else LOSS(*arguments)

    _, sharded = learners(pair("llama"))
    saving = sharded.start_saving(tmp_path)
    # The first rank then waits in a collective.
    with pytest.raises(ZeroDivisionError):
        sharded.backward(SAMPLES, failing)
    saving.result(timeout=60)
    assert len(list(tmp_path.glob("learner-*"))) == 2
    group.shutdown()


def test_a_rank_lost_within_a_step_stops_the_run_with_a_message(pair, group):
    def fatal(*arguments):
        return os._exit(1) if distributed.get_rank() else LOSS(*arguments)

    _, sharded = learners(pair("llama"))
    with pytest.raises(RunError, match="a rank of the learner was lost"):
        sharded.step(SAMPLES, fatal)
    group.shutdown()


@pytest.mark.parametrize(("family", "frozen"), [("k3_mini", False), ("idefics3", False), ("idefics3", True)])
def test_a_rank_with_no_picture_keeps_step_with_one_that_has(request, group, ray_instance, tmp_path, family, frozen):
    if family == "k3_mini":
        request.getfixturevalue("long_trial")
        save_checkpoint(tmp_path / "base", seeing_k3().config, seeing_k3().load(), seeing_k3().renderer)
    else:
        pretrained_vlm(tmp_path / "base")
    base = from_pretrained(str(tmp_path / "base"), markers=False)
    store = ModelStore(base)
    spec = PolicySpec(base.config, base.renderer.vocabulary_size, True, "fp64", frozen_encoder=frozen)
    spec = replace(spec, micro_batch_tokens=16)
    backends = [LocalBackend(store), ShardedBackend(group, store)]
    models = SimpleNamespace(spec=spec, backends=backends, folder=tmp_path, cluster=ray_instance)
    prompts = [base.renderer.chat.prompt([Message("user", illustrated([picture()]))]), [5] * 40]
    samples = [TrainingSample([*prompt, 7], [len(prompt)], [1.0], [-5.6]) for prompt in prompts]
    assert_same_step(models, *learners(models, "muon"), samples)
