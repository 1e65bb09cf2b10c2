import random

import numpy as np
import pytest

from ninefold.envs.general.visual import VisualConfig, VisualEnv
from ninefold.envs.types import ToolError

FIGURES = [["up", "left", "down", "right"], [[8, 1, 3, 4], [1, 8, 3, 4], [4, 3, 8, 1], [3, 4, 1, 8]]]


def views(env, task, figures, **crop):
    """The picture, or a crop of it, with each of these figures in the panel that is asked about."""
    found = set()
    for figure in figures:
        task["scene"]["figures"][task["asked"]] = figure
        found.add(env.draw(task["scene"], **crop).tobytes())
    return found


@pytest.mark.parametrize("size", [28, 56, 101, 224])
@pytest.mark.parametrize("figures", FIGURES)
def test_at_the_top_level_only_a_crop_shows_the_answer(size, figures):
    env = VisualEnv(VisualConfig(size))
    for seed in range(8):
        task = env.generate(random.Random(seed), 3)
        assert len(views(env, task, figures)) == 1
        assert len(views(env, task, figures, **next(env.solve(task, 1.0)).arguments)) == 4


@pytest.mark.parametrize("level", [1, 2])
@pytest.mark.parametrize("figures", FIGURES)
def test_at_the_lower_levels_the_picture_shows_it(level, figures):
    env = VisualEnv(VisualConfig(56))
    assert len(views(env, env.generate(random.Random(0), level), figures)) == 4


def test_the_answer_is_what_the_crop_shows():
    env = VisualEnv()
    for seed in range(24):
        task = env.generate(random.Random(seed), 1)
        ink = np.asarray(env.crop(env.start(task), **next(env.solve(task, 1.0)).arguments)).max(-1) < 20
        if task["answer"].isdigit():
            heights = ink.sum(0)[28::56]
            assert str(heights.argmax() + 1) == task["answer"]
        else:
            # The head has more ink than the shaft.
            halves = {"up": ink[:112], "down": ink[112:], "left": ink[:, :112], "right": ink[:, 112:]}
            assert max(halves, key=lambda side: halves[side].sum()) == task["answer"]


@pytest.mark.parametrize("arguments", [(-1, 50, 10), (50, 50, 0), (50, 50, 101), (float("nan"), 50, 10)])
def test_a_crop_outside_the_picture_is_the_agents_mistake(arguments):
    env = VisualEnv()
    with pytest.raises(ToolError, match="must be from 0 to 100"):
        env.crop(env.start(env.generate(random.Random(0), 1)), *arguments)
