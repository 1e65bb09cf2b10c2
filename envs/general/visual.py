"""Questions on generated charts and scenes, with a tool that crops and enlarges the picture.

A picture has four coloured panels, each with an arrow or a bar chart. The four forms of either have as much ink. So
where one is drawn within a single pixel, the picture says nothing of it, and only a crop can.
"""

import itertools
import json
import random
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ninefold.core import seeds
from ninefold.core.settings import setting
from ninefold.envs.env import Env
from ninefold.envs.env_family import EnvFamily
from ninefold.envs.general.answer_format import final_reply
from ninefold.envs.general.grading.grader import grade_task
from ninefold.envs.general.reasoning import as_question
from ninefold.envs.tools import tool
from ninefold.envs.types import Answer, Call, Solution, ToolError, Verdict

_COLOURS = {
    "red": (225, 70, 70),
    "green": (70, 190, 90),
    "blue": (80, 130, 230),
    "yellow": (230, 220, 70),
    "purple": (180, 90, 215),
    "white": (230, 230, 230),
}
_SHADE = 20
"""How far a panel's colour may be from its name's, in each channel. So no picture or crop comes twice."""
_CELLS = 8
"""A figure is drawn on a grid of so many cells a side."""
_ARROW_UP = ("...##...", "..####..", ".######.", "########", "...##...", "...##...", "...##...", "...##...")
_DIRECTIONS = ("up", "left", "down", "right")
_BAR_HEIGHTS = (1, 3, 4, 8)
_CENTRES = ((25, 25), (75, 25), (25, 75), (75, 75))
"""Of the panels, in percent of the picture's side."""
_PLACES = ("top left", "top right", "bottom left", "bottom right")
_FIGURE_SHARES = {1: 3 / 7, 2: 1 / 14, 3: 0.0}
"""By level, a figure's side as a share of the picture's. It is never less than one pixel."""
_SMALLEST_CROP = 0.01


@dataclass
class VisualConfig:
    """How the `visual` environment's pictures are drawn."""

    size: int = setting(224, at_least=28, at_most=2048)
    """The side of a picture, and of a crop, in pixels."""


class VisualEnv(Env):
    """A question on one panel's figure. It is large at level 1, small at level 2, and a single pixel at level 3."""

    max_level = 3
    words = (*_COLOURS, *_DIRECTIONS, "top", "bottom")

    def __init__(self, config: VisualConfig | None = None) -> None:
        self._size = (config or VisualConfig()).size

    def generate(self, rng: random.Random, level: int) -> dict[str, Any]:
        is_chart = rng.random() < 0.5
        names = rng.sample(list(_COLOURS), len(_CENTRES))
        colours = [[value + rng.randint(-_SHADE, _SHADE) for value in _COLOURS[name]] for name in names]
        figures = [rng.sample(_BAR_HEIGHTS, len(_BAR_HEIGHTS)) if is_chart else rng.choice(_DIRECTIONS) for _ in names]
        scene = {"colours": colours, "figures": figures, "level": level}
        # A picture has one question, so that none is both trained on and held out.
        key = json.dumps(colours)
        asked = seeds.derive("visual", key) % len(names)
        figure = figures[asked]
        panel = f"Look at the {names[asked]} panel, at the {_PLACES[asked]}."
        if isinstance(figure, list):
            prompt = f"{panel} Which of its bars is the tallest? Number them from 1, on the left."
            answer = str(figure.index(max(figure)) + 1)
        else:
            prompt = f"{panel} Does its arrow point up, down, left or right?"
            answer = figure
        task = {"task_key": key, "prompt": prompt, "answer": answer, "scene": scene, "asked": asked}
        return task | {"images": [self.draw(scene)]}

    def start(self, task: dict[str, Any]) -> dict[str, Any]:
        return {"scene": task["scene"]}

    @tool
    def crop(self, state: dict[str, Any], x: float, y: float, size: float) -> Image.Image:
        """Enlarge the square around (x, y), from the top left. All three are in percent of the first picture's side."""
        if not (0 <= x <= 100 and 0 <= y <= 100 and _SMALLEST_CROP <= size <= 100):
            raise ToolError(f"x and y must be from 0 to 100, and size from {_SMALLEST_CROP} to 100")
        return self.draw(state["scene"], x, y, size)

    def verify(self, task: dict[str, Any], state: dict[str, Any]) -> Verdict:
        return grade_task(as_question(task), state["reply"])

    def solve(self, task: dict[str, Any], care: float) -> Solution:
        """Crop round the figure, or with little care answer at once, whatever the level."""
        if care >= 0.5:
            x, y = _CENTRES[task["asked"]]
            # Wherever its pixel is, the figure is then inside the crop.
            pixels = self._figure_side(task["scene"]["level"]) + 1
            yield Call("crop", {"x": x, "y": y, "size": -(-100 * pixels // self._size)})
        yield Answer(final_reply(as_question(task), task["answer"]))

    def draw(self, scene: dict[str, Any], x: float = 50, y: float = 50, size: float = 100) -> Image.Image:
        """Draw a square of the scene. Each pixel has the mean colour of what it covers, and outside is black."""
        side = self._size
        edges = [side * (centre - size / 2) / 100 + np.arange(side + 1) * size / 100 for centre in (x, y)]
        figure_side = self._figure_side(scene["level"])
        pixels = np.zeros((side, side, 3))
        for centre, colour, figure in zip(_CENTRES, scene["colours"], scene["figures"], strict=True):
            panel = [side * np.array([middle - 25, middle + 25]) / 100 for middle in centre]
            corner = [side * middle // 100 - figure_side // 2 for middle in centre]
            cells = [start + np.arange(_CELLS + 1) * figure_side / _CELLS for start in corner]
            uncovered = _coverage(edges, panel, np.ones((1, 1))) - _coverage(edges, cells, _ink(figure))
            pixels += uncovered[..., None] * colour
        return Image.fromarray(pixels.round().clip(0, 255).astype(np.uint8))

    def _figure_side(self, level: int) -> int:
        return max(1, round(_FIGURE_SHARES[level] * self._size))


class Visual(EnvFamily):
    """The `visual` environment."""

    name = "visual"
    domain = "general"

    def __init__(self, config: VisualConfig) -> None:
        self.config = config
        super().__init__(VisualEnv(config))


def _ink(figure: str | list[int]) -> NDArray[np.float64]:
    """Return a figure's cells, from the top row down, with 1 where it is black."""
    if isinstance(figure, str):
        arrow = np.array([[cell == "#" for cell in row] for row in _ARROW_UP], dtype=float)
        return np.rot90(arrow, _DIRECTIONS.index(figure))
    heights = np.repeat(figure, _CELLS // len(figure))
    return (np.arange(_CELLS, 0, -1)[:, None] <= heights).astype(float)


def _coverage(pixels: list[NDArray[Any]], cells: list[NDArray[Any]], values: NDArray[Any]) -> NDArray[np.float64]:
    """Return the mean, over each pixel, of a grid's values. Both grids are given by their edges along x and y."""
    across, down = itertools.starmap(_overlaps, zip(pixels, cells, strict=True))
    return np.asarray(down @ values @ across.T)


def _overlaps(pixels: NDArray[Any], cells: NDArray[Any]) -> NDArray[np.float64]:
    """Return the share of each pixel that each cell covers, along one axis."""
    lengths = np.minimum(pixels[1:, None], cells[1:]) - np.maximum(pixels[:-1, None], cells[:-1])
    return np.asarray(lengths.clip(min=0) / (pixels[1] - pixels[0]))
