"""The GPU's attention over token trees: its block mask, and FlexAttention against the twin."""

import functools
import random

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention import flex_attention as flex_module
from torch.utils.checkpoint import checkpoint

from ninefold.rl.models.forward_stats import ForwardStats
from ninefold.rl.models.kernels import flex
from ninefold.rl.models.kernels.block_mask import BLOCK, attends
from ninefold.rl.models.packing import TrainingSample, pack
from support.inductor import GraphRecorder, compile_for_h100
from support.models import make_policy, random_samples
from support.pretend import Work

SCALE = 0.3


def micro_batch(samples, device="cpu"):
    (batch,) = pack(samples, 1 << 20, True, False, torch.device(device), None)
    return batch


def forked(prompt, reply, rows=3):
    return [TrainingSample([9] * prompt + [row] * (reply + 1), [prompt + reply]) for row in range(rows)]


def dense_mask(batch, size, window):
    """Every token of the samples is trained, so their predictors are their paths."""
    dense = np.zeros((size, size), dtype=bool)
    for path in batch.predictors.split([len(sample.trained) for sample in batch.samples]):
        seen = np.tri(len(path), dtype=bool) & ~np.tri(len(path), k=-(window or size), dtype=bool)
        dense[np.ix_(path.numpy(), path.numpy())] |= seen
    return dense


def listed(counts, indices):
    blocks = np.zeros(indices.shape, dtype=bool)
    for row, count in enumerate(counts.tolist()):
        blocks[row, indices[row, :count].numpy()] = True
    assert blocks.sum() == counts.sum()
    return blocks


