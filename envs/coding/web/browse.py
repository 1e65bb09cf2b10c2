"""A script that runs inside a sandbox: it takes two pages through one scenario, and prints what it saw as JSON."""

import io
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from playwright.sync_api import Browser, Error, Page, sync_playwright

_TIMEOUT_MILLISECONDS = 5000
_PICTURES = "img, canvas, svg, video, object, embed, iframe"
_COLOUR_TOLERANCE = 24
"""How far each of two pixels' channels may differ, out of 255, for the pixels to count as the same."""


def observe(browser: Browser, html: str, ids: list[str], actions: list[list[str]]) -> tuple[dict[str, Any], Any]:
    """Load a page and perform the actions. Returns what was seen, and a screenshot from before them or None.

    Locators run apart from the page's scripts, so a page cannot redefine what they read.
    """
    page = browser.new_page(viewport={"width": 480, "height": 320})
    page.set_default_timeout(_TIMEOUT_MILLISECONDS)
    errors: list[str] = []
    page.on("pageerror", lambda error: errors.append(error.message))
    seen: dict[str, Any] = {"errors": errors, "texts": []}
    try:
        page.set_content(html)
        seen["missing"] = [id for id in ids if page.locator(f"#{id}").count() != 1]
        if seen["missing"]:
            return seen, None
        seen["pictures"] = page.locator(_PICTURES).count()
        seen["structure"] = page.locator("body").aria_snapshot()
        screenshot = Image.open(io.BytesIO(page.screenshot()))
        pixels = np.asarray(screenshot.convert("RGB"), dtype=int)
        seen["texts"].append(visible_words(page, ids))
        for action, id, text in actions:
            if action == "click":
                page.click(f"#{id}")
            elif action == "fill":
                page.fill(f"#{id}", text)
            seen["texts"].append(visible_words(page, ids))
    except Error as error:
        errors.append(error.message)
        return seen, None
    return seen, pixels


def visible_words(page: Page, ids: list[str]) -> list[list[str]]:
    """Return the words that each element shows."""
    elements = [page.locator(f"#{id}") for id in ids]
    return [element.inner_text().split() if element.is_visible() else [] for element in elements]


def pixel_similarity(wanted: Any, given: Any) -> float:
    """Score two screenshots from 0 to 1.

    Half is for the background and half for what is drawn on it, or an empty page would look nearly right.
    """
    same = np.abs(wanted - given).max(-1) <= _COLOUR_TOLERANCE
    # The last pixel gives the colour of the background.
    drawn = np.any(wanted != wanted[-1, -1], -1) | np.any(given != given[-1, -1], -1)
    background_score = 0 if drawn.all() else same[~drawn].mean()
    return float(same[drawn].mean() + background_score) / 2


def main() -> None:
    """Compare the two pages of job.json, in the Chromium whose path is the first argument."""
    job = json.loads(Path("job.json").read_text())
    reference_html, candidate_html = job["pages"]
    with sync_playwright() as playwright:
        # Chromium's own sandbox cannot start inside ours, and Playwright leaves it off.
        browser = playwright.chromium.launch(executable_path=sys.argv[1], args=["--disable-gpu", "--no-zygote"])
        wanted, wanted_pixels = observe(browser, reference_html, job["ids"], job["actions"])
        given, given_pixels = observe(browser, candidate_html, job["ids"], job["actions"])
        similarity = 0.0
        if wanted_pixels is not None and given_pixels is not None:
            similarity = pixel_similarity(wanted_pixels, given_pixels)
        print(json.dumps({"wanted": wanted, "given": given, "pixels": similarity}), flush=True)


if __name__ == "__main__":
    main()
