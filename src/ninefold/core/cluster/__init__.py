"""Ray, as a private instance on loopback or the cluster at a given address. Only this module imports it."""

import contextlib
import logging
import os
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from safetensors import SafetensorError

from ninefold.core import interrupts
from ninefold.core.cluster import logs, private
from ninefold.core.cluster.reservation import Bundle, Reservation, on_node
from ninefold.core.errors import InputError, RunError, first_line, gpu_memory_error
from ninefold.core.settings import setting

_NOTES = "ninefold"
_SECONDS_FOR_LAST_LINES = 1.0
_log = logging.getLogger(__name__)


@dataclass
class RayConfig:
    """The Ray cluster that runs rollout actors and the learner's ranks."""

    address: str | None = None
    """A cluster to join, such as `auto` or `HOST:6379`. With null, a private Ray starts on loopback."""
    nodes: int = setting(1, at_least=1)
    """How many of the cluster's nodes, with its head, must be up before the run is laid out on them."""
    object_store_megabytes: float | None = setting(None, at_least=100)
    """The size of a private Ray's object store. With null, it is Ray's default, or more if the weights need it."""
    wait_seconds: float = setting(600.0, above=0)
    """How long to wait for the cluster's nodes to join and answer, and for other jobs to free the cores and GPUs
    that the run needs."""


class RayNode(NamedTuple):
    """A live node, as Ray lists it."""

    id: str
    address: str
    cpus: float
    gpus: int
    object_store_bytes: int


class Resources(NamedTuple):
    """What each of a set of actors takes."""

    cpus: float = 0
    gpus: float = 0
    bundles: Sequence[int] = ()
    """For each actor by its number, which of the cluster's bundles it runs in. With none, they go wherever they fit."""
    name: str = "actor"
    """What they are called in logs."""


class ActorLost(Exception):
    """An actor died, or made no progress in time."""


