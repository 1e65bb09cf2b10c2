"""A model in one process and on ranks, side by side."""

import functools
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from ninefold.rl.algorithms.losses import LossConfig, policy_loss
from ninefold.rl.models.lora import Lora, LoraConfig
from ninefold.rl.models.packing import TrainingSample
from ninefold.rl.models.policy import Policy, PolicySpec
from ninefold.rl.models.storage.base import StartingModel
from ninefold.rl.models.storage.checkpoint import load_weights, save_checkpoint
from ninefold.rl.models.storage.store import ModelStore
from ninefold.rl.training.learners.local import LocalBackend
from ninefold.rl.training.learners.sharded import ShardedBackend
from ninefold.rl.training.optim.optimizers import OptimConfig
from support.models import grouped_rows, model_config, random_weights
from support.runs import renderer

LOSS = policy_loss(LossConfig())
# Three micro-batches of different sizes: two for one rank, and one for the other.
SAMPLES = [*grouped_rows(), TrainingSample([31] * 60, [59], [1.0], [-3.0])]
LOAD_METRICS = ("busiest_rank", "busiest_rank_unbalanced", "expert_copies")


def on_both_backends(group, cluster, folder, family, adapted=False, precision="fp64", quantize=True, **options):
    """Make a model on disk, and its backends in one process and on the ranks. 33 rows do not divide evenly."""
    config = model_config(family, 33)
    save_checkpoint(folder / "base", config, random_weights(config), renderer())
    base = StartingModel(config, renderer(), functools.partial(load_weights, folder / "base"), folder / "base")
    store = ModelStore(base, Lora(LoraConfig(rank=2, alpha=4), base, "base", 0) if adapted else None)
    spec = PolicySpec(config, 33, quantize, precision, micro_batch_tokens=100, **options)
    backends = [LocalBackend(store), ShardedBackend(group, store)]
    return SimpleNamespace(store=store, spec=spec, backends=backends, folder=folder, cluster=cluster)


def learners(models, kind="adamw", **optim):
    config = OptimConfig(kind, lr=1e-2, weight_decay=0.1, max_grad_norm=0.1, **optim)
    return [backend.learner(None, models.spec, config, 5) for backend in models.backends]


def masters(models, learner, field="master"):
    folder = models.folder / type(learner).__name__
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    learner.start_saving(folder).result()
    files = [load_file(path) for path in sorted(folder.iterdir())]
    return {key: torch.cat([file[key] for file in files]) for key in files[0] if key.startswith(f"{field}/")}


def published(models, learner):
    """The weights as a rollout actor gets them: merged and quantised."""
    (data,) = models.cluster.wait([learner.publish().share(models.cluster)], 60)
    policy = Policy(models.spec, weightless=True)
    policy.update_weights(torch.tensor(data), 0)
    return policy.parameters


def assert_same_step(models, one, two, samples=SAMPLES):
    """Take a step with both learners. Returns the second's `LOAD_METRICS`."""
    before = masters(models, one)
    metrics = two.step(samples, LOSS)
    loads = {name: metrics.pop(name) for name in LOAD_METRICS if name in metrics}
    assert metrics == pytest.approx(one.step(samples, LOSS), rel=1e-6)
    after = masters(models, one)
    assert sum((after[name] - before[name]).norm() for name in after) > 0.01
    torch.testing.assert_close(masters(models, two), after, rtol=0, atol=1e-7)
    torch.testing.assert_close(published(models, two), published(models, one), rtol=0, atol=1e-7)
    assert two.version == one.version
    return loads
