"""One rank of a learner with expert parallelism, where all ranks share a device. It is run as a script.

NCCL refuses two ranks on one GPU, so two exchange over gloo, and NCCL is tried with one.
"""

import datetime
import functools
import json
import sys
from pathlib import Path

import torch
from torch import distributed
from torch.distributed.device_mesh import DeviceMesh
from transformers import AutoConfig

from ninefold.harnesses.tokens.scratch_tokenizer import byte_renderer
from ninefold.rl.algorithms.losses import sft_loss
from ninefold.rl.models.packing import TrainingSample
from ninefold.rl.models.policy import PolicySpec
from ninefold.rl.models.storage.base import StartingModel
from ninefold.rl.models.storage.checkpoint import load_weights
from ninefold.rl.models.storage.store import ModelStore
from ninefold.rl.training.learners.expert_parallel import ExpertRanks
from ninefold.rl.training.learners.shards import TrainedShards, Training
from ninefold.rl.training.optim.optimizers import OptimConfig

BATCHES = [[TrainingSample([(token * step) % 31 for token in range(90)], range(1, 90))] for step in (3, 7)]
OPTIM = OptimConfig("muon", 1e-2, momentum=0.5, max_grad_norm=1e9)


def model_in(folder, device):
    config = AutoConfig.from_pretrained(folder)
    store = ModelStore(StartingModel(config, byte_renderer(), functools.partial(load_weights, folder)))
    return store, PolicySpec(config, 32, False, "bf16", device, micro_batch_tokens=100, recompute=True)


def main(folder, device, rank, ranks):
    backend = "nccl" if (device, ranks) == ("cuda", 1) else "gloo"
    timeout = datetime.timedelta(seconds=150)
    rendezvous = distributed.FileStore(str(folder / "rendezvous"), ranks)
    distributed.init_process_group(backend, None, timeout, ranks, rank, rendezvous)
    store, spec = model_in(folder / "base", device)
    mesh = DeviceMesh.from_group(distributed.group.WORLD, device)
    shards = TrainedShards(store, None, spec, mesh, ExpertRanks.form(ranks, True, device, timeout), Training(OPTIM, 1))
    shards.backward(BATCHES[rank::ranks], 2 * 89, sft_loss, 0)
    (folder / "metrics.json").write_text(json.dumps(shards.update()))
    shards.start_saving(folder / "ranks").result()
    distributed.destroy_process_group()


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(Path(sys.argv[1]), sys.argv[2], *map(int, sys.argv[3:]))