def is_loopback(address: str) -> bool:
    """Whether `HOST:PORT` is on this machine's loopback interface."""
    return address.startswith(("127.", "localhost:"))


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

    def __init__(
        self,
        config: RayConfig,
        gpus: Sequence[str] | None = None,
        *,
        bundles: Sequence[Bundle] = (),
        weights_bytes: int = 0,
        log_folder: Path | None = None,
    ) -> None:
        """A private Ray may use `gpus`, if not all, and its object store must hold `weights_bytes`.

        `bundles` are reserved when the first actor needs one. What actors print is kept in `log_folder`.
        """
        self._config = config
        self._address = config.address
        self._gpus = gpus
        self._weights_bytes = weights_bytes
        self._log_folder = log_folder
        self._stack = contextlib.ExitStack()
        self._ray: Any = None
        self._bundles = bundles

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        with self._stack:
            if kind and issubclass(kind, Exception) and self._log_folder and self._ray:
                # Ray forwards lines after a delay, and an actor's last ones may say why the run failed.
                time.sleep(_SECONDS_FOR_LAST_LINES)

    def connect(self) -> Any:
        """Start or join Ray. Do it first from the main thread, since Ray's processes end with their thread."""
        if self._ray is not None:
            return self._ray
        # Ray reads these when it is imported. With auto-connect, a stray call would start it without our settings.
        os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_UV_RUN_RUNTIME_ENV="0", RAY_ENABLE_AUTO_CONNECT="0")
        if self._address is None or is_loopback(self._address):
            # Despite its name, this is what keeps every listener on loopback.
            os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        import ray

        self._ray = ray
        home = None
        if not ray.is_initialized():
            with contextlib.ExitStack() as stack:
                if self._address is None:
                    home = Path(stack.enter_context(private.temporary_home()))
                stack.callback(ray.shutdown)
                # Ray would replace the SIGTERM handler that saves the run with one that exits at once.
                # Its handler for crashes takes SIGTERM for one too, and aborts the process three seconds later.
                with (
                    mock.patch("ray._private.utils.set_sigterm_handler"),
                    mock.patch("ray._private.ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
                ):
                    try:
                        if home:
                            store_megabytes = self._config.object_store_megabytes
                            private.start(ray, home, self._gpus, store_megabytes, self._weights_bytes)
                        else:
                            self._join()
                    except Exception:
                        # A signal to the whole process group also ends the processes that Ray is starting.
                        interrupts.check()
                        raise
                self._stack.enter_context(stack.pop_all())
            logs.stop_printing(ray)
        if self._log_folder is not None:
            self._stack.enter_context(logs.kept_in(ray, self._log_folder))
        self._reservation = Reservation(ray, self._bundles, self._config.wait_seconds)
        # A private Ray takes its placement groups with it, and after a signal may be gone already.
        if home is None:
            self._stack.callback(self._reservation.release)
        return ray

    def nodes(self) -> list[RayNode]:
        """Return the live nodes, starting with the driver's."""
        ray = self.connect()
        nodes = []
        for node in ray.nodes():
            if node["Alive"]:
                cpus, gpus, store = (node["Resources"].get(name, 0) for name in ("CPU", "GPU", "object_store_memory"))
                nodes.append(RayNode(node["NodeID"], node["NodeManagerAddress"], cpus, int(gpus), int(store)))
        own = ray.get_runtime_context().get_node_id()
        return sorted(nodes, key=lambda node: (node.id != own, node.address, node.id))

    def await_nodes(self) -> list[RayNode]:
        """Return the live nodes, once there are `ray.nodes` of them."""
        nodes = self.nodes()
        deadline = time.monotonic() + self._config.wait_seconds
        if len(nodes) < self._config.nodes:
            _log.info("Waiting for %d Ray nodes, of which %d are up.", self._config.nodes, len(nodes))
        while len(nodes) < self._config.nodes:
            if time.monotonic() >= deadline:
                raise RunError(f"only {len(nodes)} of ray.nodes={self._config.nodes} joined within ray.wait_seconds")
            time.sleep(1)
            nodes = self.nodes()
        return nodes

    def run_on_each(self, nodes: Sequence[RayNode], function: Callable[..., Any], *arguments: Any) -> list[Any]:
        """Call a function once on each node, however busy it is. The function sees all of its node's GPUs."""
        ray = self.connect()
        sees_gpus = {"env_vars": {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}}
        # With max_calls, its process ends, and so keeps no memory.
        task = ray.remote(num_cpus=0, max_calls=1, runtime_env=sees_gpus)(function)
        calls = [task.options(label_selector=on_node(node.id)).remote(*arguments) for node in nodes]
        results = []
        for node, call in zip(nodes, calls, strict=True):
            try:
                results.append(ray.get(call, timeout=self._config.wait_seconds))
            except ray.exceptions.GetTimeoutError:
                raise RunError(f"the Ray node {node.address} gave no answer within ray.wait_seconds") from None
            except ray.exceptions.RayError as error:
                reason = str(error).strip().splitlines()[-1]
                raise InputError(
                    f"ray.address: the node {node.address} needs the driver's Python environment: {reason}"
                ) from error
        return results

    def spawn(self, kind: type, arguments: Sequence[Any], resources: Resources, number: int = 0) -> Any:
        """Start an actor of the class `kind`. One that replaces another takes its `number`, and so its bundle."""
        ray = self.connect()
        strategy = "SPREAD"
        if resources.bundles:
            group, index = self._reservation.place_of(resources.bundles[number])
            strategy = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group, index)
        options = {"num_cpus": resources.cpus, "num_gpus": resources.gpus, "scheduling_strategy": strategy}
        # Ray labels an actor's lines and errors with its repr.
        name = f"{resources.name}-{number}"
        named = type(kind.__name__, (kind,), {"__repr__": lambda _: name, "__module__": kind.__module__})
        return ray.remote(named).options(**options).remote(*arguments)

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

    def wait(self, calls: list[Any], seconds: float | None, note: str | None = None) -> list[Any]:
        """Return the calls' results. Raises ActorLost if an actor dies, or if `seconds` pass with no progress.

        Each new note under the key `note` is progress. An actor that runs out of GPU memory raises RunError.
        """
        errors = self._ray.exceptions
        try:
            return self._results(calls, seconds, note)
        except errors.GetTimeoutError:
            raise ActorLost("it made no progress within rollout.timeout") from None
        except errors.RayTaskError as error:
            if isinstance(error.cause, InputError | RunError | OSError | SafetensorError):
                raise error.cause from None
            name = re.search(r"repr=([\w-]+)", str(error))
            out_of_memory = gpu_memory_error(name[1] if name else "a Ray worker", str(error))
            if out_of_memory:
                raise out_of_memory from None
            raise
        except (errors.RayActorError, errors.ObjectLostError, errors.OutOfMemoryError) as error:
            raise ActorLost(first_line(error)) from error

    def check_alive(self, actors: Sequence[Any]) -> None:
        """Raises ActorLost for one that has died. One that is merely busy passes."""
        calls = [actor.__ray_ready__.remote() for actor in actors]
        self.wait(self._ray.wait(calls, num_returns=len(calls), timeout=10)[0], 10)

    def _results(self, calls: list[Any], seconds: float | None, note: str | None) -> list[Any]:
        """Get the calls' results, and start the clock again whenever the note changes."""
        if seconds is None or note is None:
            return list(self._ray.get(calls, timeout=seconds))
        seen = None
        since = time.monotonic()
        while True:
            try:
                return list(self._ray.get(calls, timeout=min(seconds / 4, 10)))
            except self._ray.exceptions.GetTimeoutError:
                latest = self.read_note(note)
                if latest != seen:
                    seen = latest
                    since = time.monotonic()
                if time.monotonic() - since >= seconds:
                    raise

    def _join(self) -> None:
        try:
            self._ray.init(address=self._address, logging_level=logging.ERROR)
        except (ConnectionError, ValueError, self._ray.exceptions.AuthenticationError) as error:
            raise InputError(f"ray.address: cannot join {self._address}: {first_line(error)}") from error
