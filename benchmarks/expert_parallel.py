"""A learner's step on two ranks, with a router that favours one rank's experts: with hot experts copied, and not."""

import functools
import json
import random
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

from ninefold.core.cluster import Cluster, RayConfig, Resources
from ninefold.harnesses.tokens.scratch_tokenizer import byte_renderer
from ninefold.rl.algorithms.losses import sft_loss
from ninefold.rl.models.packing import TrainingSample
from ninefold.rl.models.policy import PolicySpec
from ninefold.rl.models.storage.base import StartingModel
from ninefold.rl.models.storage.checkpoint import load_weights, save_checkpoint, weights_of
from ninefold.rl.models.storage.store import ModelStore
from ninefold.rl.training.learners.base import LearnerConfig
from ninefold.rl.training.learners.sharded import LearnerGroup, ShardedBackend
from ninefold.rl.training.optim.optimizers import OptimConfig

LAYOUTS = {
    "FSDP2 alone": LearnerConfig(ranks=2),
    "expert parallel, no copies": LearnerConfig(ranks=2, expert_parallel=2, copy_experts=False),
    "expert parallel": LearnerConfig(ranks=2, expert_parallel=2),
}
_SIZES = {"vocab_size": 512, "hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4, "head_dim": 32}
_SIZES |= {"num_key_value_heads": 2, "num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 512}
_HOT_EXPERTS = 4
_SEQUENCES = 16
_LENGTH = 512
_TIMED_STEPS = 5


def skewed_model(folder: Path) -> ModelStore:
    """Write a model whose embeddings share a direction, which its routers read in favour of the first experts."""
    torch.manual_seed(0)
    config = Qwen3MoeConfig.from_dict(_SIZES | {"norm_topk_prob": True})
    weights = dict(weights_of(AutoModelForCausalLM.from_config(config)))
    weights["model.embed_tokens.weight"].normal_()[:, 0] = 4
    for name, weight in weights.items():
        if name.endswith("mlp.gate.weight"):
            weight[:, 0] = 0
            weight[:_HOT_EXPERTS, 0] = 0.15
    save_checkpoint(folder, config, weights, byte_renderer())
    return ModelStore(StartingModel(config, byte_renderer(), functools.partial(load_weights, folder)))


def measure(layout: LearnerConfig, store: ModelStore, cluster: Cluster) -> dict[str, float]:
    """Return the median seconds of a step, and its loads."""
    rng = random.Random(0)
    samples = [TrainingSample(rng.choices(range(512), k=_LENGTH), range(1, _LENGTH)) for _ in range(_SEQUENCES)]
    backend = ShardedBackend(LearnerGroup(layout, cluster, Resources(), "cpu", 600), store)
    spec = PolicySpec(store.base.config, 512, True, "fp32", micro_batch_tokens=2048)
    learner = backend.learner(None, spec, OptimConfig("adamw", 1e-6), 1 + _TIMED_STEPS)
    seconds = []
    for _ in range(1 + _TIMED_STEPS):
        start = time.perf_counter()
        metrics = learner.step(samples, sft_loss)
        seconds.append(time.perf_counter() - start)
    backend.shutdown()
    shown = {name: value for name, value in metrics.items() if name.startswith(("loss", "busiest", "expert"))}
    return {"seconds": median(seconds[1:])} | shown


def main() -> None:
    """Print a line of JSON for each layout."""
    with tempfile.TemporaryDirectory() as folder, Cluster(RayConfig()) as cluster:
        store = skewed_model(Path(folder))
        cluster.connect()
        for name, layout in LAYOUTS.items():
            print(json.dumps({"layout": name, **measure(layout, store, cluster)}), flush=True)


if __name__ == "__main__":
    main()
