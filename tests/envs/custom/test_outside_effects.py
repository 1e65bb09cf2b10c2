"""The checks before a run make each of a solver's calls once."""

import random
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import fake_mcp
import pytest

from ninefold import Answer, Call, Env, McpEnv, ToolError, tool
from ninefold.envs.catalog import build_families
from ninefold.envs.sandboxes.shells import SandboxConfig
from ninefold.envs.validate import validate_task
from ninefold.harnesses.demonstrations import Demonstrator, TooLong
from ninefold.harnesses.tokens.scratch_tokenizer import byte_renderer
from support.episodes import HERMES
from support.files import write_jsonl
from support.pretrained import pretrained
from support.runs import ONE_CELL

OWN = ["experiment=smoke", *ONE_CELL, "domains.general.env=own", "domains.general.levels=[1]", "max_context=4096"]
OWN += ["domains.general.sft_levels=[1]", "domains.general.max_reply_tokens=null", "domains.general.max_tokens=1024"]
SENT = []


class Mailer(Env):
    def generate(self, rng, level):
        return {"prompt": f"Write to {rng.randrange(20)}.", "system": "Be polite."}

    @tool
    def send(self, state, text: str):
        """Send a letter."""
        if not text:
            raise ToolError("it is empty")
        SENT.append(text)
        state["sent"] = state.get("sent", 0) + 1

    def verify(self, task, state):
        return all_sent(task, state)

    def solve(self, task, care):
        yield Call("send", {"text": ""})
        for letter in "abc":
            yield Call("send", {"text": f"{task['prompt']} {letter}"})
        yield Answer("Sent.")


def all_sent(task, state):
    return state.get("sent") == 3


class Remote(McpEnv):
    def generate(self, rng, level):
        return {"prompt": f"Do job {rng.randrange(1000)}."}

    def prepare(self, task):
        return [Call("setup")]

    def verify(self, task, state):
        return len(state["calls"]) == 3

    def solve(self, task, care):
        for name in "abc":
            yield Call(name)
        yield Answer("Done.")


class Reader(Env):
    def __init__(self, needs):
        self.needs = needs

    def generate(self, rng, level):
        return {"prompt": "Read the page."}

    @tool
    def page(self, state):
        """A long page."""
        return f"first {'word ' * 5000}last"

    def verify(self, task, state):
        return state["reply"] == self.needs

    def solve(self, task, care):
        words = (yield Call("page")).split()
        yield Answer(words[0 if self.needs == "first" else -1])


def family(kind, **options):
    return build_families(SandboxConfig(), custom={"own": {"_target_": f"{__name__}.{kind}", **options}})["own"]


@pytest.mark.parametrize("more", ["", "verifier", "file", "verifier file"])
def test_check_makes_each_call_of_an_envs_solver_once(ninefold, more, thorough):
    if more != "verifier file" and not thorough:
        pytest.skip("the default run has one case of these; run the rest with --thorough")
    words = [f"+envs.own._target_={__name__}.Mailer"]
    if "verifier" in more:
        words.append(f"+envs.own.verifier._target_={__name__}.all_sent")
    if "file" in more:
        rows = [{"prompt": f"Write to {number}."} for number in range(40)]
        words.append(f"data.general={write_jsonl(Path('rows.jsonl'), rows)}")
    SENT.clear()
    status, _, errors = ninefold("check", *OWN, *words)
    assert status == 0, errors
    assert len(SENT) >= (120 if "file" in more else 45)
    assert set(Counter(SENT).values()) == {1}


@pytest.mark.parametrize("where", ["own", "shared"])
def test_check_makes_each_call_to_an_mcp_server_once(ninefold, tmp_path, where):
    log = tmp_path / "calls.log"
    shared = fake_mcp.SharedServer(log)
    server = f"url='{shared.url}'" if where == "shared" else f"command=[{sys.executable},{fake_mcp.__file__},{log}]"
    words = [f"+envs.own.{word}" for word in (f"_target_={__name__}.Remote", server, "inspect=dump", "hidden=[setup]")]
    status, _, errors = ninefold("check", *OWN, pretrained(tmp_path / "model"), "max_context=8192", *words)
    shared.stop()
    assert status == 0, errors
    assert log.read_text().split() == ["setup", "dump", "a", "b", "c", "dump"]


def test_an_mcp_environment_pauses_only_if_it_is_replay_safe(tmp_path):
    log = tmp_path / "calls.log"
    command = [sys.executable, fake_mcp.__file__, str(log)]
    assert not family("Remote", command=command).can_pause
    safe = family("Remote", command=command, replay_safe=True)
    assert safe.can_pause
    validate_task(safe, safe.generate(random.Random(0), 1), pausing=True)
    assert log.read_text().split() == ["setup", "a", "setup", "a", "b", "setup", "a", "b", "c"]


def test_a_recording_is_shown_as_the_episode_itself_would_be():
    own = family("Mailer")
    task = own.generate(random.Random(0), 1)
    live, recorded = (
        Demonstrator(byte_renderer(), 8192, recorded).demonstrate(own, task, HERMES, "", 1.0, ["todo", "delegate"])
        for recorded in (False, True)
    )
    assert recorded == live
    text = byte_renderer().text(recorded[-1].tokens)
    assert "Error: it is empty." in text
    # What `generate` gives as `system` is the system message.
    assert text.index("Be polite.") < text.index(HERMES.prompt)


def test_a_recording_still_shows_whether_the_solver_needs_what_a_harness_cuts():
    demonstrator = Demonstrator(byte_renderer(), 8192, recorded=True)
    harness = replace(HERMES, truncation=replace(HERMES.truncation, keep="head", limit=0.05))
    early = family("Reader", needs="first")
    task = early.generate(random.Random(0), 1)
    assert demonstrator.demonstrate(early, task, harness, "", 1.0)
    with pytest.raises(TooLong, match="a result that the solver needs is cut"):
        demonstrator.demonstrate(family("Reader", needs="last"), task, harness, "", 1.0)
