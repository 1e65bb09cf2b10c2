import copy
import threading
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from ninefold.core.errors import RunError
from ninefold.harnesses.tokens.routes import as_routes
from ninefold.rl.algorithms.losses import LossConfig, policy_loss, sft_loss
from ninefold.rl.models.packing import TrainingSample
from ninefold.rl.training.learners.local import LocalLearner
from ninefold.rl.training.optim.optimizers import OptimConfig
from support.models import FUSED_SIZES, PLAIN_SIZES, grouped_rows, make_policy, random_weights
from support.pretend import Work


def make_learner(family="llama", config=None, steps=10, **policy):
    policy = make_policy(family, **policy)
    return LocalLearner(policy, random_weights(policy.spec.config), config or OptimConfig(lr=1e-3), steps)


def gradients(learner, rows):
    learner.backward(rows, policy_loss(LossConfig()))
    return torch.cat([learner.masters[name].grad.flatten() for name in sorted(learner.masters)]).cpu()


@pytest.mark.parametrize("family", FUSED_SIZES)
def test_shared_prompt_gradients_equal_the_plain_ones(family):
    rows, shared, apart = grouped_rows(), make_learner(family), make_learner(family, share_prefixes=False)
    shared_nodes, nodes = (
        sum(len(p.tokens) for p in learner.policy.micro_batches(rows)) for learner in (shared, apart)
    )
    assert 3 * shared_nodes < nodes
    assert gradients(apart, rows).norm() > 0.1
    assert (gradients(shared, rows) - gradients(apart, rows)).abs().max() < 1e-12


@pytest.mark.parametrize(
    ("family", "precision", "quantize", "tolerance"),
    [
        *((family, "fp64", True, 1e-5) for family in FUSED_SIZES),
        *((family, "fp32", False, 1e-5) for family in FUSED_SIZES),
        # Not with experts, where rounding changes the router's choice.
        ("qwen3", "bf16", False, 0.1),
    ],
)
def test_fast_gradients_equal_those_of_transformers(family, precision, quantize, tolerance, device):
    fast = gradients(make_learner(family, precision=precision, quantize=quantize, device=device), grouped_rows())
    plain = gradients(make_learner(family, quantize=quantize, fast_path=False), grouped_rows())
    assert (fast - plain).norm() < tolerance * plain.norm()


def test_chunks_of_the_head_and_micro_batches_change_no_gradient(monkeypatch):
    whole = gradients(make_learner(), grouped_rows())
    monkeypatch.setattr("ninefold.rl.models.policy._LOGITS_AT_ONCE", 32 * 8)
    learner = make_learner(micro_batch_tokens=100)
    assert [len(learner.policy.chunks(batch)) > 1 for batch in learner.policy.micro_batches(grouped_rows())] == [
        True,
        True,
    ]
    assert (gradients(learner, grouped_rows()) - whole).abs().max() < 1e-12


def test_a_prompt_longer_than_a_micro_batch_changes_no_gradient():
    learner = make_learner(micro_batch_tokens=32, max_context=64)
    assert [len(batch.samples) for batch in learner.policy.micro_batches(grouped_rows())] == [6, 6]
    apart = gradients(make_learner(share_prefixes=False), grouped_rows())
    assert (gradients(learner, grouped_rows()) - apart).abs().max() < 1e-12


def test_micro_batches_are_cut_between_groups_where_they_can_be():
    rows = [TrainingSample([group] * 20 + [sample] * 6, [25]) for group in (4, 5, 6) for sample in range(4)]
    assert [len(batch.samples) for batch in make_policy(micro_batch_tokens=110).micro_batches(rows)] == [8, 4]


def test_rows_share_a_token_only_if_it_went_to_the_same_experts():
    rows = [TrainingSample([1] * 17, [16], routes=as_routes([[0, 1]] * 8 + [[0, expert]] * 8)) for expert in (1, 2)]
    assert [len(next(make_policy().micro_batches(rows, replay=replay)).tokens) for replay in (False, True)] == [16, 24]


