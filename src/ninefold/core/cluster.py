"""Ray, as a private instance on loopback or the cluster at a given address. Only this module imports it."""

import contextlib
import logging
import os
import secrets
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from safetensors import SafetensorError

from ninefold.core import interrupts
from ninefold.core.errors import InputError, RunError, first_line

_NOTES = "ninefold"


@dataclass
class RayConfig:
    """The Ray cluster that runs rollout actors and the learner's ranks."""

    address: str | None = None
    """A cluster to join, such as `auto` or `HOST:6379`. With null, a private Ray starts on loopback."""


class Resources(NamedTuple):
    """What an actor takes, or what a node offers."""

    cpus: float = 0
    gpus: float = 0


class ActorLost(Exception):
    """An actor died, or gave no answer in time."""


def local_cpus() -> int:
    """Count the cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def node_address() -> str:
    """Inside an actor, return the address at which Ray knows its node."""
    import ray

    own = ray.get_runtime_context().get_node_id()
    return next(str(node["NodeManagerAddress"]) for node in ray.nodes() if node["NodeID"] == own)


def post_note(key: str, text: str) -> None:
    """From an actor, leave a note that the driver can read while the actor is busy, or after it has died."""
    from ray.experimental import internal_kv

    internal_kv._internal_kv_put(key, text, namespace=_NOTES)


class Cluster:
    """A connection to Ray, made when it is first needed. As a context manager it closes only what it opened."""

    def __init__(self, config: RayConfig, gpus: Sequence[str] | None = None) -> None:
        """`gpus` are those that a private Ray may use, if not all."""
        self._address = config.address
        self._gpus = gpus
        self._stack = contextlib.ExitStack()
        self._ray: Any = None

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    def connect(self) -> Any:
        """Start or join Ray. Do it first from the main thread, since Ray's processes end with their thread."""
        if self._ray is not None:
            return self._ray
        # Ray reads these when it is imported. With auto-connect, a stray call would start it without our settings.
        os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_UV_RUN_RUNTIME_ENV="0", RAY_ENABLE_AUTO_CONNECT="0")
        if self._address is None or self._address.startswith(("127.", "localhost:")):
            # Despite its name, this is what keeps every listener on loopback.
            os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        import ray

        self._ray = ray
        if not ray.is_initialized():
            with contextlib.ExitStack() as stack:
                home = None if self._address is not None else Path(stack.enter_context(_short_temporary_folder()))
                stack.callback(ray.shutdown)
                # Ray would replace the SIGTERM handler that saves the run with one that exits at once.
                with mock.patch("ray._private.utils.set_sigterm_handler"):
                    try:
                        if home:
                            self._start(home)
                        else:
                            self._join()
                    except Exception:
                        # A signal to the whole process group also ends the processes that Ray is starting.
                        interrupts.check()
                        raise
                self._stack = stack.pop_all()
        return ray

    def nodes(self) -> list[Resources]:
        """Return what each live node offers."""
        offers = [node["Resources"] for node in self.connect().nodes() if node["Alive"]]
        return [Resources(offer.get("CPU", 0), offer.get("GPU", 0)) for offer in offers]

    def spawn(self, kind: type, arguments: Sequence[Any], resources: Resources) -> Any:
        """Start an actor of the class `kind`."""
        options = {"num_cpus": resources.cpus, "num_gpus": resources.gpus, "scheduling_strategy": "SPREAD"}
        return self.connect().remote(kind).options(**options).remote(*arguments)

    def kill(self, actor: Any) -> None:
        self._ray.kill(actor)

    def share(self, value: Any) -> Any:
        """Put a value in Ray's object store, and return its reference."""
        return self.connect().put(value)

    def read_note(self, key: str) -> str | None:
        """The note that was last posted under `key`."""
        from ray.experimental import internal_kv

        note = internal_kv._internal_kv_get(key, namespace=_NOTES)
        return None if note is None else str(note.decode())

    def drop_note(self, key: str) -> None:
        from ray.experimental import internal_kv

        internal_kv._internal_kv_del(key, namespace=_NOTES)

    def ready(self, calls: list[Any], seconds: float) -> list[Any]:
        """Wait for one of the calls to end, and return it. After `seconds`, return none."""
        return list(self._ray.wait(calls, timeout=seconds)[0])

    def wait(self, calls: list[Any], seconds: float | None) -> list[Any]:
        """Return the calls' results. Raises ActorLost if an actor dies, or takes longer than `seconds`."""
        errors = self._ray.exceptions
        try:
            return list(self._ray.get(calls, timeout=seconds))
        except errors.GetTimeoutError:
            raise ActorLost("it gave no answer within rollout.timeout") from None
        except errors.RayTaskError as error:
            if isinstance(error.cause, InputError | RunError | OSError | SafetensorError):
                raise error.cause from None
            raise
        except (errors.RayActorError, errors.ObjectLostError, errors.OutOfMemoryError) as error:
            raise ActorLost(first_line(error)) from error

    def check_alive(self, actors: Sequence[Any]) -> None:
        """Raises Lost for one that has died. One that is merely busy passes."""
        calls = [actor.__ray_ready__.remote() for actor in actors]
        self.wait(self._ray.wait(calls, num_returns=len(calls), timeout=10)[0], 10)

    def _start(self, home: Path) -> None:
        # Without this file in its HOME, Ray asks cloud metadata addresses where it is, even with usage stats off.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.setdefault("RAY_AUTH_MODE", "token")
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
        real_home = Path.home()
        # Ray's own processes must still find packages that are installed under the real HOME.
        inherited = {"PYTHONUSERBASE": os.environ.get("PYTHONUSERBASE", str(real_home / ".local"))}
        if self._gpus is not None:
            inherited["CUDA_VISIBLE_DEVICES"] = ",".join(self._gpus)
        with _environment({"HOME": str(home), **inherited}):
            self._ray.init(
                address="local",
                num_cpus=local_cpus(),
                include_dashboard=False,
                # Only Ray's dashboard process looks for that file. Actors run users' code, which needs its own HOME.
                runtime_env={"env_vars": {"HOME": str(real_home)}},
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
