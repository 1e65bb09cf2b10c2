"""The parts of a generated page: each one's specification, reference HTML, and a scenario that tries it."""

import random
from collections.abc import Callable
from dataclasses import dataclass

PageAction = tuple[str, str, str]
"""`click` or `fill`, an element's id, and the text to fill in."""


@dataclass(frozen=True)
class Widget:
    """A part of a page: what the prompt asks for, HTML that does it, and the actions that test it."""

    specification: str
    html: str
    actions: list[PageAction]


def counter(rng: random.Random) -> Widget:
    """Draw a button that adds to a number."""
    start = rng.randint(0, 20)
    step = rng.randint(2, 9)
    return Widget(
        f'a button #more reading "More", then a span #count that starts at {start} and grows by {step} at each click',
        f'<button id="more" onclick="count.textContent = +count.textContent + {step}">More</button>'
        f'<span id="count">{start}</span>',
        [("click", "more", "")] * rng.randint(2, 4),
    )


def converter(rng: random.Random) -> Widget:
    """Draw an input whose multiple is shown as it is typed."""
    factor = rng.randint(2, 60)
    return Widget(
        f"an input #amount, then an empty span #total that shows {factor} times the amount as it is typed",
        f'<input id="amount" oninput="total.textContent = {factor} * this.value"><span id="total"></span>',
        [("fill", "amount", str(rng.randint(2, 999))) for _ in range(2)],
    )


def switch(rng: random.Random) -> Widget:
    """Draw a button that toggles its own label."""
    first, second = rng.sample(["Open", "Closed", "On", "Off", "Busy", "Free"], 2)
    return Widget(
        f'a button #mode that reads "{first}", and switches between that and "{second}" at each click',
        f"""<button id="mode" onclick="this.textContent = this.textContent == '{first}' ? '{second}' : '{first}'">"""
        f"{first}</button>",
        [("click", "mode", "")] * 3,
    )


def notes(rng: random.Random) -> Widget:
    """Draw a list that the user adds to. One entry is markup, to test that the page shows it as plain text."""
    label = rng.choice(["Add", "Save", "Keep"])
    entries = [f"note {rng.randint(100, 999)}", f"<b>{rng.randint(100, 999)}</b>"]
    actions: list[PageAction] = []
    for entry in entries:
        actions += [("fill", "note", entry), ("click", "add", "")]
    return Widget(
        f'an input #note, a button #add reading "{label}", then an empty ul #notes. A click adds the input\'s text to '
        "the list, as plain text",
        '<input id="note"><button id="add" onclick="'
        "notes.appendChild(document.createElement('li')).textContent = note.value"
        f'">{label}</button><ul id="notes"></ul>',
        actions,
    )


WIDGETS: tuple[Callable[[random.Random], Widget], ...] = (counter, converter, switch, notes)
