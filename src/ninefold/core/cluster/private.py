"""Starting a private Ray, which listens on loopback and contacts nothing."""

import contextlib
import logging
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from ninefold.core.disk import readable_size
from ninefold.core.machine import host_bytes, local_cpus

_SHARED_MEMORY = Path("/dev/shm")
# Ray's own choice for its object store: this share of the free memory, within /dev/shm and up to this many bytes.
_USUAL_STORE_SHARE = 0.3
_USUAL_STORE_MOST = 200 * 10**9
_STORE_BYTES_FOR_ROLLOUTS = 2**30
_log = logging.getLogger(__name__)


def offered_cpus() -> int:
    """Count the CPUs that a private Ray offers. The default two actors may share a lone core."""
    return max(2, local_cpus())


def temporary_home() -> "tempfile.TemporaryDirectory[str]":
    """Return a folder for Ray. It keeps sockets there, and a socket's whole path must fit in about 100 bytes."""
    parent = None if len(tempfile.gettempdir()) < 20 else "/tmp"
    return tempfile.TemporaryDirectory(prefix="nf-", dir=parent, ignore_cleanup_errors=True)


def start(ray: Any, home: Path, gpus: Sequence[str] | None, store_megabytes: float | None, weights_bytes: int) -> None:
    """Start Ray in `home`. It may use `gpus`, if not all, and its object store must hold `weights_bytes`."""
    # Without this file in its HOME, Ray asks cloud metadata addresses where it is, even with usage stats off.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.setdefault("RAY_AUTH_MODE", "token")
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    real_home = Path.home()
    # Ray's own processes must still find packages that are installed under the real HOME.
    inherited = {"PYTHONUSERBASE": os.environ.get("PYTHONUSERBASE", str(real_home / ".local"))}
    if gpus is not None:
        inherited["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    # Ray would refuse a large object store that it has to keep on disk, and that is better than none.
    permissions = {"RAY_OBJECT_STORE_ALLOW_SLOW_STORAGE": "1", "RAY_ENABLE_MAC_LARGE_OBJECT_STORE": "1"}
    with _environment({"HOME": str(home), **inherited, **permissions}):
        ray.init(
            address="local",
            num_cpus=offered_cpus(),
            num_gpus=None if gpus is None else len(gpus),
            object_store_memory=_object_store_bytes(store_megabytes, weights_bytes),
            include_dashboard=False,
            # Only Ray's dashboard process looks for that file. Actors run users' code, which needs its own HOME.
            runtime_env={"env_vars": {"HOME": str(real_home)}},
            logging_level=logging.ERROR,
            _node_ip_address="127.0.0.1",
            _temp_dir=str(home),
        )


def _object_store_bytes(megabytes: float | None, weights_bytes: int) -> int | None:
    """Return the size for a private Ray's object store, or None if Ray's own choice will do."""
    memory = host_bytes()
    shared = shutil.disk_usage(_SHARED_MEMORY).free if _SHARED_MEMORY.exists() else memory
    if megabytes is not None:
        size = int(megabytes * 2**20)
    else:
        size = min(weights_bytes + _STORE_BYTES_FOR_ROLLOUTS, memory)
        free = min(psutil.virtual_memory().available, memory)
        if not weights_bytes or size <= min(_USUAL_STORE_SHARE * free, shared, _USUAL_STORE_MOST):
            return None
    if size > shared:
        _log.warning(
            "Ray's object store needs %s, and is kept on disk since %s has only %s. In Docker, raise --shm-size.",
            readable_size(size),
            _SHARED_MEMORY,
            readable_size(shared),
        )
    return size


@contextlib.contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(before)
