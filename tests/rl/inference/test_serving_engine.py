"""What serving asks of the engines: top-k and top-p, cancelling, and results that do not depend on the batch."""

import random

import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from ninefold.rl.inference.engine import GenerationRequest
from ninefold.rl.inference.sampling import Truncation, restrict, truncate
from ninefold.rl.models.kernels import native
from ninefold.rl.models.kernels.batch_invariance import batch_invariant
from support.models import FUSED_SIZES, GENERAL_SIZES, PLAIN_SIZES, complete, fixed_policy, make_engine, make_policy

QUICK = ("llama", "granitemoe", "k3_mini", "gpt2", "gemma2")


def check_truncation(device):
    rng = random.Random(0)
    logprobs = torch.stack([torch.randn(300, dtype=torch.float64) * rng.choice([0.1, 1, 5]) for _ in range(200)])
    logprobs = logprobs.log_softmax(-1)
    options = ([0.3, 1.0, 2.0], [0, 1, 7, 1000], [0.0, 0.5, 0.95, 1.0])
    truncations = {row: Truncation(*map(rng.choice, options)) for row in range(1, len(logprobs))}
    truncated = logprobs.clone().to(device)
    truncate(truncated, truncations)
    truncated = truncated.cpu()
    assert torch.equal(truncated[0], logprobs[0])
    for row, (temperature, top_k, top_p) in truncations.items():
        expected = logprobs[row, None]
        for warp in (TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k or 300), TopPLogitsWarper(top_p)):
            expected = warp(None, expected)
        torch.testing.assert_close((truncated[row] / temperature).softmax(-1), expected[0].softmax(-1))


def test_top_k_and_top_p_keep_what_transformers_keeps():
    check_truncation("cpu")


def test_top_k_and_top_p_keep_the_same_on_a_gpu(gpu):
    check_truncation(gpu)


def test_a_gpu_restricts_rows_to_their_choices_as_a_cpu_does(gpu):
    expected = torch.randn(4, 10).log_softmax(-1)
    actual = expected.clone().to(gpu)
    for logprobs in (expected, actual):
        restrict(logprobs, {1: [0, 9], 3: [2, 3, 4]})
    assert expected.isfinite().sum(1).tolist() == [10, 2, 10, 3]
    torch.testing.assert_close(actual.cpu(), expected)


def test_each_request_has_its_own_truncation():
    limits = [{}, {"top_k": 3}, {"top_p": 0.5}]
    requests = [GenerationRequest(id, [0], 60, 0, 1.0, **limit) for id, limit in enumerate(limits)]
    completions = complete(make_engine(fixed_policy([0.3, 0.2, 0.1, 0.0])), *requests)
    assert [set(completion.tokens) for completion in completions] == [{0, 1, 2, 3}, {0, 1, 2}, {0, 1}]


@pytest.mark.parametrize("family", ["llama", "k3_mini", "gemma2"])
def test_cancelling_some_requests_leaves_the_others_as_they_were(family):
    policy = make_policy(family)
    requests = [GenerationRequest(id, [1, 2, id], 6, id, 1.0) for id in range(4)]
    expected = complete(make_engine(policy), *requests)
    engine = make_engine(policy)
    for request in requests:
        engine.submit(request)
    engine.cancel(3)
    engine.step()
    engine.step()
    engine.cancel(0)
    assert {each.id: each.tokens for each in engine.running()} == {id: expected[id].tokens[:2] for id in (1, 2)}
    finished = [completion for _ in range(4) for completion in engine.step()]
    assert [each.tokens for each in finished] == [each.tokens for each in expected[1:3]]
    assert engine.abort() == []


@pytest.mark.parametrize("family", [*FUSED_SIZES, *GENERAL_SIZES, *PLAIN_SIZES])
def test_a_batch_invariant_pass_gives_the_same_bits_alone_and_in_any_company(family, thorough):
    if family not in QUICK and not thorough:
        pytest.skip("run it with --thorough")
    if native.library(torch.float32) is None:
        pytest.skip("there is no C++ compiler")
    rng = random.Random(0)
    shared = rng.choices(range(32), k=30)
    contexts = [shared[: rng.randint(0, 30)] + rng.choices(range(32), k=rng.randint(1, 40)) for _ in range(5)]
    contexts += [[*shared, last] for last in range(3)]
    requests = [GenerationRequest(id, context, 6, id, [0, 1, 0.7][id % 3]) for id, context in enumerate(contexts)]
    for precision in ("fp32", "bf16") if thorough else ("fp32",):
        policy = make_policy(family, precision=precision)
        with batch_invariant():
            alone = [complete(make_engine(policy), request)[0] for request in requests]
            # So small a cache has to put requests back, and compute them again.
            assert complete(make_engine(policy, cache_tokens=120), *requests) == alone

    policy = make_policy(family, precision="fp32", quantize=False)
    usual = complete(make_engine(policy), *requests)
    with batch_invariant():
        for completion, expected in zip(complete(make_engine(policy), *requests), usual, strict=True):
            assert completion.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
