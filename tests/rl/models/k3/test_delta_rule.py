import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from ninefold.rl.models.k3.delta_rule import STRONGEST_DECAY, _installed_kernel, chunked, delta_rule, recurrent
from ninefold.rl.models.kernels import recurrence
from ninefold.rl.models.kernels.branches import Branches
from ninefold.rl.models.kernels.delta_gates import DeltaGates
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


def tree_against_single_steps(width, dtype, device, bounded=True, prefill=False):
    """The worst relative error of `recur` on a random tree, in outputs, kept states and any gradients."""
    rng = np.random.default_rng(0)
    parents = np.arange(200) - 1
    for node in rng.choice(range(90, 200), 25):
        parents[node] = rng.integers(-2, node)
    q, k, v, _, _, saved = inputs(200, 1, width)
    logits = [torch.randn(200, 3 * width) - 3, torch.randn(200, 3), torch.randn(3 * width) / 2, torch.randn(3) / 4]
    tensors = [torch.stack([q, k, v], 2)[0], *(x.double() for x in logits)]
    wanted = [7, 199]
    ends = []

    def one_by_one(qkv, *raw):
        gates = DeltaGates(*raw, bounded)
        g = gates.log_decay()
        outputs = []
        states = {-1: saved[:1], -2: saved[1:]}
        for node, parent in enumerate(parents):
            step = (x[None, None] for x in (*qkv[node], g[node], gates.beta()[node]))
            out, states[node] = delta_rule(*step, states[parent])
            outputs.append(out[0])
        ends.append(torch.cat([states[node] for node in wanted]))
        return [torch.cat(outputs)]

    def at_once(*leaves):
        qkv, *raw = (x.to(device, dtype) for x in leaves)
        branches = Branches(parents, 4, torch.device(device), np.array(wanted))
        before = saved.to(device, torch.promote_types(dtype, torch.float32))
        out, states = recur(qkv, DeltaGates(*raw, bounded), branches, before, prefill=prefill)
        ends.append(states.cpu())
        return [out.cpu()]

    with torch.set_grad_enabled(not prefill):
        found, expected = (
            form(*tensors) if prefill else with_gradients(form, tensors) for form in (at_once, one_by_one)
        )
    return max((own - right).norm() / right.norm() for own, right in [*zip(found, expected, strict=True), ends])


@pytest.mark.parametrize("width", [16, 32])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float64, 1e-10), (torch.float32, 1e-5), (torch.bfloat16, 0.03)]
)
def test_each_node_of_a_tree_goes_on_from_its_parent_alone(width, dtype, tolerance, device):
    assert tree_against_single_steps(width, dtype, device) < tolerance


@pytest.mark.parametrize("prefill", [False, True])
def test_so_it_does_with_kimi_linears_unbounded_decay(device, prefill):
    assert tree_against_single_steps(32, torch.bfloat16, device, bounded=False, prefill=prefill) < 0.03


@pytest.mark.parametrize("prefill", [False, True])
@pytest.mark.parametrize("bounded", [False, True])
def test_fla_is_given_raw_inputs_and_only_a_bounded_prefill_meets_flash_kdas_conditions(monkeypatch, bounded, prefill):
    calls = []

    def documented(q, k, v, z, beta, *, initial_state, cu_seqlens, A_log, dt_bias, lower_bound, scale, **flags):
        """`chunk_kda` as its manual describes it, with every `..._in_kernel` flag set."""
        calls.append(flags | {"grad_off": not torch.is_grad_enabled()})
        assert all(x.is_contiguous() for x in (q, k, v, z, beta, initial_state))
        z = z + dt_bias.view(z.shape[2:])
        rate = A_log.exp()[:, None]
        g = lower_bound * (rate * z).sigmoid() if lower_bound else -rate * torch.nn.functional.softplus(z)
        states = initial_state.mT if flags["state_v_first"] else initial_state
        parts = (x.split(cu_seqlens.diff().tolist(), 1) for x in (q, k, v, g, beta.sigmoid()))
        results = [delta_rule(*each, False) for each in zip(*parts, states[:, None], strict=True)]
        last = torch.cat([state for _, state in results])
        return scale * torch.cat([out for out, _ in results], 1), last.mT if flags["state_v_first"] else last

    monkeypatch.setattr(recurrence, "fla_kernel", lambda _: documented)
    assert tree_against_single_steps(16, torch.float64, "cpu", bounded, prefill) < 1e-6
    needed = ["use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel", "safe_gate"]
    assert {all(call[flag] for flag in needed) for call in calls} == {bounded}
    assert {(call["state_v_first"], call["grad_off"]) for call in calls} == {(prefill, prefill)}


def test_a_release_of_fla_that_would_ignore_the_flags_is_not_used(monkeypatch):
    def install(chunk_kda):
        monkeypatch.setitem(sys.modules, "fla.ops.kda", SimpleNamespace(chunk_kda=chunk_kda))
        return _installed_kernel.__wrapped__()

    assert install(lambda q, use_beta_sigmoid_in_kernel, state_v_first, **kwargs: None)
    with pytest.warns(UserWarning, match="too old"):
        assert install(lambda q, use_beta_sigmoid_in_kernel, transpose_state_layout, **kwargs: None) is None
