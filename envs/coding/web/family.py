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

from ninefold.envs.coding.terminal import TerminalEnv, texts
from ninefold.envs.coding.web.widgets import WIDGETS
from ninefold.envs.sandboxes.base import SandboxError, SandboxLimits, SandboxMissing, files_of
from ninefold.envs.sandboxes.jail import has_program
from ninefold.envs.sandboxes.shells import LOCAL
from ninefold.envs.types import Answer, Call, Snapshot, Solution, Task, TaskFamily, Tool, Verdict

PAGE = "index.html"
PREVIEW = Tool("preview", "Open the page in a browser, and list its errors and its structure.")
_BLANK = "<!doctype html>\n"
_TITLES = ("Bakery", "Clinic", "Depot", "Garage", "Gym", "Hostel", "Library", "Market", "Studio", "Theatre")
_BACKGROUNDS = ("aliceblue", "beige", "gold", "khaki", "lavender", "lightblue", "lightgreen", "pink", "wheat")
_INKS = ("black", "darkgreen", "indigo", "maroon", "navy", "teal")
_BROWSER = SandboxLimits(seconds=60, memory_bytes=4 << 30, processes=512, disk_bytes=256 << 20, output_bytes=1 << 20)


class _BrowserFailed(Exception):
    """Through the fault of a page, or of the machine."""


class WebEnv(TerminalEnv):
    tools = (*TerminalEnv.tools, PREVIEW)

    def _preview(self) -> str:
        if (seen := _browse(_BLANK, self.files.texts.get(PAGE, ""), "[]", "[]")) is None:
            return "The page hangs or crashes the browser."
        return "\n".join(
            [*(f"Error: {error}" for error in seen["given"]["errors"]), seen["given"].get("structure", "")]
        )


class Web(TaskFamily):
    """Level n has n widgets."""

    name, domain, slow = "web", "coding", True
    max_level = len(WIDGETS)
    words: tuple[str, ...] = (*_TITLES, *_BACKGROUNDS, *_INKS)

    def generate(self, rng: random.Random, level: int) -> Task:
        title, background, ink = map(rng.choice, (_TITLES, _BACKGROUNDS, _INKS))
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
        return WebEnv(LOCAL.open(SandboxLimits(), {PAGE: _BLANK}))

    def verify(self, task: Task, snapshot: Snapshot) -> Verdict:
        reference, page = task.data["reference"], texts(files_of(snapshot)).get(PAGE, "")
        if page in ("", _BLANK):
            return Verdict(0.0, "there is no page")
        ids = re.findall(r' id="(\w+)"', reference)
        if (seen := _browse(reference, page, json.dumps(ids), json.dumps(task.data["actions"]))) is None:
            return Verdict(0.0, "the page hangs or crashes the browser")
        wanted, given = seen["wanted"], seen["given"]
        if given["errors"]:
            return Verdict(0.0, ascii(given["errors"][0])[:200])
        if given["missing"]:
            return Verdict(0.0, f"it needs one #{given['missing'][0]}")
        if given["pictures"] or re.search(r"url\s*\(|data:image", page, re.IGNORECASE):
            return Verdict(0.0, "it has a picture")
        if given["texts"] != wanted["texts"]:
            return Verdict(0.0, "it does not behave as specified")
        structure = difflib.SequenceMatcher(None, *(page["structure"].split("\n") for page in (wanted, given))).ratio()
        reason = f"it works; structure {structure:.2f}, pixels {seen['pixels']:.2f}"
        return Verdict(0.5 + (structure + seen["pixels"]) / 4, reason, correct=True)

    def solve(self, task: Task, care: float) -> Solution:
        yield Call("edit", {"path": PAGE, "old": _BLANK, "new": task.data["reference"]})
        yield Answer("Done.")


@functools.lru_cache(maxsize=256)
def _browse(reference: str, page: str, ids: str, actions: str) -> Mapping | None:
    """None if the page brings the browser down. `ids` and `actions` are JSON, so that the result can be cached."""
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
    """What the browser sees of both pages."""
    job = json.dumps({"pages": [reference, page], "ids": json.loads(ids), "actions": json.loads(actions)})
    files = {"job.json": job, "browse.py": resources.files(__package__).joinpath("browse.py").read_text()}
    result, _ = LOCAL.run(f'python browse.py "$(command -v {_chromium()})"', _BROWSER, files)
    if result.limit or result.status:
        raise _BrowserFailed(f"it broke the {result.limit} limit" if result.limit else result.output[-1000:])
    try:
        seen = dict(json.loads(result.output))
    except ValueError:
        raise _BrowserFailed(result.output[-1000:]) from None
    if errors := seen["wanted"]["errors"]:
        raise _BrowserFailed(errors[0])
    return seen


def _chromium() -> str:
    found = next(filter(has_program, ("chromium", "chromium-browser")), None)
    if not (found and importlib.util.find_spec("playwright") and importlib.util.find_spec("PIL")):
        raise SandboxMissing("sandbox: web tasks need `apt install chromium` and `pip install '.[web]'`")
    return found
