"""The engine on a GPU: what it samples, how it talks to the host, its CUDA graphs and its memory."""

import gc
import weakref
from dataclasses import replace

import numpy as np
import pytest

from ninefold.rl.inference import cuda_graphs, device_memory, engines
from ninefold.rl.inference.engine import GenerationRequest
from ninefold.rl.inference.engines import build_engine
from ninefold.rl.models.policy import Policy, PolicySpec
from support.models import complete, make_engine, make_policy, model_config
from support.pretend import Work, pretend_device
from support.pretend_graphs import PretendCuda
from support.triton_kernels import TritonForTwins, interpreted

PROMPT = [5, 9, 2, 7, 1, 8]
REQUESTS = [
    GenerationRequest(0, PROMPT, 4, 0, 1.0),
    GenerationRequest(1, PROMPT, 8, 1, 0.0),
    GenerationRequest(2, PROMPT, 4, 2, 0.0),
    GenerationRequest(3, [*PROMPT[:3], 4], 8, 3, 0.7, top_k=5, top_p=0.9),
    GenerationRequest(4, [3], 4, 4, 1.0, choices=((1, 2, 3, 4), (8, 5, 6, 7))),
]
"""The greedy two share every node. The batch is padded, and shrinks half-way."""


@pytest.fixture
def graphs(monkeypatch):
    """Gives engines on the pretend device graphs, as on cuda."""
    cuda = PretendCuda()
    monkeypatch.setattr(cuda_graphs, "cuda", cuda)
    monkeypatch.setattr(cuda_graphs, "_capture_stream", cuda.Stream)
    monkeypatch.setattr(engines, "_GRAPH_DEVICES", ("lazy",))
    return cuda


def small_policy(family="llama", device="cpu", **spec):
    return make_policy(family, precision="fp32", quantize=False, device=device, **spec)


def small_engine(policy, record_routes=False):
    return make_engine(policy, cache_tokens=100, states=8, record_routes=record_routes)


def assert_alike(actual, expected):
    for one, other in zip(actual, expected, strict=True):
        assert one.tokens == other.tokens
        assert one.logprobs == pytest.approx(other.logprobs, abs=1e-4)
        assert np.array_equal(one.routes, other.routes)


@pytest.mark.parametrize("family", ["qwen3_moe", "kimi_linear", "k3_mini", "gemma3_text"])
def test_a_gpu_samples_what_a_cpu_does_under_graphs(family, gpu, request):
    if family == "k3_mini":
        request.getfixturevalue("long_trial")
    cuda = None if gpu == "cuda" else request.getfixturevalue("graphs")
    record_routes = family != "gemma3_text"
    expected = complete(small_engine(small_policy(family), record_routes), *REQUESTS)
    engine = small_engine(small_policy(family, gpu), record_routes)
    assert_alike(complete(engine, *REQUESTS), expected)
    assert [shape.rows for shape in engine._graphs._graphs] == [4, 2]
    # One step is prefill, and each size has a step of warm-up.
    assert cuda is None or cuda.replays == 5


@pytest.mark.parametrize("family", ["qwen3_moe", "kimi_linear"])
def test_decoding_has_fixed_shapes_and_waits_for_the_device_once(family, pretend):
    engine = small_engine(small_policy(family, pretend))
    for request in REQUESTS:
        engine.submit(request)
    engine.step()
    steps = []
    for _ in range(2):
        with Work() as work:
            engine.step()
        assert work.syncs == {"copy to the host": 1}
        steps.append(work.outputs)
    assert steps[0] == steps[1]


def test_short_prefill_beside_decoding_runs_under_a_graph_too(gpu, request):
    cuda = None if gpu == "cuda" else request.getfixturevalue("graphs")

    def one_joins_at_each_step(device):
        engine = small_engine(small_policy("qwen3_moe", device), record_routes=True)
        for id, context in enumerate([PROMPT, [*PROMPT, *range(20)], [3, 3]]):
            engine.submit(GenerationRequest(id, context, 3 - id, id, 1.0))
            done = engine.step()
        assert len(done) == 3
        return done

    assert_alike(one_joins_at_each_step(gpu), one_joins_at_each_step("cpu"))
    assert cuda is None or (cuda.captures, cuda.replays) == (1, 2)


def test_graphs_are_kept_while_the_weights_stay_where_they_are(pretend, graphs):
    policy = small_policy(device=pretend)
    engine = small_engine(policy)
    request = GenerationRequest(0, [5], 2, 0, 1.0)

    def check(seed, captures):
        (expected,) = complete(small_engine(small_policy(seed=seed)), request)
        assert_alike(complete(engine, request), [expected])
        assert graphs.captures == captures

    check(seed=0, captures=1)
    policy.update_weights(small_policy(seed=1).flat, 7)
    check(seed=1, captures=1)
    before = policy.flat
    policy.release()
    policy.update_weights(small_policy(seed=2).flat, 8)
    assert policy.flat.data_ptr() != before.data_ptr()
    check(seed=2, captures=2)
    engine.release()
    check(seed=2, captures=3)


