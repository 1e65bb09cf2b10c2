"""Each C++ kernel against its PyTorch form, which is what fp64 runs."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

from ninefold.rl import mx
from ninefold.rl.models.kernels import linear as linear_kernels
from ninefold.rl.models.kernels import native
from ninefold.rl.models.kernels.attention import Runs, attend
from ninefold.rl.models.kernels.layers import rms_norm, rotate, swiglu
from ninefold.rl.models.kernels.linear import linear
from ninefold.rl.models.kernels.softmax import target_logprobs

TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 1e-2}
# The kernels choose their vector width from the instructions that they are built for.
NARROWER = {"AVX512": ["-mno-avx512f", "-mno-avx2"], "AVX2": ["-mno-avx2"]}
TARGETS = ["", *NARROWER.get(torch.backends.cpu.get_cpu_capability(), [])]


@pytest.fixture(scope="module", params=TARGETS)
def target(request):
    if not shutil.which("c++"):
        pytest.skip("there is no C++ compiler")
    if request.param and not request.config.getoption("--thorough"):
        pytest.skip("it builds the kernels again; run it with --thorough")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CXX", f"c++ {request.param}")
        native.library.cache_clear()
        yield
    native.library.cache_clear()


@pytest.fixture(params=TOLERANCES, ids=["fp32", "bf16"])
def dtype(request, target):
    assert native.library(request.param) is not None
    torch.manual_seed(0)
    return request.param


def assert_agree(function, dtype, *shapes, spread=1.0):
    """On the output and on the gradient of each input."""
    inputs = [(spread * torch.randn(shape)).to(dtype) for shape in shapes]
    upstream = torch.randn(function(*inputs).shape).to(dtype)
    results = []
    for kind in (dtype, torch.float64):
        leaves = [tensor.to(kind).clone().requires_grad_() for tensor in inputs]
        out = function(*leaves)
        results.append([out, *torch.autograd.grad(out, leaves, upstream.to(out.dtype))])
    for fast, plain in zip(*results, strict=True):
        assert (fast - plain).abs().max() <= TOLERANCES[dtype] * plain.abs().max()


@pytest.mark.parametrize("shape", [(3, 2, 16), (700, 96)])
def test_rms_norm(dtype, shape):
    assert_agree(lambda x, weight: rms_norm(x, weight, 0.1), dtype, shape, shape[-1:])


@pytest.mark.parametrize("spread", [1, 100])
def test_swiglu(dtype, spread):
    assert_agree(swiglu, dtype, (300, 2, 160), spread=spread)


@pytest.mark.parametrize("width", [16, 48])
def test_rotate(dtype, width):
    angles = 6 * torch.rand(300, width // 2)
    cos, sin = angles.cos().repeat(1, 2), torch.cat([-angles.sin(), angles.sin()], 1)
    assert_agree(lambda x: rotate(x, cos, sin), dtype, (300, 3, width))


@pytest.mark.parametrize("used", [325, 320, 313, 5])
@pytest.mark.parametrize("spread", [1, 50])
def test_target_logprobs(dtype, used, spread):
    targets, logits = torch.randint(used, (200,)), (spread * torch.randn(200, 325)).to(dtype)
    assert_agree(lambda x: target_logprobs(x, targets, used, 0.7)[0], dtype, logits.shape, spread=spread)
    fast, plain = (target_logprobs(x, targets, used, 0.7)[1] for x in (logits, logits.double()))
    assert (fast - plain).abs().max() < 1e-4


@pytest.mark.parametrize("rows", [1, 16, 17, 48])
@pytest.mark.parametrize("outputs", [3, 1001])
def test_linear(dtype, rows, outputs):
    x, weight, bias = (torch.randn(shape).to(dtype) for shape in ((rows, 96), (outputs, 96), outputs))
    with torch.no_grad():
        fast, plain = linear(x, weight, bias), x.double() @ weight.double().T + bias
    assert (fast - plain).abs().max() <= TOLERANCES[dtype] * plain.abs().max()


@pytest.fixture
def own_matmul(target, monkeypatch):
    monkeypatch.setattr(linear_kernels, "_mkl_is_slow", lambda: True)
    monkeypatch.setattr(linear_kernels, "_NARROWEST_FOR_OWN_MATMUL", 0)


# Each axis is in turn shorter than a tile, and longer than a block.
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 1, 1), (1700, 35, 5), (7, 610, 300), (600, 96, 610)])
def test_a_linear_layer_with_gradients(own_matmul, rows, outputs, inputs):
    assert_agree(linear, torch.float32, (rows, inputs), (outputs, inputs), (outputs,))


@pytest.mark.parametrize("rows", [0, 50])
def test_a_linear_layer_adds_its_gradient_in_place(own_matmul, rows):
    x = torch.randn(rows, 80)[:, ::2]
    weight = torch.randn(33, 40, requires_grad=True)
    gradient = torch.ones(33, 40)
    linear(x, weight, gradient=gradient).sum().backward()
    torch.testing.assert_close(gradient, 1 + x.sum(0).expand(33, -1))
    assert weight.grad is None


def random_runs(nodes):
    rng = np.random.default_rng(0)
    paths = np.stack([rng.permutation(nodes)[:100] for _ in range(4)])
    counts = np.array([70, 1, 2, 9, 33, 1, 3])
    return Runs(paths, rng.integers(4, size=7), np.array([0, 99, 0, 40, 67, 0, 17]), counts, torch.device("cpu"))


@pytest.mark.parametrize(("heads", "key_heads", "width"), [(4, 4, 16), (2, 1, 32), (9, 3, 64), (40, 1, 128)])
@pytest.mark.parametrize("window", [None, 2, 21])
def test_attention(dtype, heads, key_heads, width, window):
    runs, keys = random_runs(150), (150, key_heads, width)
    assert_agree(lambda q, k, v: attend(q, k, v, runs, width**-0.5, window), dtype, (128, heads, width), keys, keys)


@pytest.mark.parametrize("window", [None, 1, 21, 1000])
def test_the_pytorch_attention_is_a_softmax_along_each_path(window):
    runs, (query, key, value) = random_runs(150), torch.randn(3, 150, 1, 8, dtype=torch.float64)
    expected = [
        (key[seen, 0] @ query[index, 0]).softmax(0) @ value[seen, 0]
        for index, seen in enumerate(
            runs.paths[sequence, : first + step + 1][-(window or 0) :]
            for sequence, first, count in zip(runs.sequences, runs.first_positions, runs.counts, strict=True)
            for step in range(count)
        )
    ]
    assert torch.allclose(attend(query, key, value, runs, 1.0, window)[: len(expected), 0], torch.stack(expected))


@pytest.mark.parametrize("format", ["mxfp4", "mxfp8"])
def test_the_quantiser_gives_the_same_values(dtype, format):
    values = torch.randn(4000, 32) * 2.0 ** torch.randint(-135, 90, (4000, 1))
    values[:64] = torch.randint(-56, 57, (64, 32)) / 8
    values[64:68, 0] = torch.tensor([torch.nan, torch.inf, -torch.inf, 448])
    values[68], values[69, 31], values[70, 13] = 0, torch.nan, torch.nan
    values = values.to(dtype)
    plain = mx._quantize(values, format)[0].flatten(1).to(dtype)
    torch.testing.assert_close(mx.fake_quantize(values, format), plain, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_without_a_compiler_it_says_so_and_goes_on(compiler):
    code = "import torch, ninefold.rl.mx as mx; print(mx.fake_quantize(torch.full([32], 5.0), 'mxfp4')[0].item())"
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"CXX": compiler}, capture_output=True, text=True
    )
    assert done.stdout == "4.0\n"
    assert "Could not compile the CPU kernels" in done.stderr
