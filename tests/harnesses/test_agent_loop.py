import pytest

from ninefold.envs.types import Call
from ninefold.harnesses.harness import ContextPolicy, Harness, Subagents, ToolStyle
from ninefold.harnesses.prompts import WORDS
from support.episodes import Seat

WINDOW = 4000
FILES = {f"f{number}": f"<content {number}>" + "." * 100 for number in range(200)}


def reader(**policy):
    harness = Harness("any", "", tools=ToolStyle(todo=True), context=ContextPolicy(**policy), memory=0.05)
    return Seat(harness, window=WINDOW, files=FILES)


def read_until(seat, done, start=0):
    for number in range(start, 200):
        seat.call("read", path=f"f{number}")
        if done():
            return number
    pytest.fail("it never happened")


def test_clearing_keeps_every_turn_and_the_latest_results():
    seat = reader(clear_at=0.6)
    last = read_until(seat, lambda: len(seat.agent_loop.segments) == 2)
    assert all(f'"f{number}"' in seat.context for number in range(last + 1))
    assert [f"<content {number}>" in seat.context for number in (0, last - 1, last)] == [False, True, True]
    assert "[cleared]" in seat.context
    assert seat.agent_loop.segment.sampled == []


@pytest.mark.parametrize(("shape", "kept"), [("user_summary", False), ("head_summary_tail", True)])
def test_compaction_keeps_the_task_the_latest_summary_and_the_notes(shape, kept):
    seat, last = reader(compaction=shape), 0
    seat.call("read", path="f0")
    seat.call("memory", action="add", text="The key is blue.")
    seat.call("todo", items=[{"title": "Read on", "stage": "active"}])
    for summary in ("First summary.", "Second summary."):
        last = read_until(seat, lambda: seat.agent_loop.agent.summarizing, last + 1)
        assert 0.75 * WINDOW <= len(seat.agent_loop.segment.tokens) <= 0.9 * WINDOW
        assert WORDS["summarize"] in seat.context
        seat.say(summary)
        assert all(part in seat.context for part in ("The task.", summary, "The key is blue.", "[>] Read on"))
        assert [f"<content {number}>" in seat.context for number in (0, 3, last)] == [kept, False, kept]
    assert "First summary." not in seat.context
    assert (seat.state.compactions, seat.agent_loop.finished) == (2, False)


def test_a_large_result_is_cut_to_leave_room_for_the_summary():
    seat = reader(compaction="user_summary")
    seat.env.files.texts["large"] = "x" * 3900
    seat.call("read", path="large")
    assert seat.agent_loop.agent.summarizing
    assert len(seat.agent_loop.segment.tokens) <= 0.9 * WINDOW


def test_a_call_in_place_of_the_summary_is_an_error_and_loses_nothing():
    seat = reader(compaction="user_summary")
    read_until(seat, lambda: seat.agent_loop.agent.summarizing)
    assert seat.call("read", path="f0").startswith("Error: a summary was asked for")
    assert (seat.agent_loop.agent.summarizing, seat.state.compactions, seat.state.malformed_calls) == (True, 0, 1)


def test_memory_has_a_limit_and_notes_can_be_dropped():
    seat = reader()
    results = [
        seat.call("memory", action=action, text=text) for action, text in (("add", "a" * 500), ("add", "b" * 500))
    ]
    assert results == ["Noted.", "Error: there is room for 800 characters in all."]
    assert (seat.call("memory", action="remove", text="aa"), seat.state.notes) == ("Dropped.", [])


def test_a_sub_agent_has_its_own_context_and_holds_up_later_calls():
    seat = Seat(Harness("any", "", subagents=Subagents(depth=1)), files=FILES)
    read, delegate = Call("read", {"path": "f1"}), Call("delegate", {"brief": "Look at f2."})
    assert seat.calls(read, delegate, read) == []
    assert ("Look at f2." in seat.context, "The task." in seat.context) == (True, False)
    seat.call("read", path="f2")
    seat.call("edit", path="f1", old="content", new="changed")
    assert seat.say("It has dots.") == [FILES["f1"], "It has dots.", FILES["f1"].replace("content", "changed")]
    assert ("The task." in seat.context, "<content 2>" in seat.context) == (True, False)


def test_sub_agents_are_limited_in_depth_and_number():
    seat = Seat(Harness("any", "", subagents=Subagents(depth=2, count=2)))
    assert [seat.call("delegate", brief="Help.") for _ in range(3)] == ["", "", "Error: no such tool."]
    seat.say("No.")
    assert seat.call("delegate", brief="Help.") == "Error: there are no helpers left."


def test_a_call_is_a_repeat_only_if_its_result_is_the_same_too():
    seat = Seat(files={"a.py": "x = 1"})
    seat.call("read", path="a.py")
    seat.call("edit", path="a.py", old="1", new="2")
    seat.call("read", path="a.py")
    assert seat.state.repeated_calls == 0
    seat.call("read", path="a.py")
    seat.call("nothing")
    assert (seat.state.calls, seat.state.repeated_calls, seat.state.malformed_calls) == (5, 1, 1)
