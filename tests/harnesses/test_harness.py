import itertools
import random

import pytest

from ninefold.envs.catalog import FAMILIES
from ninefold.envs.types import Call
from ninefold.harnesses import naming
from ninefold.harnesses.demonstrations import demonstrate, demonstrations
from ninefold.harnesses.formats import FORMATS
from ninefold.harnesses.harness import Harness, HarnessState
from ninefold.harnesses.messages import CALL, END_CALL, END_THINK, THINK
from support import HERMES, codec, make_task, smoke_plan


def workspace():
    return FAMILIES["relay"].open(make_task("relay"))


@pytest.mark.parametrize(("name", "call_format"), list(itertools.product(FAMILIES, FORMATS)))
def test_every_environment_can_be_solved_under_every_format_and_dialect(name, call_format):
    for dialect in range(20):
        assert demonstrate(FAMILIES[name], make_task(name, 3, dialect), Harness("full", call_format, dialect), "", 1.0)


@pytest.mark.parametrize("call_format", FORMATS)
@pytest.mark.parametrize("text", ["", " two\nlines\n", '"{<b>}\\', "\u00e9\U0001f600", "12", "</tool_call>"])
def test_an_argument_arrives_as_it_was_written(call_format, text):
    harness, env = Harness("terse", call_format, 5), workspace()
    tokens = codec().turn(harness.render(Call("post", {"to": "ada", "text": text}), env.tools))
    harness.advance(HarnessState(), codec().read_turn(tokens), env)
    assert env.snapshot()["sent"] == [{"via": "chat", "to": "ada", "text": text}]


@pytest.mark.parametrize("call_format", FORMATS)
@pytest.mark.parametrize(
    "text",
    [
        '{"a":',
        "[]",
        "null",
        "[" * 5000,
        '{"name": "inbox", "arguments": null}',
        '{"name": "inbox", "arguments": {"sender": 3}}',
        '{"name": "inbox", "arguments": {"sender": "ada", "extra": 1}}',
        '{"name": "know", "arguments": {"person": "ada"}}',
        "<function=inbox></function>",
        "<function=archive><parameter=id>true</parameter></function>",
    ],
    ids=range(10),
)
def test_a_bad_call_is_an_observation_and_the_episode_goes_on(call_format, text):
    state, observation = Harness("terse", call_format).advance(HarnessState(), (CALL, text, END_CALL), workspace())
    assert observation[1].startswith("Error: ")
    assert state == HarnessState(turns=1, malformed_calls=1)


def test_a_call_inside_thinking_is_not_run():
    env = workspace()
    call = HERMES.render(Call("post", {"to": "ada", "text": "hi"}), env.tools)
    assert HERMES.advance(HarnessState(), (THINK, *call, END_THINK, "Done."), env)[1] is None
    assert env.snapshot()["sent"] == []


def test_the_effort_message_follows_the_tool_declarations():
    system = HERMES.start("task", workspace().tools, "Be quick.")[1].system
    assert system.endswith("Be quick.")
    assert all(f"{tool.name}(" in system for tool in workspace().tools)


def test_held_out_harnesses_share_no_prompt_and_no_naming_with_training():
    rng, rotation, tools = random.Random(0), smoke_plan().rotation, workspace().tools
    seen, held_out = ([rotation.draw(rng, held_out=flag) for _ in range(3000)] for flag in (False, True))
    assert {harness.format for harness in seen} == set(FORMATS)
    for part in (lambda h: h.prompt, lambda h: tuple(naming.spell(h.dialect, tools).values())):
        assert not set(map(part, seen)) & set(map(part, held_out))


@pytest.mark.parametrize("domain", ["general", "agents", "coding"])
def test_demonstrations_vary_in_length(domain):
    plan = smoke_plan()
    shown = demonstrations(plan.domains[domain].sft_source, plan.rotation, [""], random.Random(0))
    lengths = [len(codec().transcript(transcript)[1]) for transcript in itertools.islice(shown, 50)]
    assert max(lengths) > 1.5 * min(lengths)
