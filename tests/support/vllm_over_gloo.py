"""Lets vLLM's CPU build run its NCCL weight transfer engine, with gloo in NCCL's place and no CUDA streams.

Start the server with tests/ on its PYTHONPATH, and with
`--weight-transfer-config '{"backend": "nccl"}' --worker-extension-cls support.vllm_over_gloo.OverGloo`.
"""

import contextlib

import torch
from vllm.distributed.weight_transfer import nccl_common, packed_tensor

from support.gloo_group import GlooGroup


class OverGloo:
    """Naming it makes each worker import this module."""


def _join(unique_id, rank, world_size, device):
    group = GlooGroup(unique_id, rank)
    group.join(world_size)
    return group


nccl_common.uid_init_process_group = _join
packed_tensor._get_streams = lambda _, count: [torch.cpu] * count
torch.cuda.stream = lambda _: contextlib.nullcontext()
torch.accelerator.current_device_index = lambda: 0
torch.accelerator.synchronize = lambda *_: None