def test_graphs_follow_a_path_table_that_grows(pretend, graphs, monkeypatch):
    monkeypatch.setattr(device_memory, "_SMALLEST_PATH_TABLE", (1, 1))
    request = GenerationRequest(0, PROMPT[:5], 7, 0, 1.0)
    actual = complete(small_engine(small_policy(device=pretend)), request)
    assert_alike(actual, complete(small_engine(small_policy()), request))
    assert graphs.captures == 2


def test_two_graphs_in_one_step_do_not_overwrite_each_other(pretend, graphs):
    first, second = ([[base], [base + 1, base + 2]] for base in (1, 4))
    batches = [
        [GenerationRequest(id, context, 1, 0, 1.0) for id, context in enumerate(each)] for each in (first, second)
    ]
    engine = small_engine(small_policy(device=pretend, micro_batch_tokens=2))
    for batch in batches:
        assert_alike(complete(engine, *batch), complete(small_engine(small_policy()), *batch))
    assert graphs.replays == 2


def test_a_model_that_waits_for_the_device_decodes_without_graphs(pretend, graphs, caplog):
    policy = small_policy(device=pretend)
    run = policy.network.run
    policy.network.run = lambda tree, at: tree.positions.max().item() and run(tree, at)
    request = GenerationRequest(0, PROMPT, 6, 0, 1.0)
    assert_alike(complete(small_engine(policy), request), complete(small_engine(small_policy()), request))
    assert graphs.captures == 0
    assert caplog.text.count("without CUDA graphs") == 1


def test_graphs_can_be_turned_off(pretend, graphs):
    engine = build_engine(small_policy(device=pretend), (), 1.0, cuda_graphs=False)
    complete(engine, GenerationRequest(0, [5], 2, 0, 1.0))
    assert graphs.captures == 0


@pytest.mark.parametrize("family", ["qwen3_moe", "kimi_linear", "gemma3_text"])
def test_the_triton_kernels_sample_what_a_cpu_does(family, long_trial, monkeypatch):
    kernels = pytest.importorskip("ninefold.rl.models.kernels.gpu.cache_attention", exc_type=ImportError)
    monkeypatch.setattr(kernels, "_WANTED_PROGRAMS", 8)
    requests = [GenerationRequest(0, PROMPT * 2, 3, 0, 1.0), GenerationRequest(1, PROMPT[:2], 2, 1, 1.0)]
    expected = complete(small_engine(small_policy(family)), *requests)
    with interpreted(), TritonForTwins(), pretend_device() as device:
        assert_alike(complete(small_engine(small_policy(family, device, micro_batch_tokens=8)), *requests), expected)


def test_prefill_at_32k_makes_no_tensor_that_grows_with_the_context():
    policy = Policy(PolicySpec(model_config(), 32, False, "bf16", "meta", micro_batch_tokens=4096))
    engine = make_engine(policy, cache_tokens=33_000)
    engine.submit(GenerationRequest(0, [1] * 32_768, 1, 0, 1.0))
    with Work() as work:
        engine.step()
    assert work.syncs == {"copy to the host": 1}
    assert work.launches["attend_in_cache"] >= 8 * 2
    activations = [shape for name, shape in work.outputs if name not in ("index_copy_", "new_zeros", "copy_")]
    assert max(map(np.prod, activations)) == 4096 * 128


@pytest.mark.parametrize("family", ["llama", "kimi_linear"])
def test_an_engine_takes_its_memory_at_its_first_step_and_gives_all_of_it_back(family, pretend, graphs):
    policy = small_policy(family, pretend)
    request = GenerationRequest(0, PROMPT, 5, 0, 1.0)
    expected = complete(small_engine(small_policy(family)), request)
    made = []
    with pytest.MonkeyPatch.context() as patch:
        kind = type(policy.flat)
        patch.setattr(kind, "__init__", lambda tensor, _: made.append(weakref.ref(tensor)), raising=False)
        engine = build_engine(policy, (), 1.0)
        engine.submit(request)
        assert not made
        for _ in range(3):
            engine.step()
    assert graphs.captures == 1
    assert any(tensor() is not None for tensor in made)
    engine.release()
    gc.collect()
    assert all(tensor() is None for tensor in made)
    engine.step()
    assert_alike(engine.step(), expected)


def test_the_plain_engine_goes_on_after_a_release():
    policy = small_policy(fast_path=False)
    engine = small_engine(policy)
    request = replace(REQUESTS[0], max_tokens=2)
    engine.submit(request)
    engine.step()
    engine.release()
    assert_alike(engine.step(), complete(small_engine(policy), request))
