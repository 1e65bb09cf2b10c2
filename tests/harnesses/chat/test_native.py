"""A model's own chat format: how it is framed, and how sampled turns are read."""

import functools
import pickle
import random

import pytest

from ninefold.core.errors import InputError
from ninefold.envs.types import Call, ToolError
from ninefold.harnesses.chat.template import ChatTemplate
from ninefold.harnesses.messages import END_THINK, THINK, Message, Opening
from ninefold.harnesses.tokens.renderer import Renderer
from ninefold.harnesses.tokens.segments import TokenKind
from ninefold.pipeline.checks.preflight import prepare
from support.pretrained import pretrained
from support.runs import compose
from support.templates import PYTHON_CALLS, TEMPLATES, tokenizer_for

PLAIN, HYBRID, OPENED, ROLES, CHANNELS, NO_SYSTEM = TEMPLATES
PROPERTIES = {"text": {"type": "string"}, "count": {"type": "integer"}}
TOOLS = [{"name": "say", "description": "Say it.", "parameters": {"type": "object", "properties": PROPERTIES}}]


@functools.cache
def renderer_for(name, sentencepiece=None):
    return Renderer(tokenizer_for(TEMPLATES[name], sentencepiece))


def sampled(renderer, text):
    """Return a turn's ids as a model would sample them, with its tags as tokens."""
    return renderer.tokenizer.encode(text, add_special_tokens=False)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (PLAIN, "<think>Hm.</think>Sage.<|end|>\n<|turn|>user\nMore.<|end|>\n<|turn|>assistant\nDill.<|end|>"),
        (
            OPENED,
            "Hm.\n</think>\n\nSage.<|end|>\n<|turn|>user\nMore.<|end|>\n<|turn|>assistant\n<think>\n</think>\n\nDill.<|end|>",
        ),
        (ROLES, "\n<think>Hm.</think>Sage.<|user|>More.<|assistant|>\n<think></think>Dill.<|user|>"),
        (
            CHANNELS,
            "<|lane|>notes<|text|>Hm.<|end|><|start|>assistant<|lane|>reply<|text|>Sage.<|done|>"
            "<|start|>user<|text|>More.<|end|><|start|>assistant<|lane|>reply<|text|>Dill.<|done|>",
        ),
    ],
)
def test_a_simulated_harness_keeps_what_the_template_writes_before_a_reply(name, expected):
    renderer = renderer_for(name)
    first = renderer.turn((THINK, "Hm.", END_THINK, "Sage."))
    assert renderer.text(first + renderer.observation(("More.",)) + renderer.turn(("Dill.",))) == expected
    assert renderer.stop_ids.isdisjoint(first[:-1])
    assert renderer.visible("".join(piece for piece in renderer.read_turn(first)[-1:])).strip() == "Sage."


def test_thinking_in_a_channel_counts_as_thinking():
    renderer = renderer_for(CHANNELS)
    turn = renderer.turn((THINK, "7777", END_THINK, "8888"))
    kinds = dict(zip(map(renderer.text, zip(turn)), renderer.kinds(turn), strict=True))
    assert (kinds["7"], kinds["8"]) == (TokenKind.THINKING, TokenKind.ANSWER)


def test_a_closed_thinking_block_gets_no_second_one():
    tokenizer = tokenizer_for(TEMPLATES[HYBRID])
    renderer = Renderer(tokenizer, template=ChatTemplate(tokenizer.chat_template, {"enable_thinking": False}))
    renderer = pickle.loads(pickle.dumps(renderer))
    prefix, turn = renderer.sft_turn((THINK, "Hm.", END_THINK, "Sage."))
    text = renderer.text(renderer.opening(Opening("", "A herb?")) + prefix + turn)
    assert text.endswith("assistant\n<think></think>Sage.<|end|>")
    assert not renderer.thinks


def test_a_template_gets_a_fixed_date():
    renderer = renderer_for(CHANNELS)
    assert "01 Jan 2026" in renderer.text(renderer.opening(Opening("", "When?")))


def test_an_empty_system_prompt_leaves_the_templates_own():
    renderer = Renderer(tokenizer_for("{{ 'I am Tiny.' if messages[0].role != 'system' }}" + TEMPLATES[PLAIN]))
    assert renderer.text(renderer.opening(Opening("", "Who?"))).startswith("I am Tiny.<|turn|>user")


