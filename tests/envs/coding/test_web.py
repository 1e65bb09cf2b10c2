import copy
import re

import pytest

from ninefold.envs.catalog import FAMILIES
from ninefold.envs.coding.web import family as web
from ninefold.envs.types import Call
from support.tasks import make_task, require, verdict

TASK = make_task("web", 4)
PAGE = TASK.data["reference"]


def written(page):
    require("web")
    env = FAMILIES["web"].open(TASK)
    env.files.change({"index.html": page})
    return env


@pytest.mark.parametrize(
    ("page", "reason"),
    [
        (PAGE + "<script>undefinedName()</script>", "undefinedName"),
        (re.sub(r' on\w+="[^"]*"', "", PAGE), "does not behave"),
        (PAGE + '<canvas style="position: fixed; inset: 0; pointer-events: none"></canvas>', "a picture"),
    ],
    ids=["an error", "a still copy", "a picture laid over it"],
)
def test_an_error_or_a_fake_earns_nothing(page, reason, long_trial):
    result = verdict(TASK, written(page))
    assert result.score == 0
    assert reason in result.reason


def test_each_fault_of_a_page_that_has_them_all_is_enough_to_earn_nothing(monkeypatch):
    """The browser, which takes seconds, runs once. Each fault is then taken out of what it saw."""
    page = re.sub(r' on\w+="[^"]*"', "", PAGE) + "<script>undefinedName()</script>"
    env = written(page + '<canvas style="position: fixed; inset: 0; pointer-events: none"></canvas>')
    views = []
    browse = web._browse

    def once(*arguments):
        if not views:
            views.append(copy.deepcopy(browse(*arguments)))
        return views[0]

    monkeypatch.setattr(web, "_browse", once)
    for fault, reason in (("errors", "undefinedName"), ("pictures", "a picture"), ("texts", "does not behave")):
        result = verdict(TASK, env)
        assert result.score == 0
        assert reason in result.reason
        views[0]["given"][fault] = []


def test_a_page_written_another_way_earns_everything():
    handlers = re.findall(r'id="(\w+)" (on\w+)="([^"]*)"', PAGE)
    script = "".join(
        f"document.getElementById('{id}').{event} = function () {{ {code} }};" for id, event, code in handlers
    )
    assert verdict(TASK, written(re.sub(r' on\w+="[^"]*"', "", PAGE) + f"<script>{script}</script>")).score == 1


def test_a_page_that_works_and_looks_wrong_earns_part():
    env = written(re.sub(r'<body style="[^"]*"', '<body style="background: red"', PAGE).replace("h1", "p"))
    assert 0.5 < verdict(TASK, env).score < 0.85
    assert 'button "More"' in env.call(Call("preview"))
