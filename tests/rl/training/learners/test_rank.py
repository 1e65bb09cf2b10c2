"""What one rank of two sends, computes and keeps. It runs in this process, as if the other held the same values."""

import functools
import gc
import weakref
from collections import Counter

import pytest
import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

from ninefold.harnesses.tokens.scratch_tokenizer import byte_renderer
from ninefold.rl.algorithms.losses import sft_loss
from ninefold.rl.models import qat
from ninefold.rl.models.flat import FlatLayout
from ninefold.rl.models.forward.decoder import Decoder
from ninefold.rl.models.lora import Lora, LoraConfig
from ninefold.rl.models.packing import TrainingSample
from ninefold.rl.models.policy import PolicySpec
from ninefold.rl.models.storage.base import StartingModel
from ninefold.rl.models.storage.store import ModelStore
from ninefold.rl.training.learners import teacher_cache
from ninefold.rl.training.learners.rank import Rank
from ninefold.rl.training.learners.shards import Training
from ninefold.rl.training.optim.optimizers import OptimConfig
from support.models import model_config, random_weights

CONFIG = model_config("llama", tie_word_embeddings=True)
WEIGHTS = random_weights(CONFIG)
IN_LAYERS = sum(weight.numel() for name, weight in WEIGHTS.items() if ".layers." in name)
OUTSIDE = sum(weight.numel() for weight in WEIGHTS.values()) - IN_LAYERS
IN_MLPS = sum(weight.numel() for name, weight in WEIGHTS.items() if ".mlp." in name)
SHARE = [[TrainingSample([token] * 8, range(1, 8))] for token in range(3)]


class Wire(TorchDispatchMode):
    """Counts the values in each collective's whole tensor, by dtype."""

    def __init__(self):
        super().__init__()
        self.values = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **kwargs or {})
        name = op.overloadpacket.__name__
        if name == "_allgather_base_":
            self.values["gather", args[0].dtype] += args[0].numel()
            args[0].view(2, -1).copy_(args[1].flatten().clone())
        elif name == "_reduce_scatter_base_":
            self.values["reduce", args[1].dtype] += args[1].numel()
            args[0].view(-1).copy_(args[1].view(2, -1)[0])
        elif name == "allreduce_":
            self.values["reduce", args[0][0].dtype] += args[0][0].numel()
        return out


@pytest.fixture
def wire():
    with Wire() as wire:
        yield wire


@pytest.fixture
def rank(wire):
    distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    rank = Rank(0, 2, torch.get_num_threads(), 60)
    rank._mesh = init_device_mesh("cpu", (2,))
    yield rank
    distributed.destroy_process_group()


@pytest.fixture
def quantized(monkeypatch):
    """The size of each weight that is rounded."""
    sizes = []
    quantize = qat.quantize_weight
    monkeypatch.setattr(qat, "quantize_weight", lambda rows, *rest: sizes.append(rows.numel()) or quantize(rows, *rest))
    return sizes


@functools.cache
def model_store(adapted):
    base = StartingModel(CONFIG, byte_renderer(), lambda: WEIGHTS)
    return ModelStore(base, Lora(LoraConfig(rank=2), base, "base", 0) if adapted else None)


def load(rank, adapted=False, recompute=False):
    spec = PolicySpec(CONFIG, 32, True, "bf16", recompute=recompute)
    training = Training(OptimConfig("adamw", lr=1e-2), 5, 1.0, teacher_cache.working_copies(None, 2, adapted))
    rank.load(model_store(adapted), None, spec, training)


def step(rank):
    rank.call("backward", SHARE, 42, sft_loss, 0)
    assert rank.call("update")["grad_norm"] > 0


