"""The experts as teachers, loaded from disk as they are needed."""

import json
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import torch

from ninefold.core.errors import InputError
from ninefold.harnesses.tokens.renderer import Renderer
from ninefold.rl.algorithms.workbench import Cell
from ninefold.rl.models.checkpoint import load_weights
from ninefold.rl.models.packing import TrainingSample
from ninefold.rl.models.policy import Policy, PolicySpec, Weights


class Teachers:
    def __init__(
        self,
        folders: Mapping[Cell, Path],
        spec: PolicySpec,
        renderer: Renderer,
        resident: int,
        load: Callable[[Path], Weights] = load_weights,
    ) -> None:
        """At most `resident` teachers are in memory at once."""
        for folder in folders.values():
            _check_vocabulary(folder, renderer)
        self._folders, self._spec, self._resident, self._load = folders, spec, resident, load
        self._loaded: OrderedDict[Cell, Policy] = OrderedDict()

    def __getitem__(self, cell: Cell) -> Policy:
        """Valid until another teacher is asked for, which may be loaded into the same memory."""
        if cell not in self._loaded:
            full = len(self._loaded) == self._resident
            policy = self._loaded.popitem(last=False)[1] if full else Policy(self._spec)
            policy.load(self._load(self._folders[cell]))
            self._loaded[cell] = policy
        self._loaded.move_to_end(cell)
        return self._loaded[cell]

    def loaded_first(self, cells: Iterable[Cell]) -> list[Cell]:
        return sorted(set(cells), key=lambda cell: (cell not in self._loaded, cell))


def log_ratios(
    student: Policy, teacher: Policy, rows: Sequence[TrainingSample], temperature: float = 1.0
) -> list[torch.Tensor]:
    """log teacher - log student, for each row's trained tokens."""
    # Both sides score the very same packing, or MXFP8 rounding would turn kernel noise into reward.
    pairs = zip(teacher.logprobs(rows, temperature), student.logprobs(rows, temperature), strict=True)
    return [taught - learnt for taught, learnt in pairs]


@torch.no_grad()
def divergence(student: Policy, teacher: Policy, rows: Sequence[TrainingSample]) -> float:
    """KL(student || teacher) over the whole vocabulary, averaged over the rows' trained positions."""
    total = 0.0
    for batch in student.packs(rows):
        own_features, taught_features = student.network.features(batch), teacher.network.features(batch)
        for chunk in student.chunks(batch):
            own, taught = student.distributions(own_features[chunk]), teacher.distributions(taught_features[chunk])
            total += float((own.exp() * (own - taught)).sum())
    return total / max(1, sum(len(row.trained) for row in rows))


def _check_vocabulary(folder: Path, renderer: Renderer) -> None:
    """A teacher scores the student's ids, so each id must mean the same to both. Equal sizes prove nothing."""
    saved = json.loads((folder / "tokenizer.json").read_bytes())
    own = json.loads(renderer.tokenizer.backend_tokenizer.to_str())

    def tokens(tokenizer: dict) -> tuple[object, dict[int, str]]:
        return tokenizer["model"]["vocab"], {token["id"]: token["content"] for token in tokenizer["added_tokens"]}

    if tokens(saved) != tokens(own):
        raise InputError(f"{folder}: the teacher's vocabulary differs from the student's")
