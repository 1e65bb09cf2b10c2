"""A script that runs inside a sandbox: it takes two pages through one scenario, and prints what it saw as JSON."""

import io
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from playwright.sync_api import Browser, Error, sync_playwright

_MILLISECONDS = 5000
_PICTURES = "img, canvas, svg, video, object, embed, iframe"


def observe(browser: Browser, html: str, ids: list[str], actions: list[list[str]]) -> tuple[dict[str, Any], Any]:
    """Locators run apart from the page's scripts, so a page cannot redefine what they read."""
    page = browser.new_page(viewport={"width": 480, "height": 320})
    page.set_default_timeout(_MILLISECONDS)
    errors: list[str] = []
    page.on("pageerror", lambda error: errors.append(error.message))
    seen: dict[str, Any] = {"errors": errors, "texts": []}
    try:
        page.set_content(html)
        seen["missing"] = [id for id in ids if page.locator(f"#{id}").count() != 1]
        if seen["missing"]:
            return seen, None
        seen["pictures"], seen["structure"] = page.locator(_PICTURES).count(), page.locator("body").aria_snapshot()
        pixels = np.asarray(Image.open(io.BytesIO(page.screenshot())).convert("RGB"), dtype=int)
        for action, id, text in [["", "", ""], *actions]:
            if action == "click":
                page.click(f"#{id}")
            elif action == "fill":
                page.fill(f"#{id}", text)
            elements = [page.locator(f"#{each}") for each in ids]
            seen["texts"].append([element.inner_text().split() if element.is_visible() else [] for element in elements])
    except Error as error:
        errors.append(error.message)
        return seen, None
    return seen, pixels


def likeness(wanted: Any, given: Any) -> float:
    """Half for the background and half for what is drawn on it, or an empty page would look nearly right."""
    same = np.abs(wanted - given).max(-1) <= 24
    drawn = np.any(wanted != wanted[-1, -1], -1) | np.any(given != given[-1, -1], -1)
    return float(same[drawn].mean() + (same[~drawn].mean() if not drawn.all() else 0)) / 2


def main() -> None:
    job = json.loads(Path("job.json").read_text())
    with sync_playwright() as playwright:
        # Chromium's own sandbox cannot start inside ours, and Playwright leaves it off.
        browser = playwright.chromium.launch(executable_path=sys.argv[1], args=["--disable-gpu", "--no-zygote"])
        (wanted, one), (given, other) = (observe(browser, html, job["ids"], job["actions"]) for html in job["pages"])
        pixels = 0.0 if one is None or other is None else likeness(one, other)
        print(json.dumps({"wanted": wanted, "given": given, "pixels": pixels}), flush=True)


if __name__ == "__main__":
    main()