@pytest.mark.parametrize("window", [None, 1, 128, 129, 255, 256, 300])
def test_the_block_mask_is_the_dense_mask(window):
    rng = random.Random(window or 0)
    trees = [random_samples(rng, rng.randint(1, 6), rng.choice([40, 300, 700])) for _ in range(6)]
    # Forks and ends on the edge of a block, and to either side of it.
    for shift in (-1, 0, 1):
        rows = [[9] * (384 + shift) + [row] * 257 for row in range(2)]
        trees.append([TrainingSample(row, range(1, len(row))) for row in rows])
    for samples in trees:
        batch = micro_batch(samples)
        mask = batch.mask(window)
        dense = dense_mask(batch, mask.size, window)
        nodes = torch.arange(mask.size)
        assert np.array_equal(attends(nodes[:, None], nodes, *mask[:3]).numpy(), dense)

        by_block = dense.reshape(-1, BLOCK, mask.size // BLOCK, BLOCK)
        partial = listed(mask.kv_num_blocks, mask.kv_indices)
        full = listed(mask.full_kv_num_blocks, mask.full_kv_indices)
        assert np.array_equal(full, by_block.all((1, 3)))
        needed = by_block.any((1, 3)) & ~full
        assert (partial >= needed).all()
        assert not (partial & full).any()
        # Only under a window may a block be listed for nothing, and then only one with a fork in it.
        forks = np.diff(mask.subtree_ends.numpy().reshape(-1, BLOCK)).any(1)
        assert not (partial & ~needed & ~(forks[:, None] | forks if window else np.False_)).any()
        assert np.array_equal(listed(mask.q_num_blocks, mask.q_indices), partial.T)
        assert np.array_equal(listed(mask.full_q_num_blocks, mask.full_q_indices), full.T)


def test_the_lists_for_the_backward_pass_are_those_that_pytorch_would_derive():
    mask = micro_batch(forked(300, 200)).mask(400)
    derived = flex_module.BlockMask.from_kv_blocks(*(part[None, None] for part in mask[3:7]))
    for name in mask._fields[7:]:
        assert torch.equal(getattr(derived, name)[0, 0], getattr(mask, name)), name


def results(attend, batch, heads, key_heads, head_dim, dtype=torch.float32):
    """Return the output, the three gradients and the largest logits, on inputs that bf16 holds exactly."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(len(batch.tokens), count, head_dim) for count in (heads, key_heads, key_heads, heads)]
    drawn = [torch.randn(shape, generator=generator).bfloat16() for shape in shapes]
    *inputs, upstream = (x.to(batch.tokens.device, dtype).requires_grad_() for x in drawn)
    batch.stats = ForwardStats(threshold=1e-9)
    out = attend(*inputs)
    return [
        x.detach().cpu().double() for x in (out, *torch.autograd.grad(out, inputs, upstream), batch.stats.logits[0])
    ]


def assert_equals_the_twin(attend, batch, window, *heads, dtype=torch.float32):
    twin = micro_batch(batch.samples)
    expected = results(lambda *qkv: twin.attend(0, *qkv, SCALE, window), twin, *heads, dtype=torch.float64)
    tolerance = 1e-5 if dtype == torch.float32 else 2e-2
    for ours, theirs in zip(results(attend, batch, *heads, dtype=dtype), expected, strict=True):
        assert (ours - theirs).abs().max() <= tolerance * theirs.abs().max()


@pytest.mark.parametrize(
    ("heads", "window", "dtype"),
    [((4, 2, 16), None, torch.float32), ((3, 1, 6), 270, torch.float32), ((2, 2, 24), 5, torch.bfloat16)],
)
def test_the_gpu_path_equals_the_twin_under_activation_checkpointing(gpu, heads, window, dtype):
    batch = micro_batch(forked(300, 110), gpu)

    def attend(*qkv):
        return checkpoint(batch.attend, 0, *qkv, SCALE, window, use_reentrant=False)

    assert_equals_the_twin(attend, batch, window, *heads, dtype=dtype)


def test_latent_attention_with_padded_heads_and_its_measurements_equal_the_cpus(gpu):
    def forward(device):
        policy = make_policy("kimi_linear", precision="fp32", quantize=False, device=device)
        (batch,) = policy.micro_batches(forked(5, 3))
        batch.stats = ForwardStats(balance=True, threshold=1e-9)
        with Work() as work, torch.no_grad():
            features = policy.network.features(batch)
        assert "copy to the host" not in work.syncs
        batch.stats.move_to_host()
        return features.cpu(), batch.stats.logits[1], batch.stats.histograms[1].sum(1)

    torch.testing.assert_close(forward(gpu), forward("cpu"), atol=1e-4, rtol=1e-4)


@pytest.fixture
def compile_with(monkeypatch):
    """Gives a function that sends CPU tensors the way of cuda's, through a backend of `torch.compile`."""

    def use(backend):
        monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
        monkeypatch.setattr(flex, "_run_stand_in", flex._run_compiled)
        monkeypatch.setattr("ninefold.rl.models.kernels.gpu.ops.covers", lambda x: x.dtype != torch.float64)

    flex._compiled.cache_clear()
    yield use
    flex._compiled.cache_clear()
    torch._dynamo.reset()


@pytest.fixture
def unfused(monkeypatch):
    """On a CPU, PyTorch refuses gradients and largest logits, though its unfused FlexAttention computes both."""
    options = flex_module._apply_kernel_options

    def as_on_cuda(query, key, value, return_lse, given, wanted):
        return options(query, key, value, return_lse, given) | {
            "OUTPUT_LOGSUMEXP": True,
            "OUTPUT_MAX": wanted.max_scores,
        }

    monkeypatch.setattr(flex_module, "_validate_device", lambda *_: None)
    monkeypatch.setattr(flex_module, "_apply_kernel_options", as_on_cuda)


def test_flex_attention_equals_the_twin_and_one_graph_serves_every_tree_and_window_of_a_size(compile_with, unfused):
    counter = CompileCounterWithBackend("aot_eager")
    compile_with(counter)
    for samples, window in [(forked(300, 110), None), (forked(20, 50, rows=5), 33)]:
        batch = micro_batch(samples)

        def attend(*qkv, batch=batch, window=window):
            return checkpoint(batch.attend, 0, *qkv, SCALE, window, use_reentrant=False)

        assert_equals_the_twin(attend, batch, window, 3, 1, 6)
    assert counter.frame_count == 1


def test_more_graphs_than_pytorch_allows_by_default_are_all_compiled(long_trial, compile_with):
    counter = CompileCounterWithBackend("eager")
    compile_with(counter)
    batch = micro_batch(forked(5, 1))
    count = torch._dynamo.config.recompile_limit + 1
    for heads in range(1, count + 1):
        batch.attend(0, *torch.ones(3, 8, heads, 16), SCALE)
    assert counter.frame_count == count


def test_the_fused_kernel_which_skips_unlisted_blocks_equals_the_twin(long_trial, compile_with):
    compile_with("inductor")
    for window in (None, 270):
        batch = micro_batch(forked(420, 200))
        inputs = [torch.randn(len(batch.tokens), heads, 24) for heads in (6, 2, 2)]
        expected = batch.attend(0, *(x.double() for x in inputs), SCALE, window)
        assert (batch.attend(0, *inputs, SCALE, window) - expected).abs().max() < 1e-5


@pytest.mark.parametrize("heads", [(32, 8, 128), (8, 4, 192), (3, 1, 6)])
def test_both_kernels_compile_for_an_h100(long_trial, compile_with, unfused, heads, tmp_path):
    recorder = GraphRecorder()
    compile_with(recorder.backend)
    batch = micro_batch(forked(300, 110))
    results(lambda *qkv: batch.attend(0, *qkv, SCALE), batch, *heads, dtype=torch.bfloat16)
    (forward,), (backward,) = (compile_for_h100(graph, tmp_path) for graph in recorder.graphs)
    assert "flex_attention" in forward
    assert "flex_attention_backward" in backward


@pytest.mark.parametrize("window", [None, 4096])
def test_at_32k_nothing_is_quadratic_and_the_host_never_waits(window):
    batch = micro_batch(forked(8192, 8192), "meta")
    batch.stats = ForwardStats(threshold=100)
    inputs = [
        torch.empty(32768, heads, 128, dtype=torch.bfloat16, device="meta").requires_grad_() for heads in (4, 1, 1)
    ]
    with Work() as first:
        batch.attend(0, *inputs, SCALE, window)
    with Work() as later:
        out = batch.attend(1, *inputs, SCALE, window)
        torch.autograd.grad(out, inputs, out)
    assert not first.syncs + later.syncs
    assert max(np.prod(shape) for _, shape in first.outputs + later.outputs) == inputs[0].numel()
    assert later.launches == {"flex_attention": 1, "flex_attention_backward": 1, "amax": 1, "maximum": 1}
    assert "_runs" not in vars(batch)
