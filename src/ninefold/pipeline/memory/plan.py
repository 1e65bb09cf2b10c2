"""The memory plan: for each GPU and each host, what it holds in every phase of a run, against what it has."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ninefold.pipeline.config import Config
from ninefold.pipeline.memory.forward_pass import FP32
from ninefold.pipeline.memory.hardware import GB
from ninefold.pipeline.memory.holdings import (
    Holding,
    LearnerMemory,
    Part,
    Phase,
    engine_holding,
    is_sampling,
    outside_teacher_holding,
    phases_of,
    process_overhead,
    ray_overhead,
)
from ninefold.pipeline.memory.model import ModelSizes, model_sizes
from ninefold.pipeline.memory.workload import DataSizes, Episodes, stage_work
from ninefold.rl.models.hardware import PRECISIONS
from ninefold.rl.models.lora import LoraConfig
from ninefold.rl.models.policy import PolicySpec
from ninefold.rl.training.placement import Device, Placement, Process

_SIDE_BY_SIDE = ("budgets", "expert", "trajectories")
"""Every chain may be in one of these kinds of stage at once."""
_FIRST = ("pretrain", "sft", "base")
_SMALLEST_SHOWN = 0.005 * GB


class OutsideTeacher(NamedTuple):
    """`mopd.teacher`, where it runs beside the student."""

    spec: PolicySpec
    model: ModelSizes
    is_sampled: bool


@dataclass(frozen=True)
class Setup:
    """All that decides a run's memory."""

    config: Config
    spec: PolicySpec
    placement: Placement
    model: ModelSizes
    data: DataSizes
    local_llms: int = 0
    """The bytes of a judge and a cold start's teacher that run in the driver."""
    kinds: Collection[str] | None = None
    """The kinds of stage that are still to be built, or None for all."""
    teacher: OutsideTeacher | None = None

    @property
    def sampled_specs(self) -> list[PolicySpec]:
        """The kinds of model that the engines run."""
        return [self.spec, self.teacher.spec] if self.teacher and self.teacher.is_sampled else [self.spec]


def with_outside_teacher(setup: Setup, spec: PolicySpec, is_sampled: bool) -> Setup:
    """Return the setup with a teacher of this kind."""
    return replace(setup, teacher=OutsideTeacher(spec, model_sizes(spec.config, spec.quantize), is_sampled))


class Moment(NamedTuple):
    """What one GPU or host holds in one phase of one kind of stage."""

    stage: str
    phase: Phase
    parts: Counter[Part]

    @property
    def total(self) -> int:
        return self.parts.total()


@dataclass(frozen=True)
class DevicePlan:
    """The plan of one GPU, or with `device.gpu=None` of one host.

    A GPU is planned for episodes that run to their limits, since one such is enough to stop the run. A host is planned
    for episodes like the data's solutions, since it pays for its KV cache only as that fills.
    """

    device: Device
    capacity: int | None
    moments: Sequence[Moment]
    at_limits: int
    """The peak if every episode runs to its limits."""

    @property
    def is_gpu(self) -> bool:
        return self.device.gpu is not None

    @property
    def peak(self) -> Moment:
        return max(self.moments, key=lambda moment: moment.total)

    def heaviest(self, phase: Phase) -> Moment | None:
        """Return a phase in the stage where it holds most, or None if no stage has it."""
        return max((each for each in self.moments if each.phase is phase), key=lambda each: each.total, default=None)


@dataclass(frozen=True)
class MemoryPlan:
    """Each GPU's plan, and then each host's. As text, it is the table that `ninefold check` prints."""

    devices: Sequence[DevicePlan]

    def name(self, devices: Sequence[Device]) -> str:
        """Name some GPUs, or some hosts."""
        has_nodes = any(own.device.node for own in self.devices)
        if devices[0].gpu is None:
            return _numbered("host", [device.node for device in devices]) if has_nodes else "host"
        by_gpus = defaultdict(list)
        for node, own in itertools.groupby(devices, key=lambda device: device.node):
            by_gpus[_numbered("GPU", [device.gpu or 0 for device in own])].append(node)
        return "; ".join(
            f"{gpus} of {_numbered('node', nodes)}" if has_nodes else gpus for gpus, nodes in by_gpus.items()
        )

    @property
    def summary(self) -> str:
        """One line, on the fullest GPU and the fullest host."""
        peaks = []
        for kind, is_gpu in (("GPU", True), ("host", False)):
            alike = [own for own in self.devices if own.is_gpu == is_gpu]
            if alike:
                fullest = max(alike, key=lambda own: own.peak.total / (own.capacity or GB))
                peaks.append(f"a {kind} peaks at {_peak(fullest)}")
        return f"memory: {'; '.join(peaks) or 'no stage is left to run'}"

    def __str__(self) -> str:
        if not self.devices:
            return self.summary
        alike: dict[tuple[str, ...], list[Device]] = defaultdict(list)
        for own in self.devices:
            alike[_peak(own), *_table(own)].append(own.device)
        lines = ["memory:"]
        for (peak, *table), devices in alike.items():
            lines += [f"  {self.name(devices)}: peak {peak}", *table]
        return "\n".join(lines)


