import pytest
import torch

from ninefold.rl import mx
from support.pretend import Work
from support.triton_kernels import compiled_for_h100, interpreted

kernels = pytest.importorskip("ninefold.rl.models.kernels.gpu.mx", exc_type=ImportError)
FORMATS = {"mxfp4": 4, "mxfp8": 8}


def hard_blocks(dtype):
    """Blocks at every exponent, subnormal ones included, with ties, zeros, NaNs and infinities."""
    exponents = torch.arange(-149, 128, dtype=torch.float64)[:, None]
    spread = torch.randn(len(exponents), 32) * 2.0**exponents * 2.0 ** torch.randint(-12, 1, (32,))
    ties = torch.randint(-512, 513, (len(exponents), 32)) / 512 * 2.0**exponents
    # Both rules change the scale where the largest value is 1.75 times a power of two, or a few steps above it.
    tops = (
        1.75 * 2.0 ** exponents[[23, 30, 31, 32, 90, 124, 125, 141, 149, 153, 157, 161, 173, 221, 222, 276]]
    ).float()
    tops = (tops.view(torch.int32) + torch.arange(-2, 46, dtype=torch.int32)).view(torch.float32).reshape(-1, 1)
    edges = torch.cat([tops, tops * torch.rand(len(tops), 31) * 2.0 ** torch.randint(-20, 1, (31,))], 1)
    special = torch.randn(5, 32)
    special[:3, 7] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    special[3:] = torch.tensor([[0.0], [-0.0]])
    return torch.cat([spread.float(), ties.float(), edges, special]).to(dtype)


def assert_same_bits(actual, expected):
    """Any NaN equals any other."""
    assert torch.equal(actual.isnan(), expected.isnan())
    actual, expected = (each.masked_fill(each.isnan(), 0).view(torch.uint8) for each in (actual, expected))
    assert torch.equal(actual, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", FORMATS)
def test_the_kernel_equals_its_twin_bit_for_bit(name, dtype):
    blocks = hard_blocks(dtype)
    with interpreted():
        actual = kernels.fake_quantize(blocks, FORMATS[name])
    assert_same_bits(actual, mx._rounded(blocks, name))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", FORMATS)
def test_a_gpu_rounds_as_a_cpu_does_in_one_launch(name, dtype, gpu):
    blocks = hard_blocks(dtype)
    on_device = blocks.to(gpu).requires_grad_()
    with Work() as work:
        actual = mx.fake_quantize(on_device, name)
    assert (work.launches, work.syncs) == ({"fake_quantize": 1}, {})
    assert_same_bits(actual.detach().cpu(), mx._rounded(blocks, name))
    upstream = torch.randn_like(blocks)
    actual.backward(upstream.to(gpu))
    assert torch.equal(on_device.grad.cpu(), upstream)


@pytest.mark.parametrize("bits", FORMATS.values())
def test_the_kernel_compiles_and_keeps_subnormals(bits):
    with compiled_for_h100() as compiled:
        kernels.fake_quantize(torch.empty(32, 2560, dtype=torch.bfloat16, device="meta"), bits)
    assert ".ftz" not in compiled[0].asm["ptx"]
    assert ".approx" not in compiled[0].asm["ptx"]
