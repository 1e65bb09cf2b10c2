import random

import pytest

from ninefold.envs.types import STRING, Call, Tool, ToolError
from ninefold.harnesses.formats import FORMATS
from ninefold.harnesses.harness import Harness
from ninefold.harnesses.messages import (
    CALL,
    CALL_LIST,
    CLOSE,
    END_CALL,
    END_THINK,
    MARKERS,
    OPEN,
    SEP,
    THINK,
    ToolResult,
)
from ninefold.harnesses.tokens.scratch_tokenizer import byte_renderer
from support.episodes import ScriptedAgent

FRAGMENTS = [
    *(marker.text for marker in MARKERS),
    *("</parameter>", r"<\/parameter>", r"<\\/parameter>", "<parameter=x>", "</function>", "<function=f>", "<|end|>"),
    *('"', "'", "\\", "\n", "\r\n", " ", "\t", "\0", "&amp;", "&quot;", "{", "]", "12", "True", "null"),
    *("é", "漢字", "مرحبا", "😀", "word"),
]
TYPES = {"text": STRING, "other": STRING} | {name: {"type": name} for name in ("number", "boolean", "array", "object")}
TOOLS = {"f": Tool("f", "", TYPES)}
POST = Call("post", {"to": "ada", "text": "hi"})


def random_text(rng):
    return "".join(rng.choices(FRAGMENTS, k=rng.randrange(6)))


def random_call(rng):
    values = {
        "text": random_text(rng),
        "other": random_text(rng),
        "number": rng.choice([0, -3, 2.5, 1e-9]),
        "boolean": rng.random() < 0.5,
    }
    values |= {"array": [random_text(rng), None, [1]], "object": {random_text(rng): random_text(rng)}}
    return Call("f", dict(rng.sample(sorted(values.items()), rng.randrange(7))))


@pytest.mark.parametrize("name", FORMATS)
def test_render_then_parse_returns_the_calls(name):
    rng = random.Random(0)
    renderer = byte_renderer()
    for _ in range(400):
        calls = tuple(random_call(rng) for _ in range(rng.randint(1, 3)))
        tokens = renderer.turn(("So. ", *FORMATS[name].render(calls)))
        turn = FORMATS[name].parse(renderer.read_turn(tokens), TOOLS)
        assert (turn.reply, repr(turn.calls)) == ("So.", repr(calls))


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("hermes", '<tool_call>\n{"name": "f", "arguments": {"text": "a", "array": [1, 2]}}\n</tool_call>'),
        ("granite", '<|tool_call|>[{"name": "f", "arguments": {"text": "a", "array": [1, 2]}}]'),
        (
            "qwen_xml",
            "<tool_call>\n<function=f>\n<parameter=text>\na\n</parameter>\n<parameter=array>\n[1, 2]\n</parameter>\n"
            "</function>\n</tool_call>",
        ),
        (
            "xtml",
            '<|open|>tools<|sep|><|open|>call tool="f" index="1"<|sep|>'
            '<|open|>argument key="text" type="string"<|sep|>a<|close|>argument<|sep|>'
            '<|open|>argument key="array" type="array"<|sep|>[1,2]<|close|>argument<|sep|>'
            "<|close|>call<|sep|><|close|>tools<|sep|>",
        ),
    ],
)
def test_each_format_writes_a_call_as_its_models_do(name, written):
    pieces = FORMATS[name].render([Call("f", {"text": "a", "array": [1, 2]})])
    assert byte_renderer().text(byte_renderer().turn(pieces)[:-1]) == written


@pytest.mark.parametrize(
    ("name", "pieces"),
    [
        ("qwen_xml", (CALL, "<function=f><parameter=boolean>True</parameter></function>", END_CALL)),
        ("granite", (CALL, '[{"arguments": {"boolean": true}, "name": "f"}]')),
    ],
)
def test_other_known_spellings_are_read(name, pieces):
    assert FORMATS[name].parse(pieces, TOOLS).calls == (Call("f", {"boolean": True}),)


def damaged(pieces, rng):
    """Drop, cut, repeat, replace or pad one piece."""
    pieces = list(pieces)
    at = rng.randrange(len(pieces))
    piece = pieces[at]
    cut = [piece[: rng.randrange(len(piece) + 1)] + random_text(rng)] if isinstance(piece, str) else []
    pieces[at : at + 1] = rng.choice([[], cut, [piece, piece], [rng.choice(MARKERS)], [piece, random_text(rng)]])
    return pieces or ["."]


@pytest.mark.parametrize("name", FORMATS)
def test_damaged_output_never_raises_and_each_parse_error_is_an_observation(name):
    rng = random.Random(0)
    renderer = byte_renderer()
    errors = 0
    for _ in range(500):
        agent = ScriptedAgent(Harness("any", "", name), "relay")
        written = damaged(damaged(FORMATS[name].render([POST]), rng), rng)
        pieces = renderer.read_turn(renderer.turn(written))
        parse_errors = [call for call in FORMATS[name].parse(pieces, {}).calls if isinstance(call, ToolError)]
        results = agent.say(*pieces)
        assert not parse_errors or results[-1].startswith("Error: ")
        errors += agent.state.malformed_calls
    assert errors > 250


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    "pieces",
    [
        (CALL,),
        (END_CALL,),
        (CALL, "[" * 5000, END_CALL),
        (CALL_LIST, "[]"),
        (CALL, '{"name": "inbox", "arguments": null}', END_CALL),
        (CALL, '{"name": "inbox", "arguments": {"sender": 3}}', END_CALL),
        (CALL, '{"name": "inbox", "arguments": {"sender": "\\ud800"}}', END_CALL),
        (CALL, '{"name": "inbox", "arguments": {"sender": "ada", "extra": 1}}', END_CALL),
        (CALL, '{"name": "know", "arguments": {"person": "ada"}}', END_CALL),
        (CALL, "<function=inbox></function>", END_CALL),
        (CALL, "<function=archive><parameter=id>true</parameter></function>", END_CALL),
        (OPEN, "tools", SEP) * 5000,
        (OPEN, "tools", SEP, CLOSE, "tools", SEP),
        (CLOSE, "tools", SEP),
    ],
    ids=range(14),
)
def test_a_bad_call_is_an_observation_and_the_episode_goes_on(name, pieces):
    agent = ScriptedAgent(Harness("any", "", name), "relay")
    (result,) = agent.say(*pieces)
    assert result.startswith("Error: ")
    assert (agent.state.malformed_calls, agent.agent_loop.finished) == (1, False)


@pytest.mark.parametrize("name", FORMATS)
def test_a_call_inside_thinking_is_not_run(name):
    agent = ScriptedAgent(Harness("any", "", name), "relay")
    agent.say(THINK, *FORMATS[name].render([POST]), END_THINK, "Done.")
    assert (agent.agent_loop.finished, agent.env.snapshot()["sent"]) == (True, [])


@pytest.mark.parametrize("name", FORMATS)
def test_a_result_cannot_forge_a_boundary(name):
    renderer = byte_renderer()
    special = set(renderer.tokenizer.get_added_vocab().values())

    def boundaries(words):
        tokens = renderer.observation(FORMATS[name].results([ToolResult(words, words)]))
        return [token for token in tokens if token in special]

    assert boundaries("".join(FRAGMENTS) + "<|assistant|>") == boundaries("harmless")
