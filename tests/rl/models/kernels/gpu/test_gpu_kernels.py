"""Each function's GPU path against its PyTorch form in fp64: by its twins, in Triton's interpreter, and on cuda."""

from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ninefold.rl.models import qat
from ninefold.rl.models.forward import experts
from ninefold.rl.models.kernels import routing
from ninefold.rl.models.kernels.layers import rms_norm, rotate, situ_glu, swiglu
from ninefold.rl.models.kernels.softmax import target_logprobs
from support.pretend import Work, pretend_device
from support.triton_kernels import TritonForTwins, compiled_for_h100, interpreted

TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 2e-2}
both_dtypes = pytest.mark.parametrize("dtype", TOLERANCES, ids=["fp32", "bf16"])


@pytest.fixture(params=["twin", "interpreter", "cuda"])
def device(request):
    if request.param == "cuda":
        if not torch.cuda.is_available():
            pytest.skip("there is no GPU")
        yield "cuda"
    elif request.param == "twin":
        yield request.getfixturevalue("pretend")
    else:
        with interpreted(), TritonForTwins(), pretend_device() as name:
            yield name


def assert_agree(function, device, dtype, *shapes, spread=1.0):
    """On the output and on the gradient of each input."""
    inputs = [(spread * torch.randn(shape)).to(dtype) for shape in shapes]
    upstream = torch.randn(function(*(tensor.double() for tensor in inputs)).shape).to(dtype)
    results = []
    for place, kind in ((device, dtype), ("cpu", torch.float64)):
        leaves = [tensor.to(place, kind).requires_grad_() for tensor in inputs]
        out = function(*leaves)
        results.append([out, *torch.autograd.grad(out, leaves, upstream.to(out))])
    for fast, plain in zip(*results, strict=True):
        assert (fast.cpu() - plain).abs().max() <= TOLERANCES[dtype] * plain.abs().max()


@both_dtypes
@pytest.mark.parametrize(("shape", "width"), [((3, 2104), 2100), ((2, 70, 24), 24)])
def test_rms_norm(device, dtype, shape, width):
    # Only some of the heads, as the queries are of a joint projection.
    assert_agree(lambda x, weight: rms_norm(x[:, 4:], weight, 0.1), device, dtype, shape, width)


@both_dtypes
@pytest.mark.parametrize("glu", [swiglu, situ_glu])
@pytest.mark.parametrize("spread", [1, 100])
def test_glu(device, dtype, glu, spread):
    assert_agree(glu, device, dtype, (5, 2, 2 * 300), spread=spread)


@both_dtypes
def test_rotate(device, dtype):
    angles = 6 * torch.rand(13, 24)
    cos = angles.cos().repeat(1, 2)
    sin = torch.cat([-angles.sin(), angles.sin()], 1)
    assert_agree(lambda x: rotate(x[:, 1:4], cos.to(x.device), sin.to(x.device)), device, dtype, (13, 5, 48))


@both_dtypes
@pytest.mark.parametrize(("used", "spread"), [(4200, 1), (5, 50)])
def test_target_logprobs(device, dtype, used, spread):
    def scores(logits):
        return target_logprobs(logits, torch.tensor([0, used - 1, 2], device=logits.device), used, 0.7)

    assert_agree(lambda logits: scores(logits)[0], device, dtype, (3, 4210), spread=spread)
    logits = (spread * torch.randn(3, 4210)).to(dtype)
    assert (scores(logits.to(device))[1].cpu() - scores(logits.double())[1]).abs().max() < 1e-4


def test_top_k_takes_the_first_of_equals_and_names_real_experts_whatever_the_scores(device):
    scores = torch.randn(70, 12)
    scores[:3] = torch.tensor([[0.0], [torch.nan], [-torch.inf]])
    chosen = routing.top_k(scores.to(device), 3).cpu()
    assert chosen[:3].tolist() == [[0, 1, 2]] * 3
    assert torch.equal(chosen[3:], scores[3:].topk(3).indices)


