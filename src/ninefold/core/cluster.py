"""Ray, as a private instance on loopback or the cluster at a given address. Only this module imports it."""

import contextlib
import logging
import math
import os
import re
import secrets
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import psutil
from safetensors import SafetensorError

from ninefold.core import cgroups, interrupts
from ninefold.core.disk import readable_size
from ninefold.core.errors import InputError, RunError, first_line, gpu_memory_error
from ninefold.core.redacted_output import RedactedLogFiles
from ninefold.core.settings import setting

LOGS = "logs"
"""The folder of a run that has what its actors printed."""
LOG_FILE = re.compile(r"((chain-\d+-)?(actor|rank)-\d+|ray)\.log(\.1)?")
_NOTES = "ninefold"
_SECONDS_BEFORE_SAYING_WHY = 10
_SECONDS_FOR_LAST_LINES = 1.0
_SHARED_MEMORY = Path("/dev/shm")
# Ray's own choice for its object store: this share of the free memory, within /dev/shm and up to this many bytes.
_USUAL_STORE_SHARE = 0.3
_USUAL_STORE_MOST = 200 * 10**9
_STORE_BYTES_FOR_ROLLOUTS = 2**30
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


class Bundle(NamedTuple):
    """One part of a placement group: cores and GPUs that are reserved together, on the node with this id or on any."""

    cpus: float
    gpus: int = 0
    node: str | None = None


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


