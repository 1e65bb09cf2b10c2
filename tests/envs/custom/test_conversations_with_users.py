"""An `Env`'s user turns, messages, coroutines, named rewards, teardown and tool names."""

import asyncio
import json
import random
import sqlite3
import sys
from dataclasses import replace

import pytest

from ninefold import Answer, Call, Env, ServiceLost, tool
from ninefold.envs.catalog import build_families
from ninefold.envs.sandboxes.shells import SandboxConfig
from ninefold.envs.validate import validate_task
from ninefold.harnesses.demonstrations import EXTRA_TOOLS, Demonstrator
from ninefold.harnesses.harness import NATIVE, ContextPolicy, Harness, ToolStyle
from ninefold.harnesses.loading import load_harness
from ninefold.harnesses.tokens.scratch_tokenizer import byte_renderer
from ninefold.harnesses.tools.toolbox import build_toolbox
from ninefold.rl.algorithms.metrics import rollout_metrics
from ninefold.rl.rollout.buffer import PauseCondition
from ninefold.rl.rollout.heartbeat import Heartbeat
from ninefold.rl.rollout.types import Rollout
from ninefold.rl.rollout.worker import RolloutConfig, RolloutWorker, run_episodes
from support.episodes import HERMES, ScriptedEngine, after_steps, make_rollout
from support.files import ROOT

RENDERER = byte_renderer()


def family(target, **entry):
    return build_families(SandboxConfig(), custom={"own": {"_target_": target, **entry}})["own"]


def task_of(own):
    return own.generate(random.Random(0), 1)


def script(own, harness=HERMES):
    (segment,) = Demonstrator(RENDERER, 2000).demonstrate(own, task_of(own), harness, "Go.", 1.0)
    return [segment.tokens[position] for position in segment.sampled]


def play(own, rollouts, *scripts, **options):
    run_episodes(rollouts, ScriptedEngine(*scripts, stop_ids=RENDERER.stop_ids), {"own": own}, RENDERER, **options)
    return rollouts[0]


@pytest.fixture
def booking(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(ROOT / "examples")])
    return family("booking.Booking")


@pytest.mark.parametrize("harness", [HERMES, Harness("own", "", format=NATIVE)], ids=["hermes", "native"])
def test_a_conversation_is_the_same_wherever_it_is_paused(booking, harness):
    task = task_of(booking)
    tokens = script(booking, harness)
    whole = play(booking, [make_rollout(task, harness)], tokens)
    said = [message["content"] for message in whole.snapshot["conversation"]]
    assert said[1:] == [
        *("Good evening.", "I would like a table.", "For how many?", f"We are {task.data['people']}."),
        *("When?", f"At {task.data['hour']}.", f"Booked for {task.data['people']} at {task.data['hour']}."),
    ]
    (sample,) = whole.training_samples()
    assert RENDERER.text([sample.tokens[position] for position in sample.trained]) == RENDERER.text(tokens)
    text = RENDERER.text(sample.tokens)
    assert sorted(map(text.rindex, ["You take bookings.", *said])) == list(map(text.rindex, ["You take", *said]))
    assert (whole.score, rollout_metrics([whole])["reward/hour"]) == (1, 0.5)

    for steps in range(1, len(tokens)):
        paused = play(booking, [make_rollout(task, harness)], tokens, should_pause=after_steps(steps))
        assert paused.stop is None
        restored = Rollout.from_dict(json.loads(json.dumps(paused.to_dict())))
        assert play(booking, [restored], tokens[steps:]) == whole


def test_a_users_message_outlasts_the_compaction_that_it_sets_off(booking):
    task = task_of(booking)
    harness = replace(HERMES, context=ContextPolicy(compaction="user_summary", compact_at=0.1))
    turns = [RENDERER.turn((text,)) for text in ("For how many? " * 10, "A summary.", "Booked.")]
    rollout = play(
        booking, [make_rollout(task, harness, max_context=1000)], [token for turn in turns for token in turn]
    )
    assert rollout.state.compactions == 1
    assert f"A summary.\n\nWe are {task.data['people']}." in RENDERER.text(rollout.segments[1].tokens)


def test_a_model_plays_the_user_with_the_roles_reversed(booking, endpoint):
    own = family("booking.Booking", model="guest", url=endpoint.url)
    endpoint.requests.clear()
    endpoint.reply = lambda request: "Four of us." if len(endpoint.requests) == 1 else "Bye. [DONE]"
    rollout = play(own, [make_rollout(task_of(own))], RENDERER.turn(("How many?",)) + RENDERER.turn(("Well.",)))
    assert [message["content"] for message in rollout.snapshot["conversation"][3:]] == [
        "How many?",
        "Four of us.",
        "Well.",
    ]
    asked = endpoint.requests[-1]["messages"]
    assert "You want a table for" in asked[0]["content"]
    assert [(each["role"], each["content"]) for each in asked[-2:]] == [("assistant", "Four of us."), ("user", "Well.")]
    endpoint.reply = lambda request: {"content": "Fo", "finish_reason": "length"}
    assert "gave no reply" in play(own, [make_rollout(task_of(own))], RENDERER.turn(("How many?",))).crash