def routes(tokens, count):
    """Of six experts, the first, the last and one between get no token."""
    return torch.tensor([1, 2, 4])[torch.rand(tokens, 3).argsort()[:, :count]]


class GarbageForIdleExperts(TorchDispatchMode):
    """`grouped_mm` as some GPUs run it: an expert with no rows gets no defined gradient."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **kwargs or {})
        if op is torch.ops.aten._grouped_mm.default and out.ndim == 3:
            for expert in (0, 3, 5):
                out[expert].fill_(torch.nan)
        return out


@pytest.mark.parametrize(("dtype", "tokens"), [(torch.float32, 520), (torch.bfloat16, 9)], ids=["fp32", "bf16"])
def test_grouped_experts_equal_the_loop(device, dtype, tokens):
    chosen = routes(tokens, 2)

    def mix(hidden, weights, gate_up, down):
        return experts.mix(hidden, chosen.to(hidden.device), weights, gate_up, down, lambda x: x)

    with GarbageForIdleExperts(), Work() as work:
        assert_agree(mix, device, dtype, (tokens, 8), (tokens, 2), (6, 16, 8), (6, 8, 8))
    assert work.launches["_grouped_mm"]


@pytest.mark.parametrize("transposed", [False, True])
def test_qat_runs_transformers_experts_grouped_with_their_biases(gpu, transposed):
    chosen = routes(9, 2)

    def mix(hidden, weights, gate_up, gate_up_bias, down, down_bias):
        module = SimpleNamespace(gate_up_proj=gate_up, gate_up_proj_bias=gate_up_bias, down_proj=down)
        vars(module).update(down_proj_bias=down_bias, is_transposed=transposed, _apply_gate=swiglu)
        return qat._experts_forward(module, hidden, chosen.to(hidden.device), weights)

    gate_up = (6, 32, 64) if transposed else (6, 64, 32)
    with Work() as work:
        assert_agree(mix, gpu, torch.float32, (9, 32), (9, 2), gate_up, (6, 64), (6, 32, 32), (6, 32))
    assert work.launches["_grouped_mm"]


@pytest.mark.parametrize(
    ("dtype", "width", "learning"),
    [(torch.bfloat16, 32, True), (torch.bfloat16, 32, False), (torch.float32, 32, False), (torch.bfloat16, 12, False)],
    ids=["learning", "decoding", "decoding in fp32", "decoding at a width that grouped_mm refuses"],
)
def test_experts_never_wait_for_the_host(dtype, width, learning):
    shapes = [(9, width), (9, 16), (16, 2 * width, width), (16, width, width)]
    hidden, logits, *weights = (torch.empty(s, dtype=dtype, device="meta", requires_grad=True) for s in shapes)
    with torch.set_grad_enabled(learning), Work() as work:
        out = experts.mix(hidden, *experts.route(logits, 2, True, None), *weights, lambda x: x)
        if learning:
            out.sum().backward()
    assert work.launches["top_k"] == 1
    assert not work.syncs


def test_each_kernel_compiles_for_an_h100_at_a_real_size():
    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="meta", requires_grad=dtype == torch.bfloat16)

    with compiled_for_h100() as kernels, TritonForTwins():
        angles = empty(32, 128, dtype=torch.float32)
        queries = rotate(rms_norm(empty(32, 40, 128)[:, :16], empty(128), 1e-6), angles, angles)
        chosen, weights = experts.route(empty(32, 128), 8, True, None)
        mixed = experts.mix(queries.flatten(1), chosen, weights, empty(128, 1536, 2048), empty(128, 2048, 768), abs)
        target_logprobs(mixed @ empty(2048, 151936), chosen[:, 0], 151669, 1.0)[0].sum().backward()
    forward = {"_rms_norm", "_rotate", "_top_k", "_sort_by_expert", "_glu", "_combine", "_normalize"}
    backward = {"_rms_norm_backward", "_glu_backward", "_logprob_backward"}
    assert {kernel.name for kernel in kernels} == forward | backward