@pytest.mark.parametrize(("adapted", "recompute"), [(False, False), (False, True), (True, True)])
def test_a_step_rounds_the_ranks_rows_once_and_gathers_them_in_bf16(
    rank, wire, quantized, adapted, recompute, monkeypatch
):
    passes = Counter()
    run_layer, run_head = Decoder._layer, Decoder.logits
    monkeypatch.setattr(Decoder, "_layer", lambda *given: passes.update(["layer"]) or run_layer(*given))
    monkeypatch.setattr(Decoder, "logits", lambda *given: passes.update(["head"]) or run_head(*given))
    load(rank, adapted, recompute)
    quantized.clear()
    step(rank)
    assert sum(quantized) == IN_MLPS // 2
    assert passes == {"layer": len(SHARE) * CONFIG.num_hidden_layers * (1 + recompute), "head": len(SHARE)}
    reduced = OUTSIDE + len(SHARE) * IN_LAYERS
    if adapted:
        reduced = sum(factor.numel() for factor in model_store(adapted).lora.factors.values())
    # A layer is gathered for its forward pass, and again for its backward pass.
    gathered = OUTSIDE + 2 * len(SHARE) * IN_LAYERS
    assert wire.values == {("gather", torch.bfloat16): gathered, ("reduce", torch.float32): reduced}


def test_publishing_gathers_the_working_copy_once_and_later_updates_leave_it_alone(rank, wire, quantized):
    load(rank)
    quantized.clear()
    _, published = rank.share_weights()
    assert (wire.values, quantized) == ({("gather", torch.bfloat16): OUTSIDE + IN_LAYERS}, [])
    before = published.copy()
    step(rank)
    assert (published == before).all()
    assert (rank.share_weights()[1] != before).any()


def test_no_whole_layer_waits_in_memory_for_the_backward_pass(rank, monkeypatch):
    storages = []
    join = FlatLayout.joined

    def watched_join(layout, weights):
        blocks = join(layout, weights)
        storages.extend(weakref.ref(whole.untyped_storage()) for name, whole in blocks.items() if ".layers." in name)
        return blocks

    def loss(*given):
        assert storages
        assert sum(storage().nbytes() for storage in storages if storage() is not None) == 0
        return sft_loss(*given)

    monkeypatch.setattr(FlatLayout, "joined", watched_join)
    load(rank)
    rank.call("backward", SHARE, 42, loss, 0)


@pytest.mark.parametrize("adapted", [False, True])
def test_teachers_are_read_once_and_kept_as_rows_in_bf16(rank, quantized, adapted, tmp_path, monkeypatch):
    store = model_store(adapted)
    folders = [tmp_path / name for name in "abc"]
    reads = []
    monkeypatch.setattr(ModelStore, "has_adapter", lambda *_: adapted)
    monkeypatch.setattr(teacher_cache, "read_adapter", lambda folder: reads.append(folder) or store.lora.factors)
    load(rank, adapted)
    monkeypatch.setattr(StartingModel, "load", lambda *_: pytest.fail("the base was read again"))
    monkeypatch.setattr(ModelStore, "load", lambda _, folder, mesh: reads.append(folder) or half_of(WEIGHTS))
    quantized.clear()
    for folder in 2 * folders:
        rank.call("scores", SHARE[:1], 1.0, folder)
    assert reads == folders
    # Adapters take turns in one working copy.
    assert sum(quantized) == (6 if adapted else 3) * IN_MLPS // 2
    held = [rows.nbytes for teacher in rank._loaded._teachers._loaded.values() for rows in teacher.rows.values()]
    assert sum(held) == (1 if adapted else 3) * 2 * (IN_LAYERS + OUTSIDE) // 2


def half_of(weights):
    return {name: weight[: len(weight) // 2] for name, weight in weights.items()}


def test_gradients_go_with_the_update_and_a_stages_tensors_before_the_next_is_read(rank, monkeypatch):
    load(rank)
    rank.call("backward", SHARE, 42, sft_loss, 0)
    masters = list(rank._loaded._masters.named.values())
    gradients = [weakref.ref(master.grad.untyped_storage()) for master in masters]
    kept = [weakref.ref(tensor.untyped_storage()) for tensor in (*masters, *rank._loaded.model.rows.values())]
    del masters

    def read(*_):
        assert not any(storage() is not None for storage in kept)
        return half_of(WEIGHTS)

    gc.disable()
    try:
        rank.call("update")
        assert not any(storage() is not None for storage in gradients)
        assert all(storage() is not None for storage in kept)
        monkeypatch.setattr(ModelStore, "load", read)
        load(rank)
    finally:
        gc.enable()
