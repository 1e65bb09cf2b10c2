import pytest
import torch

from ninefold.rl.mx import fake_quantize, move_off_ties, pack_mxfp4

ScaleCalculationMode = pytest.importorskip("torchao.prototype.mx_formats.config").ScaleCalculationMode
torchao = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
ORACLE = {
    "mxfp4": (torch.float4_e2m1fn_x2, 32, ScaleCalculationMode.EVEN),
    "mxfp8": (torch.float8_e4m3fn, 32, ScaleCalculationMode.RCEIL),
}


def block(*values):
    return torch.tensor([*values] + [0.0] * (32 - len(values)))


def awkward_values():
    """Wide ranges within and between blocks, exact ties, and largest values on the edges of both scale rules."""
    torch.manual_seed(0)
    spread = torch.randn(4, 256, 64) * 2.0 ** torch.randint(-40, 40, (4, 256, 1)) * 2.0 ** torch.randint(-12, 1, (64,))
    ties = torch.randint(-512, 513, (4, 256, 64)) / 64
    edges = torch.randn(4, 256, 64).clamp(-1, 1)
    edges[..., ::32] = 1 + torch.arange(256)[:, None] / 128
    return torch.cat([spread, ties, edges, torch.zeros(1, 256, 64)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ORACLE)
def test_equals_torchao_value_for_value(name, dtype, device):
    values = awkward_values().to(dtype)
    expected = torchao.MXTensor.to_mx(values, *ORACLE[name]).dequantize(dtype)
    assert torch.equal(fake_quantize(values.to(device), name).cpu(), expected)


def test_packed_scales_and_codes_equal_torchao():
    values = awkward_values()
    scales, codes = (part.view(torch.uint8) for part in torchao.to_mx(values, *ORACLE["mxfp4"]))
    own_codes, own_scales = pack_mxfp4(values)
    assert torch.equal(own_scales, scales)
    for shift in (0, 4):
        own, theirs = own_codes >> shift & 15, codes >> shift & 15
        negative_zero = theirs == 8
        assert torch.equal(own, theirs.masked_fill(negative_zero, 0))


def test_ties_go_to_even_and_the_top_saturates():
    given = block(6.9, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -0.1, -5)
    assert torch.equal(fake_quantize(given, "mxfp4"), block(6, 0, 1, 1, 2, 2, 4, 4, 0, -4))


def test_a_block_that_tops_at_seven_and_a_half_takes_the_larger_scale():
    assert torch.equal(fake_quantize(block(7.5, 0.5, 1), "mxfp4"), block(8, 0, 1))
    assert pack_mxfp4(block(7.5))[1].tolist() == [128]


@pytest.mark.parametrize("name", ORACLE)
def test_fp64_rounds_as_fp32_does(name):
    values = awkward_values()
    assert torch.equal(fake_quantize(values.double(), name).float(), fake_quantize(values, name))


@pytest.mark.parametrize("name", ORACLE)
def test_gradients_pass_straight_through(name):
    values, upstream = block(6.9, 0.01, -3).requires_grad_(), torch.arange(32.0)
    fake_quantize(values, name).backward(upstream)
    assert torch.equal(values.grad, upstream)


@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
@pytest.mark.parametrize("name", ORACLE)
def test_a_value_that_is_not_finite_is_not_hidden(name, bad):
    result = fake_quantize(torch.cat([block(bad, 1), block(1)]), name)
    assert result[:32].isnan().all()
    assert torch.equal(result[32:], block(1))


def test_refuses_a_ragged_block_and_an_unknown_format():
    with pytest.raises(ValueError, match="multiple of 32"):
        fake_quantize(torch.ones(33), "mxfp4")
    with pytest.raises(ValueError, match="mxfp4 or mxfp8"):
        fake_quantize(torch.ones(32), "int4")


def test_values_moved_off_ties_round_as_before_even_after_a_small_update():
    weight = awkward_values().bfloat16().float()
    rounded = fake_quantize(weight, "mxfp4")
    moved = move_off_ties(weight)
    assert torch.equal(moved.bfloat16().float(), moved)
    assert ((moved - weight).abs() <= weight.abs() / 128).all()
    assert torch.equal(move_off_ties(moved), moved)
    for factor in (1 - 1e-5, 1, 1 + 1e-5):
        assert torch.equal(fake_quantize(moved * factor, "mxfp4"), rounded)
    assert not torch.equal(fake_quantize(weight * (1 + 1e-5), "mxfp4"), rounded)


def test_only_ties_are_moved():
    moved = move_off_ties(block(6, 2.5, -3.5, 0.25, 2, 2.4))
    assert moved.tolist() == block(6, 2.5 - 2**-6, -3.5 - 2**-6, 0.25 - 2**-10, 2, 2.4).tolist()