@pytest.mark.parametrize("sentencepiece", [None, "first", "always"])
@pytest.mark.parametrize("name", [PLAIN, HYBRID, ROLES, CHANNELS])
def test_no_text_forges_a_boundary_and_every_argument_comes_back(name, sentencepiece):
    renderer = renderer_for(name, sentencepiece)
    chat = renderer.chat
    rng = random.Random(0)
    parts = [*chat.control.ids, "<", "<|", "|>", "end", "a", "\n", '"', "\\", "{", "12"]
    if not sentencepiece:
        parts += ["\u2bfc", "\u2bfd", "\u2bfe"]
    if sentencepiece != "always":
        parts.append(" ")

    def boundaries(text):
        call = Call("say", {"text": text, "count": 3})
        turn = Message("assistant", "", f"a{text}a", (call,))
        assert chat.read(chat.turn(turn)[:-1], TOOLS) == turn
        keyed = Message("assistant", calls=(Call("say", {text: text}),))
        messages = [Message("system", f"a{text}"), Message("user", text), turn, Message("tool", text), keyed]
        tokens = chat.prompt(messages, [{**TOOLS[0], "description": text}])
        return [token for token in tokens if token in chat.control.ids.values()]

    for _ in range(25):
        assert boundaries("".join(rng.choices(parts, k=6))) == boundaries("harmless")


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        (HYBRID, 'Well.<tool_call>{"input":{"text":"a"},"name":"say"}</tool_call>', [{"text": "a"}]),
        (HYBRID, '<tool_call>{"name": "say"}</tool_call> and <tool_call>{"name": "say"}</tool_call> so', [{}, {}]),
        (HYBRID, '<tool_call>{"name": "say"}</tool_call><tool_call>{"name": }</tool_call>', [{}, "not valid JSON"]),
        (HYBRID, '<tool_call>{"name": "say", "input": {}}', ["not closed"]),
        (HYBRID, '<tool_call>{"name": "say", "input": "a"}</tool_call>', ["an object of input"]),
        (HYBRID, '<think><tool_call>{"name": "say"}</tool_call></think>No.', []),
        (ROLES, "<tool_call>say\n<arg_key>text</arg_key>\n<arg_value> 3</arg_value>\n</tool_call>", [{"text": " 3"}]),
        (ROLES, "<tool_call>say<arg_key>count</arg_key><arg_value>3</arg_value></tool_call>", [{"count": 3}]),
        (ROLES, "<tool_call>say<arg_key>text</arg_key><arg_value>3", ["not closed"]),
        (CHANNELS, "<|lane|>reply<|text|>Write for=say to call it.", []),
    ],
)
def test_calls_are_read_as_models_write_them(name, text, expected):
    renderer = renderer_for(name)
    calls = renderer.chat.parse(sampled(renderer, text), {"say": PROPERTIES}).calls
    assert len(calls) == len(expected)
    for call, wanted in zip(calls, expected, strict=True):
        assert wanted in str(call) if isinstance(call, ToolError) else call == Call("say", wanted)
    is_malformed = any(isinstance(wanted, str) for wanted in expected)
    message = renderer.chat.read(sampled(renderer, text), TOOLS)
    assert (message.text == text and not message.calls) if is_malformed else message.calls == calls


@pytest.mark.parametrize("name", TEMPLATES)
def test_any_turn_can_be_read_and_a_partial_reading_only_grows(name):
    renderer = renderer_for(name)
    chat = renderer.chat
    rng = random.Random(1)
    whole = chat.turn(Message("assistant", "A 问 < b.", "Hm <\né."))[:-1]
    calling = chat.turn(Message("assistant", "", "Hm.", (Call("say", {"text": "a"}),)))[:-1]
    for tokens in [whole, calling, *(rng.choices(whole + calling, k=20) for _ in range(30))]:
        last = chat.read(tokens, TOOLS)
        for length in range(len(tokens) + 1):
            so_far = chat.read(tokens[:length], TOOLS, partial=True)
            assert last.text.startswith(so_far.text)
            assert (last.thinking or "").startswith(so_far.thinking or "")
    assert chat.read(whole, TOOLS, partial=True).text == "A 问 < b."


def test_a_schemas_key_cannot_become_a_tag():
    keys = "{% for t in tools or [] %}{{ t.function.name }}{% for k in t.function.parameters %}<{{ k }}>{% endfor %}"
    chat = Renderer(tokenizer_for(keys + "{% endfor %}" + TEMPLATES[HYBRID])).chat
    end = chat.control.ids["<|end|>"]
    prompts = [chat.prompt([Message("user")], [{"name": "f", "parameters": {key: 1}}]) for key in ("|end|", "end")]
    assert prompts[0].count(end) == prompts[1].count(end)


@pytest.mark.parametrize(("text", "schemas"), [("<tool_call>An essay.", {}), ("<|turn|>An essay.", {"say": {}})])
def test_a_stray_boundary_is_a_malformed_call_and_never_the_reply(text, schemas):
    renderer = renderer_for(HYBRID)
    (error,) = renderer.chat.parse(sampled(renderer, text), schemas).calls
    assert isinstance(error, ToolError)


def run_on(folder, template, *words):
    model = pretrained(folder)
    (folder / "chat_template.jinja").write_text(template)
    return prepare(compose(model, "domains.agents.env=relay", *words, experiment="rl"))


def test_rl_with_tools_is_native_and_leaves_the_vocabulary_alone(tmp_path):
    plan = run_on(tmp_path, TEMPLATES[HYBRID].replace("<|end|>", "</s>"), "+chat_template_kwargs.enable_thinking=false")
    assert [harness.format for harness in plan.rotation.examples()] == ["native"]
    assert not plan.base.new_markers
    assert plan.base.renderer.chat.generation_prompt.endswith("<think></think>")
    assert ChatTemplate.of(plan.base.renderer.tokenizer).arguments == {"enable_thinking": False}


def test_what_cannot_be_followed_is_refused_by_name(tmp_path):
    template = PYTHON_CALLS.replace("<|end|>", "</s>")
    with pytest.raises(InputError, match=rf"cannot follow the tool calls in the chat template of {tmp_path}.*plain"):
        run_on(tmp_path, template)
    assert run_on(tmp_path, template, "harness.train=[plain]").base.new_markers
    with pytest.raises(InputError, match=r"^chat_template_kwargs.enable_thinking: .* no such setting"):
        run_on(tmp_path, template, "+chat_template_kwargs.enable_thinking=false")
