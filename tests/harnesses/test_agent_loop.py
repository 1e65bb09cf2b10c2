import pytest

from ninefold.envs.types import Call
from ninefold.harnesses.harness import ContextPolicy, Harness, Subagents, ToolStyle
from ninefold.harnesses.prompts import PHRASES
from support.episodes import ScriptedAgent

WINDOW = 4000
FILES = {f"f{number}": f"<content {number}>" + "." * 100 for number in range(200)}


def agent_with_files(**policy):
    harness = Harness("any", "", tools=ToolStyle(todo=True), context=ContextPolicy(**policy), memory=0.05)
    return ScriptedAgent(harness, window=WINDOW, files=FILES)


def read_until(agent, done, start=0):
    """Read one file after another until `done()`, and return the number of the last."""
    for number in range(start, 200):
        agent.call("read", path=f"f{number}")
        if done():
            return number
    pytest.fail("it never happened")


def test_clearing_keeps_every_turn_and_the_latest_results():
    agent = agent_with_files(clear_at=0.6)
    last = read_until(agent, lambda: len(agent.agent_loop.segments) == 2)
    assert all(f'"f{number}"' in agent.context for number in range(last + 1))
    assert [f"<content {number}>" in agent.context for number in (0, last - 1, last)] == [False, True, True]
    assert "[cleared]" in agent.context
    assert agent.agent_loop.segment.sampled == []


@pytest.mark.parametrize(("compaction", "kept"), [("user_summary", False), ("head_summary_tail", True)])
def test_compaction_keeps_the_task_the_latest_summary_and_the_notes(compaction, kept):
    agent = agent_with_files(compaction=compaction)
    last = 0
    agent.call("read", path="f0")
    agent.call("memory", action="add", text="The key is blue.")
    agent.call("todo", items=[{"title": "Read on", "stage": "active"}])
    for summary in ("First summary.", "Second summary."):
        last = read_until(agent, lambda: agent.agent_loop.agent.summarizing, last + 1)
        assert 0.75 * WINDOW <= len(agent.agent_loop.segment.tokens) <= 0.9 * WINDOW
        assert PHRASES["summarize"] in agent.context
        agent.say(summary)
        assert all(part in agent.context for part in ("The task.", summary, "The key is blue.", "[>] Read on"))
        assert [f"<content {number}>" in agent.context for number in (0, 3, last)] == [kept, False, kept]
    assert "First summary." not in agent.context
    assert (agent.state.compactions, agent.agent_loop.finished) == (2, False)


def test_a_large_result_is_cut_to_leave_room_for_the_summary():
    agent = agent_with_files(compaction="user_summary")
    agent.env.files.texts["large"] = "x" * 3900
    agent.call("read", path="large")
    assert agent.agent_loop.agent.summarizing
    assert len(agent.agent_loop.segment.tokens) <= 0.9 * WINDOW


def test_a_call_in_place_of_the_summary_is_an_error_and_loses_nothing():
    agent = agent_with_files(compaction="user_summary")
    read_until(agent, lambda: agent.agent_loop.agent.summarizing)
    assert agent.call("read", path="f0").startswith("Error: a summary was asked for")
    assert (agent.agent_loop.agent.summarizing, agent.state.compactions, agent.state.malformed_calls) == (True, 0, 1)


def test_memory_has_a_limit_and_notes_can_be_dropped():
    agent = agent_with_files()
    assert agent.call("memory", action="add", text="a" * 500) == "Noted."
    assert agent.call("memory", action="add", text="b" * 500) == "Error: there is room for 800 characters in all."
    assert (agent.call("memory", action="remove", text="aa"), agent.state.notes) == ("Dropped.", [])


def test_a_sub_agent_has_its_own_context_and_later_calls_wait_for_it():
    agent = ScriptedAgent(Harness("any", "", subagents=Subagents(depth=1)), files=FILES)
    read = Call("read", {"path": "f1"})
    delegate = Call("delegate", {"brief": "Look at f2."})
    assert agent.calls(read, delegate, read) == []
    assert ("Look at f2." in agent.context, "The task." in agent.context) == (True, False)
    agent.call("read", path="f2")
    agent.call("edit", path="f1", old="content", new="changed")
    assert agent.say("It has dots.") == [FILES["f1"], "It has dots.", FILES["f1"].replace("content", "changed")]
    assert ("The task." in agent.context, "<content 2>" in agent.context) == (True, False)


def test_sub_agents_are_limited_in_depth_and_number():
    agent = ScriptedAgent(Harness("any", "", subagents=Subagents(depth=2, count=2)))
    assert [agent.call("delegate", brief="Help.") for _ in range(3)] == ["", "", "Error: no such tool."]
    agent.say("No.")
    assert agent.call("delegate", brief="Help.") == "Error: there are no helpers left."


def test_a_call_is_a_repeat_only_if_its_result_is_the_same_too():
    agent = ScriptedAgent(files={"a.py": "x = 1"})
    agent.call("read", path="a.py")
    agent.call("edit", path="a.py", old="1", new="2")
    agent.call("read", path="a.py")
    assert agent.state.repeated_calls == 0
    agent.call("read", path="a.py")
    agent.call("nothing")
    assert (agent.state.calls, agent.state.repeated_calls, agent.state.malformed_calls) == (5, 1, 1)