def test_show_presents_a_users_environment(ninefold, booking):
    words = ["harness=native", "env=mine", "+envs.mine._target_=booking.Booking", "solved=true"]
    status, output, errors = ninefold("show", *words)
    assert status == 0, errors
    assert all(text in output for text in ("You take bookings.", "Good evening.", "We are", "Booked for"))


def test_a_rows_messages_are_its_conversation(booking):
    said = [("system", "Be kind."), ("user", "Hi."), ("assistant", "Hello."), ("user", "A table.")]
    messages = [{"role": role, "content": text} for role, text in said]
    task = booking.read({"prompt": json.dumps(messages)})
    assert (task.system, task.earlier, task.prompt) == ("Be kind.", ("Hi.", "Hello."), "A table.")
    assert task.key != booking.read({"prompt": "A table."}).key
    with pytest.raises(ValueError, match="in turn"):
        booking.read({"prompt": messages + messages[-1:]})


class Database(Env):
    """Its tools are coroutines, and its state holds a connection, which cannot be copied."""

    unsaved = ("connection",)

    def __init__(self, together=1, fault=None):
        self.connections = set()
        self._barrier = asyncio.Barrier(together)
        self._fault = fault

    def generate(self, rng, level):
        return {"prompt": "Run it."}

    def start(self, task):
        connection = sqlite3.connect(":memory:", check_same_thread=False)
        self.connections.add(connection)
        return {"connection": connection, "runs": 0}

    @tool
    async def run(self, state, text: str, to: str = "") -> str:
        """Run a query."""
        state["runs"] += 1
        await self._barrier.wait()
        fault, self._fault = self._fault, None
        if fault == "hang":
            await asyncio.sleep(60)
        if fault:
            raise {"exit": SystemExit, "lost": ServiceLost}[fault]
        return str(state["connection"].execute(text).fetchone()[0])

    @tool
    def read(self, state, path: str) -> str:
        """Read the meter on a path."""

    async def verify(self, task, state):
        return {"score": state["reply"] == "7", "runs": state["runs"], "reply": state["reply"]}

    async def teardown(self, state):
        self.connections.remove(state["connection"])

    def solve(self, task, care):
        yield Answer((yield Call("run", {"text": "select 7"})))


def test_async_tools_of_different_episodes_wait_together(call_rules):
    tokens = script(family(f"{__name__}.Database"))
    own = family(f"{__name__}.Database", together=3)
    rollouts = [make_rollout(task_of(own)) for _ in range(3)]
    worker = RolloutWorker.__new__(RolloutWorker)
    vars(worker).update(_config=RolloutConfig(), _renderer=RENDERER, _families={"own": own})
    worker._engine = ScriptedEngine(*[tokens] * 3, stop_ids=RENDERER.stop_ids)
    call_rules.seconds = 10
    worker._run_rollouts(rollouts, PauseCondition(), Heartbeat())
    assert [(rollout.score, rollout.verdict.parts) for rollout in rollouts] == [(1, {"runs": 1})] * 3


@pytest.mark.parametrize(("fault", "reason"), [("lost", "runs 1"), ("exit", "SystemExit"), ("hang", "took more than")])
def test_a_coroutines_fault_is_as_any_other_and_every_start_is_torn_down(call_rules, fault, reason):
    tokens = script(family(f"{__name__}.Database"))
    own = family(f"{__name__}.Database", fault=fault)
    call_rules.seconds = 0.5 if fault == "hang" else 30
    assert reason in play(own, [make_rollout(task_of(own))], tokens).verdict.reason
    validate_task(own, task_of(own), pausing=True)
    assert (own._env.connections, own.can_pause) == (set(), False)


def test_an_engine_that_fails_leaves_nothing_open():
    own = family(f"{__name__}.Database")
    with pytest.raises(IndexError):
        play(own, [make_rollout(task_of(own))], [])
    assert own._env.connections == set()


def test_no_harness_gives_a_users_tools_other_words_unless_its_file_names_them():
    own = family(f"{__name__}.Database")
    tools = own.open(task_of(own)).tools
    presets = [load_harness(name, "harness")["terse"] for name in ("claude_code", "hermes", "kimi_code")]
    for harness in (*presets, *(replace(HERMES, tools=ToolStyle(dialect=number, todo=True)) for number in range(30))):
        shown = build_toolbox(harness, tools).shown_tools
        assert [list(shown[name].parameters) for name in ("run", "read")] == [["text", "to"], ["path"]]
        assert Demonstrator(RENDERER, 9000).demonstrate(own, task_of(own), harness, "", 1.0, EXTRA_TOOLS)
    named = build_toolbox(replace(HERMES, tools=ToolStyle(names={"run": "sql", "run.text": "query"})), tools)
    assert list(named.shown_tools["sql"].parameters) == ["query", "to"]
