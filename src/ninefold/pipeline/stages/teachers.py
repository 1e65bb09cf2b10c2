"""A run's teachers as its stages see them: an expert for each cell, or `mopd.teacher` for them all."""

from collections.abc import Mapping, Sequence

from ninefold.distill.teachers import Teacher, check_vocabulary
from ninefold.pipeline.cache.fingerprint import Fingerprint
from ninefold.pipeline.cache.fingerprint_parts import Fingerprints
from ninefold.pipeline.graph import Stage, StageJob
from ninefold.pipeline.plan import Plan
from ninefold.rl.models.policy import PolicySpec
from ninefold.rl.models.storage.store import ModelSource, OutsideModel
from ninefold.rl.rollout.prompts import Cell


class Teachers:
    """Gives a stage the inputs, the fingerprint and the models that its teachers need."""

    def __init__(self, plan: Plan, parts: Fingerprints, experts: Mapping[Cell, Stage]) -> None:
        self._plan = plan
        self._experts = experts
        self._outside = plan.outside_teacher
        self.fingerprint: Fingerprint = parts.outside_teacher()
        """An expert counts as an input instead."""

    def inputs(self, cells: Sequence[Cell]) -> list[Stage]:
        """Return the stages that make these cells' teachers."""
        return [] if self._outside else [self._experts[cell] for cell in cells]

    def to_score(self, job: StageJob, cells: Sequence[Cell]) -> dict[Cell, Teacher]:
        """Return each cell's teacher."""
        if self._outside:
            return dict.fromkeys(cells, self._outside)
        folders = {cell: job.model_of(self._experts[cell]) for cell in cells}
        for folder in folders.values():
            check_vocabulary(folder, self._plan.base.renderer)
        return dict(folders)

    def to_sample(self, job: StageJob, cell: Cell) -> tuple[ModelSource, PolicySpec]:
        """Return a cell's teacher as a backend loads it."""
        if isinstance(self._outside, OutsideModel):
            return self._outside, self._outside.spec
        return job.model_of(self._experts[cell]), self._plan.spec