def local_cpus() -> int:
    """Count the cores that this process may use, within the quota of its container or job."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, math.ceil(cgroups.cpu_quota() or cores))


def offered_cpus() -> int:
    """Count the CPUs that a private Ray offers. The default two actors may share a lone core."""
    return max(2, local_cpus())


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
        logs: Path | None = None,
    ) -> None:
        """A private Ray may use `gpus`, if not all, and its object store must hold `weights_bytes`.

        `bundles` are reserved when the first actor needs one. What actors print is kept in the folder `logs`.
        """
        self._config = config
        self._address = config.address
        self._gpus = gpus
        self._weights_bytes = weights_bytes
        self._logs = logs
        self._bundles = list(bundles)
        self._reserved: list[tuple[Any, int]] = []
        """For each bundle, its placement group and its index there."""
        self._reserving = threading.Lock()
        self._stack = contextlib.ExitStack()
        self._ray: Any = None
        self._is_private = False

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        with self._stack:
            if kind and issubclass(kind, Exception) and self._logs and self._ray:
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
        if not ray.is_initialized():
            with contextlib.ExitStack() as stack:
                home = None if self._address is not None else Path(stack.enter_context(_short_temporary_folder()))
                stack.callback(ray.shutdown)
                # Ray would replace the SIGTERM handler that saves the run with one that exits at once.
                # Its handler for crashes takes SIGTERM for one too, and aborts the process three seconds later.
                with (
                    mock.patch("ray._private.utils.set_sigterm_handler"),
                    mock.patch("ray._private.ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
                ):
                    try:
                        if home:
                            self._start(home)
                        else:
                            self._join()
                    except Exception:
                        # A signal to the whole process group also ends the processes that Ray is starting.
                        interrupts.check()
                        raise
                self._stack.enter_context(stack.pop_all())
            self._is_private = home is not None
            # This handler would print actors' lines on the terminal, secrets and all.
            self._actors_lines().remove_handler("ray_print_logs")
        if self._logs is not None:
            self._keep_logs(self._logs)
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
        calls = [task.options(label_selector=_on_node(node.id)).remote(*arguments) for node in nodes]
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
            group, index = self._place_of(resources.bundles[number])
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

    def _actors_lines(self) -> Any:
        """Return the object to which Ray hands what this job's actors print, on whichever node."""
        return self._ray._private.ray_logging.global_worker_stdstream_dispatcher

    def _keep_logs(self, folder: Path) -> None:
        files = self._stack.enter_context(contextlib.closing(RedactedLogFiles(folder)))

        def keep(batch: Mapping[str, Any]) -> None:
            # An actor has no name until it has been made, and nor have Ray's own processes.
            name = f"{batch.get('actor_name')}.log"
            files.write(name if LOG_FILE.fullmatch(name) else "ray.log", "\n".join(batch["lines"]))

        handler = f"ninefold-{id(self)}"
        self._actors_lines().add_handler(handler, keep)
        self._stack.callback(self._actors_lines().remove_handler, handler)

    def _place_of(self, bundle: int) -> tuple[Any, int]:
        """Return a bundle's placement group and its index there. The first call reserves every bundle, or none."""
        with self._reserving:
            if not self._reserved:
                group = self._request(self._bundles)
                self._await(group)
                self._reserved = [(group, index) for index in range(len(self._bundles))]
            node = self._bundles[bundle].node
            if node is not None and node not in {each.id for each in self.nodes()}:
                # A node that comes back has a new id. Until there is room somewhere, the other actors do the work.
                self._bundles[bundle] = self._bundles[bundle]._replace(node=None)
                self._reserved[bundle] = (self._request([self._bundles[bundle]]), 0)
            return self._reserved[bundle]

    def _request(self, bundles: Sequence[Bundle]) -> Any:
        """Ask for a placement group, which lasts until this object closes."""
        group = self._ray.util.placement_group(
            [{"CPU": bundle.cpus, "GPU": bundle.gpus} for bundle in bundles],
            bundle_label_selector=[_on_node(bundle.node) for bundle in bundles],
        )
        # A private Ray takes its groups with it, and after a signal may be gone already.
        if not self._is_private:
            self._stack.callback(self._ray.util.remove_placement_group, group)
        return group

    def _await(self, group: Any) -> None:
        """Wait until a group is placed. Ray itself would wait for ever."""
        cpus = sum(bundle.cpus for bundle in self._bundles)
        gpus = sum(bundle.gpus for bundle in self._bundles)
        needed = f"the {cpus:g} CPUs and {gpus} GPUs that the run needs"
        start = time.monotonic()
        has_said_why = False
        while not group.wait(1):
            interrupts.check()
            waited = time.monotonic() - start
            if waited >= self._config.wait_seconds:
                free = self._ray.available_resources()
                raise RunError(
                    f"Ray did not reserve {needed} within ray.wait_seconds, and has {free.get('CPU', 0):g} CPUs and "
                    f"{free.get('GPU', 0):g} GPUs free. Stop other jobs, or lower learner.ranks or rollout.actors"
                )
            if waited >= _SECONDS_BEFORE_SAYING_WHY and not has_said_why:
                _log.warning("Waiting for Ray to reserve %s.", needed)
                has_said_why = True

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
        # Ray would refuse a large object store that it has to keep on disk, and that is better than none.
        permissions = {"RAY_OBJECT_STORE_ALLOW_SLOW_STORAGE": "1", "RAY_ENABLE_MAC_LARGE_OBJECT_STORE": "1"}
        with _environment({"HOME": str(home), **inherited, **permissions}):
            self._ray.init(
                address="local",
                num_cpus=offered_cpus(),
                num_gpus=None if self._gpus is None else len(self._gpus),
                object_store_memory=self._object_store_bytes(),
                include_dashboard=False,
                # Only Ray's dashboard process looks for that file. Actors run users' code, which needs its own HOME.
                runtime_env={"env_vars": {"HOME": str(real_home)}},
                logging_level=logging.ERROR,
                _node_ip_address="127.0.0.1",
                _temp_dir=str(home),
            )

    def _object_store_bytes(self) -> int | None:
        """Return the size for a private Ray's object store, or None if Ray's own choice will do."""
        total = psutil.virtual_memory().total
        memory = min(total, cgroups.memory_limit() or total)
        shared = shutil.disk_usage(_SHARED_MEMORY).free if _SHARED_MEMORY.exists() else memory
        if self._config.object_store_megabytes is not None:
            size = int(self._config.object_store_megabytes * 2**20)
        else:
            size = min(self._weights_bytes + _STORE_BYTES_FOR_ROLLOUTS, memory)
            free = min(psutil.virtual_memory().available, memory)
            if not self._weights_bytes or size <= min(_USUAL_STORE_SHARE * free, shared, _USUAL_STORE_MOST):
                return None
        if size > shared:
            _log.warning(
                "Ray's object store needs %s, and is kept on disk since %s has only %s. In Docker, raise --shm-size.",
                readable_size(size),
                _SHARED_MEMORY,
                readable_size(shared),
            )
        return size

    def _join(self) -> None:
        try:
            self._ray.init(address=self._address, logging_level=logging.ERROR)
        except (ConnectionError, ValueError, self._ray.exceptions.AuthenticationError) as error:
            raise InputError(f"ray.address: cannot join {self._address}: {first_line(error)}") from error


def _on_node(node: str | None) -> dict[str, str]:
    """Return the label selector for the node with this id, or for any."""
    return {} if node is None else {"ray.io/node-id": node}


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