@pytest.mark.parametrize("family", PLAIN_SIZES)
def test_a_model_off_the_fast_path_learns(family, device):
    learner = make_learner(family, OptimConfig(lr=1e-2), precision="bf16", device=device)
    losses = [learner.step([TrainingSample(list(range(12)), range(1, 12))], sft_loss)["loss"] for _ in range(10)]
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize("micro_batch_tokens", [16, 4096])
def test_the_loss_is_a_mean_over_tokens_under_any_split(micro_batch_tokens):
    rows = [TrainingSample([1, 2], [1], [1.0]), TrainingSample([3, 4, 5, 6], [1, 2, 3], [3.0] * 3)]
    learner = make_learner(micro_batch_tokens=micro_batch_tokens)
    assert learner.step(rows, lambda tokens: tokens.advantages + 0 * tokens.logprobs)["loss"] == 2.5


def test_an_end_token_that_is_also_the_filler_is_trained_and_the_filler_is_not():
    seen = []
    make_learner().backward(
        [TrainingSample([7, 5, 0], [1, 2])], lambda tokens: seen.append(len(tokens.logprobs)) or tokens.logprobs
    )
    assert seen == [2]


def test_small_updates_add_up_in_the_fp32_master():
    learner = make_learner(config=OptimConfig("adamw", lr=1e-6, max_grad_norm=1e9), steps=100, precision="bf16")
    for _ in range(100):
        learner.backward([TrainingSample([1, 2], [1])], sft_loss)
        for master in learner.masters.values():
            master.grad.fill_(1)
        learner.update()
    assert learner.masters["model.norm.weight"][0].item() == pytest.approx(0.9999, abs=5e-6)


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
@pytest.mark.parametrize("kind", ["muon", "adamw"])
def test_it_learns_through_the_quantiser(kind, precision, device):
    learner = make_learner("qwen3_moe", OptimConfig(kind, lr=1e-2), precision=precision, device=device)
    before = copy.deepcopy(learner.masters)
    losses = [learner.step([TrainingSample(list(range(12)), range(1, 12))], sft_loss)["loss"] for _ in range(10)]
    assert losses[-1] < losses[0] / 4
    assert not any(torch.equal(before[name], master) for name, master in learner.masters.items())


@pytest.mark.parametrize("kind", ["muon", "adamw"])
def test_a_restored_learner_goes_on_as_the_unbroken_one(kind, tmp_path, device):
    config, rows = OptimConfig(kind, lr=1e-2, decay_share=1.0), grouped_rows()
    unbroken, restored = (make_learner(config=config, steps=4, device=device) for _ in range(2))
    for _ in range(2):
        unbroken.step(rows, sft_loss)
    unbroken.start_saving(tmp_path).result()
    restored.load_state(tmp_path, unbroken.version)
    for _ in range(2):
        assert restored.step(rows, sft_loss) == pytest.approx(unbroken.step(rows, sft_loss), rel=1e-12)


def test_a_step_that_is_not_finite_is_skipped_and_counted_and_several_in_a_row_stop_the_run():
    learner, rows = make_learner(config=OptimConfig(lr=1e-2, max_skipped=2)), [TrainingSample([1, 2], [1])]
    before = copy.deepcopy(learner.masters)

    def broken(tokens):
        return tokens.logprobs * float("nan")

    assert learner.step(rows, broken)["skipped_steps"] == 1
    assert all(torch.equal(before[name], master) for name, master in learner.masters.items())
    assert learner.step(rows, sft_loss)["grad_norm"] > 0
    assert learner.step(rows, broken)["skipped_steps"] == 2
    with pytest.raises(RunError, match="not finite in 2 steps in a row"):
        learner.step(rows, broken)


def test_recomputing_activations_changes_no_gradient():
    kept, again = (gradients(make_learner("qwen3_moe", recompute=on), grouped_rows()) for on in (False, True))
    assert torch.equal(kept, again)


