"""Build a page to a specification. Behaviour is the gate; structure and pixels earn the rest."""

import contextlib
import difflib
import functools
import importlib.util
import json
import random
import re
from collections.abc import Mapping
from importlib import resources

from ninefold.envs.coding.terminal import TerminalEnv, text_files
from ninefold.envs.coding.web.widgets import WIDGETS
from ninefold.envs.sandboxes.base import SandboxError, SandboxLimits, SandboxMissing, snapshot_files
from ninefold.envs.sandboxes.jail import has_program
from ninefold.envs.sandboxes.shells import LOCAL_SHELLS
from ninefold.envs.tools import tool
from ninefold.envs.types import Answer, Call, Snapshot, Solution, Task, TaskFamily, Verdict

PAGE = "index.html"
_BLANK = "<!doctype html>\n"
_TITLES = ("Bakery", "Clinic", "Depot", "Garage", "Gym", "Hostel", "Library", "Market", "Studio", "Theatre")
_BACKGROUNDS = ("aliceblue", "beige", "gold", "khaki", "lavender", "lightblue", "lightgreen", "pink", "wheat")
_INKS = ("black", "darkgreen", "indigo", "maroon", "navy", "teal")
_BROWSER = SandboxLimits(seconds=60, memory_bytes=4 << 30, processes=512, disk_bytes=256 << 20, output_bytes=1 << 20)


class _BrowserFailed(Exception):
    """The browser gave no result, through the fault of a page or of the machine."""


class WebEnv(TerminalEnv):
    """A terminal with a browser."""

    @tool
    def preview(self) -> str:
        """Open the page in a browser, and list its errors and its structure."""
        seen = _browse(_BLANK, self.files.texts.get(PAGE, ""), "[]", "[]")
        if seen is None:
            return "The page hangs or crashes the browser."
        errors = [f"Error: {error}" for error in seen["given"]["errors"]]
        return "\n".join([*errors, seen["given"].get("structure", "")])


class Web(TaskFamily):
    """A page of widgets, compared with a reference page in headless Chromium. Level n has n widgets."""

    name = "web"
    domain = "coding"
    slow = True
    max_level = len(WIDGETS)
    words = (*_TITLES, *_BACKGROUNDS, *_INKS)

    def generate(self, rng: random.Random, level: int) -> Task:
        title = rng.choice(_TITLES)
        background = rng.choice(_BACKGROUNDS)
        ink = rng.choice(_INKS)
        widgets = [make(rng) for make in rng.sample(WIDGETS, level)]
        prompt = (
            f"Write {PAGE}, with no other file and no pictures. Its background is {background} and its text {ink}; "
            f'leave all other styles alone. It has an h1 #title reading "{title}", and under it a div for each line '
            "here, with no space between its elements:\n" + "\n".join(f"- {widget.specification}" for widget in widgets)
        )
        head = f'{_BLANK}<body style="background: {background}; color: {ink}">\n<h1 id="title">{title}</h1>\n'
        html = head + "".join(f"<div>{widget.html}</div>\n" for widget in widgets) + "</body>\n"
        actions = [list(action) for widget in widgets for action in widget.actions]
        return Task(self.name, prompt, prompt, {"reference": html, "actions": actions, "deliverable": PAGE}, level)

    def open(self, task: Task) -> WebEnv:
        _chromium()
        return WebEnv(LOCAL_SHELLS.open(SandboxLimits(), {PAGE: _BLANK}))

    def verify(self, task: Task, snapshot: Snapshot) -> Verdict:
        reference = task.data["reference"]
        page = text_files(snapshot_files(snapshot)).get(PAGE, "")
        if page in ("", _BLANK):
            return Verdict(0.0, "there is no page")
        ids = re.findall(r' id="(\w+)"', reference)
        seen = _browse(reference, page, json.dumps(ids), json.dumps(task.data["actions"]))
        if seen is None:
            return Verdict(0.0, "the page hangs or crashes the browser")
        wanted = seen["wanted"]
        given = seen["given"]
        if given["errors"]:
            return Verdict(0.0, ascii(given["errors"][0])[:200])
        if given["missing"]:
            return Verdict(0.0, f"it needs one #{given['missing'][0]}")
        if given["pictures"] or re.search(r"url\s*\(|data:image", page, re.IGNORECASE):
            return Verdict(0.0, "it has a picture")
        if given["texts"] != wanted["texts"]:
            return Verdict(0.0, "it does not behave as specified")
        matcher = difflib.SequenceMatcher(None, wanted["structure"].split("\n"), given["structure"].split("\n"))
        structure = matcher.ratio()
        reason = f"it works; structure {structure:.2f}, pixels {seen['pixels']:.2f}"
        return Verdict(0.5 + (structure + seen["pixels"]) / 4, reason, correct=True)

    def solve(self, task: Task, care: float) -> Solution:
        yield Call("edit", {"path": PAGE, "old": _BLANK, "new": task.data["reference"]})
        yield Answer("Done.")


@functools.lru_cache(maxsize=256)
def _browse(reference: str, page: str, ids: str, actions: str) -> Mapping | None:
    """Return what the browser sees of both pages, or None if `page` brings it down.

    `ids` and `actions` are JSON, so that the result can be cached.
    """
    with contextlib.suppress(_BrowserFailed):
        return _compare(reference, page, ids, actions)
    try:
        _compare(reference, _BLANK, ids, actions)
    except _BrowserFailed as failure:
        raise SandboxError(f"the browser fails on the reference page: {failure}") from None
    # The browser works without this page. A second try tells the page's fault from a passing one.
    with contextlib.suppress(_BrowserFailed):
        return _compare(reference, page, ids, actions)
    return None


def _compare(reference: str, page: str, ids: str, actions: str) -> Mapping:
    """Put both pages through the actions, once, in a sandbox."""
    job = json.dumps({"pages": [reference, page], "ids": json.loads(ids), "actions": json.loads(actions)})
    files = {"job.json": job, "browse.py": resources.files(__package__).joinpath("browse.py").read_text()}
    result, _ = LOCAL_SHELLS.run(f'python browse.py "$(command -v {_chromium()})"', _BROWSER, files)
    if result.limit or result.status:
        raise _BrowserFailed(f"it broke the {result.limit} limit" if result.limit else result.output[-1000:])
    try:
        seen = dict(json.loads(result.output))
    except ValueError:
        raise _BrowserFailed(result.output[-1000:]) from None
    if seen["wanted"]["errors"]:
        raise _BrowserFailed(seen["wanted"]["errors"][0])
    return seen


def _chromium() -> str:
    """Return the name of the browser's program. Raises SandboxMissing unless all that it needs is installed."""
    found = next(filter(has_program, ("chromium", "chromium-browser")), None)
    if not (found and importlib.util.find_spec("playwright") and importlib.util.find_spec("PIL")):
        raise SandboxMissing("sandbox: web tasks need `apt install chromium` and `pip install '.[web]'`")
    return found
