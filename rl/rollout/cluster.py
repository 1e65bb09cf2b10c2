"""The one door to Ray: a private instance on loopback, or the cluster at a given address."""

import contextlib
import logging
import os
import secrets
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ninefold.errors import InputError, first_line


@dataclass
class RayConfig:
    address: str | None = None


def local_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def check_cpus(wanted: int, available: float) -> None:
    """Ray would leave the last actor waiting for ever."""
    if wanted > available:
        raise InputError(f"rollout.actors: the actors need {wanted} CPUs between them, and there are {available:g}")


class Cluster:
    """A context manager. If this process already has a Ray connection, it is used and left open."""

    def __init__(self, config: RayConfig) -> None:
        self._address = config.address
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> "Cluster":
        # Ray reads these when it is imported.
        os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_UV_RUN_RUNTIME_ENV="0")
        if self._address is None or self._address.startswith(("127.", "localhost:")):
            # Despite its name, this is what keeps every listener on loopback.
            os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        import ray

        self._ray: Any = ray
        if not ray.is_initialized():
            with contextlib.ExitStack() as stack:
                if self._address is None:
                    self._start(Path(stack.enter_context(_short_temporary_folder())))
                else:
                    self._join()
                stack.callback(ray.shutdown)
                self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    def spawn(self, kind: type, arguments: Sequence[Any], count: int, cpus: int, use_gpu: bool) -> list[Any]:
        resources = self._ray.cluster_resources()
        check_cpus(count * cpus, resources.get("CPU", 0))
        gpus = int(resources.get("GPU", 0))
        if use_gpu and not gpus:
            raise InputError("device: the learner uses a GPU, but the Ray cluster has none for rollouts")
        # Actors that share a GPU each take a slice that fits on one device.
        share = 0.999 / -(-count // gpus) if use_gpu else 0
        actor = self._ray.remote(kind).options(num_cpus=cpus, num_gpus=share)
        actors = [actor.remote(*arguments) for _ in range(count)]
        for handle in actors:
            self._stack.callback(self._ray.kill, handle)
        return actors

    def share(self, value: Any) -> Any:
        return self._ray.put(value)

    def wait(self, calls: list[Any], seconds: float) -> list[Any]:
        try:
            return list(self._ray.get(calls, timeout=seconds))
        except self._ray.exceptions.GetTimeoutError:
            raise TimeoutError(f"a rollout actor gave no answer within rollout.timeout={seconds:g} seconds") from None

    def _start(self, home: Path) -> None:
        # Without this file in its HOME, Ray asks cloud metadata addresses where it is, even with usage stats off.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.setdefault("RAY_AUTH_MODE", "token")
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
        cache = os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache"))
        # Workers inherit the private HOME, so whatever lives under the real one is named outright.
        inherited = {
            "XDG_CACHE_HOME": cache,
            "PYTHONUSERBASE": os.environ.get("PYTHONUSERBASE", str(Path.home() / ".local")),
        }
        with _environment({"HOME": str(home), **inherited}):
            self._ray.init(
                address="local",
                num_cpus=local_cpus(),
                include_dashboard=False,
                log_to_driver=False,
                logging_level=logging.ERROR,
                _node_ip_address="127.0.0.1",
                _temp_dir=str(home),
            )

    def _join(self) -> None:
        try:
            self._ray.init(address=self._address, log_to_driver=False, logging_level=logging.ERROR)
        except (ConnectionError, ValueError, self._ray.exceptions.AuthenticationError) as error:
            raise InputError(f"ray.address: cannot join {self._address}: {first_line(error)}") from error


def _short_temporary_folder() -> "tempfile.TemporaryDirectory[str]":
    """Ray keeps its sockets here, and a socket's whole path must fit in about 100 bytes."""
    parent = None if len(tempfile.gettempdir()) < 20 else "/tmp"
    return tempfile.TemporaryDirectory(prefix="nf-", dir=parent, ignore_cleanup_errors=True)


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
