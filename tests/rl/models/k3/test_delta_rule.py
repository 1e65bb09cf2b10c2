import numpy as np
import pytest
import torch

from ninefold.rl.models.k3.delta_rule import STRONGEST_DECAY, chunked, delta_rule, recurrent
from ninefold.rl.models.kernels.branches import Branches
from ninefold.rl.models.kernels.recurrence import recur


def inputs(length=53, decay=STRONGEST_DECAY, width=16):
    torch.manual_seed(0)
    q, k, v, z = torch.randn(4, 2, length, 3, width).double()
    unit = torch.nn.functional.normalize
    rest = torch.rand(2, length, 3).double(), torch.randn(2, 3, width, width).double()
    return [unit(q, dim=-1), unit(k, dim=-1), v, -decay * (4 * z - 3).sigmoid(), *rest]


def with_gradients(form, tensors):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    results = form(*leaves)
    total = sum((result * torch.arange(result.numel()).view(result.shape).sin().to(result)).sum() for result in results)
    return [*results, *torch.autograd.grad(total, leaves)]


def test_the_recurrence_is_the_formula():
    q, k, v, g, beta, state = (x[0] for x in inputs(1))
    erase = torch.eye(16) - beta[0, 0] * k[0, 0].outer(k[0, 0])
    expected = erase @ g[0, 0].exp().diag() @ state[0] + beta[0, 0] * k[0, 0].outer(v[0, 0])
    out, after = recurrent(*inputs(1))
    assert torch.allclose(after[0, 0], expected)
    assert torch.allclose(out[0, 0, 0], expected.T @ q[0, 0])


@pytest.mark.parametrize(
    ("length", "decay", "bounded"), [(53, 5, True), (16, 0.1, True), (3, 5, True), (53, 900, False)]
)
def test_in_fp64_chunks_equal_the_recurrence_in_outputs_and_gradients(length, decay, bounded):
    tensors = inputs(length, decay)
    found = with_gradients(lambda *each: chunked(*each, bounded), tensors)
    for own, expected in zip(found, with_gradients(recurrent, tensors), strict=True):
        assert (own - expected).abs().max() < 1e-11


@pytest.mark.parametrize("form", [chunked, delta_rule])
def test_in_bf16_the_strongest_decay_stays_finite_and_close(form, device):
    tensors = inputs(70, width=64)
    tensors[3].fill_(-STRONGEST_DECAY)
    short = [tensor.to(device, torch.bfloat16) for tensor in tensors]
    found = with_gradients(form, short if form is chunked else [*short[:-1], short[-1].float()])
    assert all(tensor.isfinite().all() for tensor in found)
    expected = recurrent(*tensors)[0]
    assert (found[0].cpu() - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("width", [16, 32])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float64, 1e-10), (torch.float32, 1e-5), (torch.bfloat16, 0.03)]
)
def test_each_node_of_a_tree_goes_on_from_its_parent_alone(width, dtype, tolerance, device):
    rng, parents = np.random.default_rng(0), np.arange(200) - 1
    for node in rng.choice(range(90, 200), 25):
        parents[node] = rng.integers(-2, node)
    q, k, v, g, beta, saved = inputs(200, 1, width)
    tensors, wanted, exact = (
        [torch.stack([q, k, v], 2)[0], g[0], beta[0]],
        [7, 199],
        torch.promote_types(dtype, torch.float32),
    )
    ends = []

    def one_by_one(qkv, g, beta):
        outputs, states = [], {-1: saved[:1], -2: saved[1:]}
        for node, parent in enumerate(parents):
            out, states[node] = delta_rule(*(x[None, None] for x in (*qkv[node], g[node], beta[node])), states[parent])
            outputs.append(out[0])
        ends.append(torch.cat([states[node] for node in wanted]))
        return [torch.cat(outputs)]

    def at_once(qkv, g, beta):
        branches = Branches(parents, 4, torch.device(device), np.array(wanted))
        out, states = recur(
            qkv.to(device, dtype), g.to(device, exact), beta.to(device, dtype), branches, saved.to(device, exact), True
        )
        ends.append(states.cpu())
        return [out.cpu()]

    pairs = [*zip(with_gradients(at_once, tensors), with_gradients(one_by_one, tensors), strict=True), ends]
    assert all((own - expected).norm() < tolerance * expected.norm() for own, expected in pairs)
