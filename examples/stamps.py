"""An environment with pictures: the agent can enlarge an envelope's corner, to read its stamp."""

import random
from typing import Any

from PIL import Image, ImageDraw

from ninefold import Answer, Call, Env, tool

CORNERS = {"top left": (0, 0), "top right": (192, 0), "bottom left": (0, 192), "bottom right": (192, 192)}


class Stamps(Env):
    """Read the price on an envelope's stamp."""

    # A state is stored as JSON, so the picture is set again by `start`.
    unsaved = ("envelope",)

    def generate(self, rng: random.Random, level: int) -> dict[str, Any]:
        price = str(rng.randrange(100))
        corner = rng.choice(list(CORNERS))
        left, top = CORNERS[corner]
        envelope = Image.new("RGB", (256, 256), "ivory")
        pen = ImageDraw.Draw(envelope)
        pen.rectangle((left + 16, top + 16, left + 48, top + 48), "salmon")
        pen.text((left + 26, top + 26), price, "black")
        return {"prompt": "What does the stamp cost?", "images": [envelope], "price": price, "corner": corner}

    def start(self, task: dict[str, Any]) -> dict[str, Any]:
        return {"envelope": task["images"][0]}

    @tool
    def enlarge(self, state: dict[str, Any], corner: str) -> Image.Image | str:
        """Show one corner, such as `top left`, four times as large."""
        if corner not in CORNERS:
            return f"The corners are {', '.join(CORNERS)}."
        left, top = CORNERS[corner]
        enlarged: Image.Image = state["envelope"].crop((left, top, left + 64, top + 64)).resize((256, 256))
        return enlarged

    def verify(self, task: dict[str, Any], state: dict[str, Any]) -> float:
        return float(state["reply"].strip(" .") == task["price"])

    def solve(self, task: dict[str, Any], care: float) -> Any:
        yield Call("enlarge", {"corner": task["corner"]})
        yield Answer(task["price"])