def plan_memory(setup: Setup) -> MemoryPlan:
    """Add up what each device holds."""
    usual = _moments(setup, setup.data.usual)
    at_limits = _moments(setup, setup.data.at_limits)
    devices = []
    for device in sorted(at_limits, key=lambda device: (device.gpu is None, device.node, device.gpu)):
        node = setup.config.hardware.resized(setup.placement.nodes[device.node])
        highest = max(moment.total for moment in at_limits[device])
        if device.gpu is None:
            devices.append(DevicePlan(device, node.host_bytes, usual[device], highest))
        else:
            devices.append(DevicePlan(device, node.gpu_bytes, at_limits[device], highest))
    return MemoryPlan(devices)


def _moments(setup: Setup, episodes: Episodes) -> dict[Device, list[Moment]]:
    tally = _Tally(setup, episodes)
    moments = defaultdict(list)
    for index, stage in enumerate(tally.stages):
        for phase in phases_of(stage):
            for device, parts in tally.at(index, phase).items():
                moments[device].append(Moment(stage.kind, phase, parts))
    teacher = setup.teacher
    if teacher and teacher.is_sampled and any(stage.kind in ("eval", "trajectories") for stage in tally.stages):
        alone = replace(setup.config, stages=[], lora=LoraConfig())
        as_policy = replace(setup, config=alone, spec=teacher.spec, model=teacher.model, kinds={"eval"}, teacher=None)
        for device, own in _moments(as_policy, episodes).items():
            moments[device] += [moment._replace(stage="teacher's eval") for moment in own]
    return moments


