"""Stages as data, and the graph that they make."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeVar

from ninefold.core import interrupts
from ninefold.pipeline.cache.fingerprint import Fingerprint
from ninefold.pipeline.cache.folders import MODEL, Artifact
from ninefold.rl.rollout.manager import RolloutManager
from ninefold.rl.training.learners.base import Backend

Workers = TypeVar("Workers")


class Growth(NamedTuple):
    """What lets a stage that trains go on from a shorter one."""

    steps: int
    settings: Fingerprint
    """What the two must have in common, apart from their inputs."""
    free_inputs: frozenset[str] = frozenset()
    """The inputs that grow with it. `settings` stands for them."""


class Shorter(NamedTuple):
    """A finished stage that another goes on from."""

    folder: Path
    steps: int
    weights: Path
    """The folder of its last weights."""


@dataclass(frozen=True, eq=False)
class Stage:
    """One cached step of a run. Making one does no work."""

    name: str
    inputs: Sequence["Stage"]
    fingerprint: Fingerprint
    """By name, everything apart from its inputs that decides its result."""
    build: Callable[["StageJob"], None]
    """Writes the stage's outputs in the job's folder: `model/`, and JSON files."""
    on_main_thread: bool = False
    """For a stage that runs environments in the driver. Their code may set alarms, which other threads cannot."""
    growth: Growth | None = None


@dataclass(frozen=True)
class StageJob:
    """What a stage is given when it is built: its folder, its finished inputs, and the workers to use."""

    name: str
    folder: Path
    inputs: Mapping[str, Artifact]
    backend: Backend
    rollouts: RolloutManager
    shorter: Shorter | None = None

    @property
    def model_folder(self) -> Path:
        """Where the stage saves its model."""
        return self.folder.absolute() / MODEL

    def folder_of(self, stage: Stage) -> Path:
        """Return the folder of one of the stage's inputs."""
        return self.inputs[stage.name].path

    def model_of(self, stage: Stage) -> Path:
        """Return the model of one of the stage's inputs."""
        return self.folder_of(stage).absolute() / MODEL


@dataclass
class StageGraph:
    """The stages of a run, in an order in which each comes after its inputs."""

    stages: dict[str, Stage] = field(default_factory=dict)
    products: dict[str, bool] = field(default_factory=dict)
    """The stages whose model is handed to the user, each with whether `ninefold prune` may have removed it."""

    def __iter__(self) -> Iterator[Stage]:
        return iter(self.stages.values())

    def __len__(self) -> int:
        return len(self.stages)

    def add(self, stages: Iterable[Stage]) -> None:
        """Add stages, each after whichever of its inputs are not there yet."""
        for stage in stages:
            if stage.name not in self.stages:
                self.add(stage.inputs)
                self.stages[stage.name] = stage
            elif self.stages[stage.name] is not stage:
                raise ValueError(f"two stages are named {stage.name}")

    def run(
        self, obtain: Callable[[Stage, list[Artifact], Workers], Artifact], workers: Sequence[Workers]
    ) -> dict[str, Artifact]:
        """Call `obtain` for each stage, with its finished inputs and a set of workers that nobody else is using.

        As many stages run at once as there are sets of workers. If one fails, the others save and stop.
        """
        finished: dict[str, Artifact] = {}

        def obtain_with(stage: Stage, own: Workers) -> None:
            finished[stage.name] = obtain(stage, [finished[each.name] for each in stage.inputs], own)

        if len(workers) == 1:
            for stage in self:
                obtain_with(stage, workers[0])
        else:
            self._run_in_threads(obtain_with, workers)
        return {name: finished[name] for name in self.stages}

    def _run_in_threads(self, obtain: Callable[[Stage, Workers], None], workers: Sequence[Workers]) -> None:
        waiting = list(self)
        idle = list(workers)
        done: set[Stage] = set()
        running: dict[Future[None], tuple[Stage, Workers]] = {}
        errors: list[BaseException] = []
        threads = ThreadPoolExecutor(len(workers))
        try:
            while running or (waiting and not errors):
                ready = [] if errors else [stage for stage in waiting if done.issuperset(stage.inputs)]
                # The main thread starts the others before it is busy with a stage of its own, and takes one at a time.
                in_threads = [stage for stage in ready if not stage.on_main_thread]
                on_main_thread = [stage for stage in ready if stage.on_main_thread]
                for stage in [*in_threads, *on_main_thread[:1]][: len(idle)]:
                    waiting.remove(stage)
                    own = idle.pop()
                    job = functools.partial(_stopping_others_on_error, obtain, stage, own)
                    running[_run_here(job) if stage.on_main_thread else threads.submit(job)] = (stage, own)
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    stage, own = running.pop(future)
                    idle.append(own)
                    done.add(stage)
                    errors += filter(None, [future.exception()])
        finally:
            # Only a second Ctrl-C leaves stages running, and that must not wait for them.
            threads.shutdown(wait=False)
        if errors:
            # The first failure interrupted the others.
            raise min(errors, key=lambda error: isinstance(error, interrupts.Interrupted))


def _stopping_others_on_error(obtain: Callable[[Stage, Workers], None], stage: Stage, workers: Workers) -> None:
    try:
        obtain(stage, workers)
    except Exception:
        interrupts.request()
        raise


def _run_here(job: Callable[[], None]) -> Future[None]:
    """Run a job in this thread, and return its outcome as a thread pool would."""
    future: Future[None] = Future()
    try:
        job()
    except (Exception, interrupts.Interrupted) as error:
        future.set_exception(error)
    else:
        future.set_result(None)
    return future
