"""Checking that Ray's object store holds the weights that are published to the built-in engines."""

import logging

from ninefold.core.disk import readable_size
from ninefold.core.errors import InputError
from ninefold.pipeline.config import Config
from ninefold.rl.models.hardware import PRECISIONS
from ninefold.rl.models.policy import PolicySpec, meta_model
from ninefold.rl.training.placement import Placement

_log = logging.getLogger(__name__)


def published_bytes(config: Config, spec: PolicySpec, placement: Placement) -> int:
    """Return the size of the weights that are in the object store at once: a working copy for each chain."""
    if config.rollout.vllm.urls:
        return 0
    parameters: int = sum(weight.numel() for weight in meta_model(spec.config).parameters())
    return placement.chains * parameters * PRECISIONS[spec.precision].itemsize


def check_object_store(config: Config, spec: PolicySpec, placement: Placement) -> None:
    """Refuse a size that cannot work. Warn of a cluster whose stores are too small, since Ray then uses the disk."""
    needed = published_bytes(config, spec, placement)
    weights = f"the weights take {readable_size(needed)}"
    megabytes = config.ray.object_store_megabytes
    if megabytes is not None:
        host_bytes = placement.nodes[0].host_bytes
        if config.ray.address is not None:
            raise InputError("ray.object_store_megabytes: a cluster's is set by `ray start --object-store-memory`")
        if megabytes * 2**20 < needed:
            raise InputError(f"ray.object_store_megabytes: is too small, since {weights}")
        if host_bytes and megabytes * 2**20 > host_bytes:
            raise InputError(f"ray.object_store_megabytes: this machine has only {readable_size(host_bytes)}")
    for index in sorted({process.device.node for process in placement.processes[1:]}):
        node = placement.nodes[index].ray
        if node and node.object_store_bytes < needed:
            _log.warning(
                "Ray's object store on %s holds %s and %s, so they will pass through its disk. Raise `ray start "
                "--object-store-memory`.",
                node.address,
                readable_size(node.object_store_bytes),
                weights,
            )
