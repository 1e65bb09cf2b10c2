import itertools
import json
import math
import shutil

import pytest
import torch

from ninefold.core.errors import InputError
from ninefold.distill.mopd import Distillation, MopdConfig
from ninefold.distill.teachers import check_vocabulary
from ninefold.distill.warmup import paired
from ninefold.rl.algorithms.losses import LossConfig
from ninefold.rl.algorithms.objective import Objective
from ninefold.rl.models.packing import TrainingSample
from ninefold.rl.models.storage.checkpoint import save_checkpoint
from ninefold.rl.models.storage.store import ModelStore
from ninefold.rl.training.learners.local import LocalBackend, LocalModel
from ninefold.rl.training.optim.optimizers import OptimConfig
from support.episodes import finished_rollout
from support.models import fixed_policy, make_policy, random_weights
from support.runs import renderer

CELLS = [(domain, effort) for domain in ("general", "agents", "coding") for effort in ("max", "high", "low")]


def distil(rollouts, student, teachers, step=0, **settings):
    return Distillation(MopdConfig(**settings), Objective(LossConfig(), student), teachers).build_batch(rollouts, step)


def said(tokens, cell=CELLS[0], group=0):
    rollout = finished_rollout(length=len(tokens), group=group)
    rollout.domain, rollout.effort = cell
    rollout.segments[0].tokens[1:] = tokens
    return rollout


def expert(index):
    return make_policy("qwen3_moe", renderer().vocabulary_size, seed=index, precision="fp32")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root, config = tmp_path_factory.mktemp("experts"), expert(0).spec.config
    for index in range(9):
        save_checkpoint(root / str(index), config, random_weights(config, index), renderer())
    return {cell: root / str(index) for index, cell in enumerate(CELLS)}


def test_token_rewards_are_log_ratios_clipped_at_both_ends():
    student = fixed_policy([math.log(p) for p in (0.01, 0.2, 0.79)])
    teacher = fixed_policy([math.log(p) for p in (0.59, 0.4, 0.01)])
    batch = distil([said([0, 1, 2])], LocalModel(student, {"teacher": teacher}), {CELLS[0]: "teacher"}, r_max=2.0)
    assert batch.samples[0].advantages == pytest.approx([2, math.log(2), -2])
    assert batch.metrics["teacher/general-max/clip_rate"] == pytest.approx(2 / 3)
    assert batch.metrics["teacher/general-max/kl"] == pytest.approx(-math.log(59 * 2 / 79) / 3)


def test_a_teacher_that_is_the_student_gives_no_reward_at_any_temperature(folders):
    student = LocalBackend(ModelStore(None)).load(folders[CELLS[0]], expert(0).spec)
    batch = distil([said([5, 6, 7]), said([5, 9])], student, folders, temperature=0.5)
    assert [list(sample.advantages) for sample in batch.samples] == [[0, 0, 0], [0, 0]]


@pytest.mark.parametrize("resident", [1, 2, 9])
def test_each_rollout_is_scored_by_its_own_cells_teacher(folders, resident, monkeypatch):
    student = LocalBackend(ModelStore(None), resident).learner(folders[CELLS[0]], expert(0).spec, OptimConfig(), 2)
    sample = [TrainingSample([1, 5, 6], [1, 2])]
    expected = [(expert(index).logprobs(sample, 1.0)[0] - student.logprobs(sample)[0]).tolist() for index in range(9)]
    loads, load = [], ModelStore.load
    monkeypatch.setattr(ModelStore, "load", lambda *given: loads.append(given) or load(*given))
    for step in range(2):
        rollouts = [said([5, 6], cell, group) for group, cell in enumerate(CELLS)]
        samples = distil(rollouts, student, folders, step, r_max=50.0).samples
        assert [sample.advantages for sample in samples] == [expected[CELLS.index(cell)] for cell in sorted(CELLS)]
    assert len(loads) == 18 - resident
    assert len({id(student._teacher(folder)) for folder in folders.values()}) == resident


def test_a_teacher_with_two_ids_swapped_is_refused(folders, tmp_path):
    path = shutil.copytree(folders[CELLS[0]], tmp_path / "teacher") / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    path.write_text(json.dumps(tokenizer))
    with pytest.raises(InputError, match="vocabulary differs"):
        check_vocabulary(path.parent, renderer())


def test_kl_is_the_students_kl_to_the_teacher_for_each_token():
    student, teacher = (fixed_policy(torch.tensor(p).log().tolist()) for p in ([0.5, 0.5], [0.9, 0.1]))
    rows = [TrainingSample([0, 1, 1], [1, 2]), TrainingSample([0, 0], [1])]
    assert LocalModel(student, {"teacher": teacher}).kl(rows, "teacher") == pytest.approx(
        0.5 * math.log(0.5 / 0.9) + 0.5 * math.log(5)
    )


def test_the_warm_up_shows_one_task_at_every_effort_even_if_an_expert_lost_some():
    experts = [[said([task], group=task) for task in kept] for kept in (range(6), (0, 2, 5))]
    for whole, gappy in itertools.islice(zip(*paired(experts, 0), strict=True), 18):
        assert gappy == (whole if whole[0].tokens[1] in (0, 2, 5) else [])