def test_with_nothing_to_round_the_masters_are_the_working_copy():
    learner = make_learner(precision="fp32", quantize=False)
    before = copy.deepcopy(learner.masters)
    version = learner.policy.version
    learner.step(grouped_rows(), sft_loss)
    assert learner.policy.version == version + 1
    for name, weight in learner.policy.parameters.items():
        assert weight.data_ptr() == learner.masters[name].data_ptr()
        assert not torch.equal(weight, before[name])


@pytest.fixture
def slow_disk(monkeypatch):
    """An event that checkpoints' writes wait for."""
    may_write = threading.Event()
    monkeypatch.setattr(
        "ninefold.rl.training.optim.updater.save_file", lambda *given: may_write.wait(60) and save_file(*given)
    )
    return may_write


def assert_saved(folder, masters):
    saved = load_file(folder / "learner-00000.safetensors")
    assert all(torch.equal(saved[f"master/{name}"], master.cpu()) for name, master in masters.items())


def test_on_a_cpu_only_the_update_waits_for_a_checkpoint(slow_disk, tmp_path):
    learner = make_learner()
    before = copy.deepcopy(learner.masters)
    saving = learner.start_saving(tmp_path)
    learner.backward(grouped_rows()[:1], sft_loss)
    assert not saving.done()
    threading.Timer(0.1, slow_disk.set).start()
    learner.update()
    assert saving.done()
    assert_saved(tmp_path, before)


def test_on_a_gpu_not_even_the_update_waits_for_a_checkpoint(gpu, slow_disk, tmp_path):
    learner = make_learner(config=OptimConfig("adamw", lr=1e-2), precision="bf16", device=gpu)
    before = copy.deepcopy(learner.masters)
    saving = learner.start_saving(tmp_path)
    assert learner.step(grouped_rows()[:1], sft_loss)["grad_norm"] > 0
    assert not saving.done()
    slow_disk.set()
    saving.result()
    assert_saved(tmp_path, before)


def test_on_a_gpu_chunks_add_no_wait_and_memory_is_handed_back(gpu, monkeypatch):
    learner = make_learner(config=OptimConfig("adamw"), precision="bf16", device=gpu)
    rows = [TrainingSample(list(range(32)), range(1, 32))]
    waits = []
    for logits_at_once, chunks in ((1 << 20, 1), (32 * 8, 4)):
        monkeypatch.setattr("ninefold.rl.models.policy._LOGITS_AT_ONCE_ON_A_GPU", logits_at_once)
        assert len(learner.policy.chunks(next(learner.policy.micro_batches(rows)))) == chunks
        with Work() as work:
            learner.backward(rows, sft_loss)
        waits.append(work.syncs.total())
    assert waits[1] <= waits[0]

    had_gradients = []
    masters = learner.masters.values()
    monkeypatch.setattr(
        torch.cuda, "empty_cache", lambda: had_gradients.append(any(m.grad is not None for m in masters))
    )
    learner.update()
    learner.logprobs(rows)
    assert had_gradients == [False, False]


def test_new_weights_overwrite_a_gpus_own(gpu):
    policy, other = make_policy(precision="bf16", device=gpu), make_policy(precision="bf16", seed=1)
    address = policy.flat.data_ptr()
    with Work() as work:
        policy.update_weights(other.flat.view(torch.uint8), 3)
    assert (policy.flat.data_ptr(), work.launches) == (address, {"copy_": 1})
    assert all(torch.equal(policy.parameters[name].cpu(), weight) for name, weight in other.parameters.items())


def test_engine_gap_is_over_the_fresh_tokens_and_stale_gap_over_the_rest():
    learner = make_learner()
    learner.version = 3
    sample = TrainingSample([5, 6, 7, 8], [1, 2, 3], [1.0] * 3, versions=[2, 3, 3])
    (logprobs,) = learner.logprobs([sample])
    sampled = logprobs + torch.tensor([0.5, 0.125, -0.25])
    metrics = learner.step([replace(sample, sampling_logprobs=sampled.tolist())], policy_loss(LossConfig()))
    assert (metrics["stale_gap"], metrics["engine_gap"]) == pytest.approx((0.5, 0.1875))
