import itertools
import json
import math
import shutil

import pytest
import torch

from ninefold.core.errors import InputError
from ninefold.distill.mopd import teach
from ninefold.distill.teachers import Teachers, divergence
from ninefold.distill.warmup import paired
from ninefold.rl.models.checkpoint import save_checkpoint
from ninefold.rl.models.packing import TrainingSample
from support.episodes import ended
from support.models import fixed_policy, make_policy, random_weights
from support.runs import renderer

CELLS = [(domain, effort) for domain in ("general", "agents", "coding") for effort in ("max", "high", "low")]


class GivenTeachers(dict):
    def loaded_first(self, cells):
        return sorted(set(cells))


def said(tokens, cell=CELLS[0], group=0):
    rollout = ended(length=len(tokens), group=group)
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
    lesson = teach([said([0, 1, 2])], student, GivenTeachers({CELLS[0]: teacher}), r_max=2.0, temperature=1.0)
    assert lesson.rows[0].advantages == pytest.approx([2, math.log(2), -2])
    assert lesson.metrics["teacher/general-max/clip_rate"] == pytest.approx(2 / 3)
    assert lesson.metrics["teacher/general-max/kl"] == pytest.approx(-math.log(59 * 2 / 79) / 3)


def test_a_teacher_that_is_the_student_gives_no_reward_at_any_temperature(folders):
    teachers = Teachers(folders, expert(0).spec, renderer(), resident=1)
    lesson = teach([said([5, 6, 7]), said([5, 9])], expert(0), teachers, r_max=5.0, temperature=0.5)
    assert [list(row.advantages) for row in lesson.rows] == [[0, 0, 0], [0, 0]]


@pytest.mark.parametrize("resident", [1, 2, 9])
def test_each_rollout_is_scored_by_its_own_cells_teacher(folders, resident):
    student, row = expert(9), [TrainingSample([1, 5, 6], [1, 2])]
    expected = [(expert(index).logprobs(row, 1.0)[0] - student.logprobs(row, 1.0)[0]).tolist() for index in range(9)]
    teachers = Teachers(folders, student.spec, renderer(), resident)
    for _ in range(2):
        rollouts = [said([5, 6], cell, group) for group, cell in enumerate(CELLS)]
        order = teachers.loaded_first(CELLS)
        rows = teach(rollouts, student, teachers, r_max=50.0, temperature=1.0).rows
        assert [row.advantages for row in rows] == [expected[CELLS.index(c)] for c in order]
    assert len({id(teachers[cell]) for cell in CELLS}) == resident


def test_a_teacher_with_two_ids_swapped_is_refused(folders, tmp_path):
    path = shutil.copytree(folders[CELLS[0]], tmp_path / "teacher") / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    path.write_text(json.dumps(tokenizer))
    with pytest.raises(InputError, match="vocabulary differs"):
        Teachers({CELLS[0]: path.parent}, expert(0).spec, renderer(), resident=1)


def test_divergence_is_the_students_kl_to_the_teacher_for_each_token():
    student, teacher = (fixed_policy(torch.tensor(p).log().tolist()) for p in ([0.5, 0.5], [0.9, 0.1]))
    rows = [TrainingSample([0, 1, 1], [1, 2]), TrainingSample([0, 0], [1])]
    assert divergence(student, teacher, rows) == pytest.approx(0.5 * math.log(0.5 / 0.9) + 0.5 * math.log(5))


def test_the_warm_up_shows_one_task_at_every_effort_even_if_an_expert_lost_some():
    experts = [[said([task], group=task) for task in kept] for kept in (range(6), (0, 2, 5))]
    for whole, gappy in itertools.islice(zip(*paired(experts, 0), strict=True), 18):
        assert gappy == (whole if whole[0].tokens[1] in (0, 2, 5) else [])