class _Tally:
    """Adds up what all the processes hold at one time."""

    def __init__(self, setup: Setup, episodes: Episodes) -> None:
        self._setup = setup
        self._placement = setup.placement
        sharded = not setup.placement.learner_in_driver
        self._episodes = episodes
        self._learner = LearnerMemory(setup.config, setup.spec, setup.model, episodes, sharded)
        every = stage_work(setup.config, setup.data)
        self.stages = [stage for stage in every if setup.kinds is None or stage.kind in setup.kinds]

    def at(self, index: int, phase: Phase) -> dict[Device, Counter[Part]]:
        """Return each device's parts during a phase of the stage at `index`."""
        totals: dict[Device, Counter[Part]] = defaultdict(Counter)
        for device, own in self._held(index, phase):
            totals[device] += own.device
            totals[Device(device.node)] += own.host
        return totals

    def _held(self, index: int, phase: Phase) -> Iterator[tuple[Device, Holding]]:
        placement = self._placement
        has_sampled = any(stage.sampled.groups for stage in self.stages[: index + 1])
        # With a lag, they write the cold start's demonstrations.
        has_actors = has_sampled or bool(self._setup.config.lag and self.stages[index].kind == "sft")
        has_ray = has_actors or placement.chains > 1 or not placement.learner_in_driver
        for process in placement.processes:
            if has_actors or process.role != "actor":
                yield process.device, process_overhead(process.device.gpu is not None, process.role == "rank")
        for node in {process.device.node for process in placement.processes} if has_ray else ():
            yield Device(node), Holding(host=Counter({Part.PROCESSES: ray_overhead(placement.nodes[node].cpus)}))
        # The adapter that each stage starts from is in the driver, and is sent to every rank.
        adapter = Counter({Part.BASE: self._setup.config.lora.rank * self._setup.model.adapter.total * FP32})
        for process in placement.processes:
            if process.role != "actor":
                yield process.device, Holding(host=adapter)
        yield placement.driver.device, Holding(Counter({Part.LOCAL_LLM: self._setup.local_llms}))

        yield from self._in_chain(0, index, phase)
        for chain in range(1, placement.chains):
            if self.stages[index].kind in _SIDE_BY_SIDE:
                yield from self._in_chain(chain, index, phase)
            elif self.stages[-1].kind == "eval" and self.stages[index].kind not in _FIRST:
                # Beside a merge or the export, the other chains can be evaluating.
                yield from self._in_chain(chain, len(self.stages) - 1, Phase.SAMPLING)

    def _in_chain(self, chain: int, index: int, phase: Phase) -> Iterator[tuple[Device, Holding]]:
        setup = self._setup
        stage = self.stages[index]
        own = [process for process in self._placement.processes[1:] if process.chain == chain]
        actors = [process for process in own if process.role == "actor"]
        learners = [process for process in own if process.role == "rank"] or [self._placement.driver]
        for process in learners:
            yield process.device, self._learner.holding(stage, phase, process.number)
            if setup.teacher and stage.uses_outside_teacher and phase is not Phase.LOADING:
                shards = len(learners) if setup.teacher.spec.tier == "fused" else 1
                yield process.device, outside_teacher_holding(setup.teacher.spec, setup.teacher.model, shards, phase)
        if is_sampling(stage, phase) and not setup.config.rollout.vllm.urls:
            engine = engine_holding(setup.config, setup.spec, setup.model, self._episodes, stage.sampled)
            for process in actors:
                yield process.device, engine
        if any(each.sampled.groups for each in self.stages[: index + 1]):
            yield from self._published(learners[0], actors, is_sampling(stage, phase))

    def _published(self, source: Process, actors: Sequence[Process], in_use: bool) -> Iterator[tuple[Device, Holding]]:
        """Yield the copies of the weights that are on their way to the engines."""
        size = self._setup.model.weights.total * PRECISIONS[self._setup.spec.precision].itemsize
        copy = Holding(host=Counter({Part.PUBLISHED: size}))
        is_gathered = source.role == "rank" or source.device.gpu is not None
        if in_use and is_gathered:
            yield source.device, copy
        if not self._setup.config.rollout.vllm.urls:
            # Each node's store has a copy, and keeps its pages after the weights have gone.
            for node in {process.device.node for process in (source, *actors)}:
                yield Device(node), copy


def gigabytes(size: float) -> str:
    """Format bytes as GB, without the unit."""
    return f"{size / GB:.1f}" if size >= 10 * GB else f"{size / GB:.2f}"


def _peak(own: DevicePlan) -> str:
    text = f"{gigabytes(own.peak.total)} GB"
    if own.capacity:
        text += f" of {gigabytes(own.capacity)}"
    if gigabytes(own.at_limits) != gigabytes(own.peak.total):
        text += f", or {gigabytes(own.at_limits)} if every episode runs to its limits"
    return text


def _table(own: DevicePlan) -> list[str]:
    """Show sampling and learning where each holds most, and the peak if it is in another phase."""
    phases = dict.fromkeys([Phase.SAMPLING, Phase.LEARNING, own.peak.phase])
    moments = [moment for moment in map(own.heaviest, phases) if moment]
    rows = [["GB", *(f"{moment.phase} ({moment.stage})" for moment in moments)]]
    for part in Part:
        sizes = [moment.parts[part] for moment in moments]
        if max(sizes) >= _SMALLEST_SHOWN:
            rows.append([part, *(f"{size / GB:.2f}" if size else "" for size in sizes)])
    rows.append(["total", *(f"{moment.total / GB:.2f}" for moment in moments)])
    label_width = max(len(row[0]) for row in rows)
    lines = []
    for label, *cells in rows:
        aligned = [cell.rjust(len(title)) for cell, title in zip(cells, rows[0][1:], strict=True)]
        lines.append("  ".join(["  ", label.ljust(label_width), *aligned]).rstrip())
    return lines


def _numbered(noun: str, numbers: Sequence[int]) -> str:
    """Write numbers in ranges, as in `GPUs 0-3, 6`."""
    ranges = []
    for _, run in itertools.groupby(enumerate(numbers), key=lambda pair: pair[1] - pair[0]):
        first, *rest = (number for _, number in run)
        ranges.append(f"{first}-{rest[-1]}" if rest else str(first))
    return f"{noun}{'s' if len(numbers) > 1 else ''} {', '.join(ranges)}"
