"""How an export's tokenizer decodes, and how servers read replies by it."""

import json

import pytest
from transformers import AutoConfig, AutoTokenizer
from transformers.cli.serving.utils import build_response_parser, parse_assistant_message, response_events_to_chunks

from ninefold.envs.types import Call
from ninefold.harnesses.chat.response_template import response_template
from ninefold.harnesses.chat.serving import save_serving_tokenizer
from ninefold.harnesses.messages import MARKERS, Message
from ninefold.harnesses.tokens.renderer import Renderer, add_markers
from support.runs import renderer
from support.templates import PYTHON_CALLS, TEMPLATES, tokenizer_for, trl_templates

PLAIN = TEMPLATES["no tools or thinking"]
PROPERTIES = {"path": {"type": "string"}, "line": {"type": "integer"}}
TOOL = {"name": "read", "description": "Read.", "parameters": {"type": "object", "properties": PROPERTIES}}
CALLS = (Call("read", {"path": "7", "line": 7}), Call("read", {"path": 'a "b"\nc'}))
QUESTION = Message("user", "Go.")


def with_markers(template, sentencepiece=None):
    tokenizer = tokenizer_for(template, sentencepiece)
    add_markers(tokenizer)
    return Renderer(tokenizer)


def exported(training, folder):
    save_serving_tokenizer(training, {}, folder)
    return AutoTokenizer.from_pretrained(folder)


def assert_transformers_serve_reads_replies(training, folder):
    served = exported(training, folder)
    chat = training.chat
    config = AutoConfig.for_model("llama")
    calls = CALLS if chat.layout.parallel_calls else CALLS[:1]
    thinking = "First look." if chat.can_think else None
    calling = Message("assistant", "", thinking, calls)
    results = [Message("tool", "Nothing.")] * len(calls)
    for history, message in (
        ([QUESTION], calling),
        ([QUESTION, calling, *results], Message("assistant", "It is\n\nempty.", thinking)),
    ):
        prompt = chat.prompt(history, [TOOL])
        turn = chat.turn(message)
        text, thought, found = parse_assistant_message(served, config, turn, prompt, tools=[TOOL])
        assert (text, thought) == (message.text, message.thinking)
        assert tuple(Call(call.name, json.loads(call.arguments)) for call in found or ()) == message.calls

        parser = build_response_parser(served, config, prompt, [TOOL])
        events = [event for token in turn for event in parser.feed([token])] + parser.finalize()[1]
        chunks = response_events_to_chunks(events)
        assert "".join(chunk for chunk in chunks if type(chunk) is str).strip() == message.text
        assert [chunk for chunk in chunks if not isinstance(chunk, str)] == (found or [])


def test_a_scratch_models_replies_are_read(tmp_path):
    assert_transformers_serve_reads_replies(renderer(), tmp_path)


@pytest.mark.parametrize("name", TEMPLATES)
def test_replies_are_read_in_each_style_of_template(name, tmp_path):
    assert_transformers_serve_reads_replies(with_markers(TEMPLATES[name], "first"), tmp_path / "markers")
    assert_transformers_serve_reads_replies(Renderer(tokenizer_for(TEMPLATES[name])), tmp_path / "none")


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_coder", "llama3_1", "glm4moe", "gptoss"])
def test_replies_are_read_in_real_templates(name, tmp_path, long_trial):
    if name not in trl_templates():
        pytest.skip("trl is not installed")
    assert_transformers_serve_reads_replies(Renderer(tokenizer_for(trl_templates()[name])), tmp_path)


def test_calls_that_cannot_be_described_are_left_as_text():
    assert response_template(Renderer(tokenizer_for(PYTHON_CALLS)))["fields"].keys() == {"thinking", "content"}


def test_a_bases_own_response_template_is_kept_unless_it_misses_our_calls():
    training = with_markers(PLAIN)
    ours = response_template(training)
    training.tokenizer.response_template = own = ours | {"version": 1}
    assert response_template(training) == own
    training.tokenizer.response_template = own | {"fields": {"content": ours["fields"]["content"]}}
    assert response_template(training) == ours


@pytest.mark.parametrize("is_scratch", [True, False])
def test_markers_survive_usual_decoding_and_end_tokens_do_not(is_scratch, tmp_path):
    training = renderer() if is_scratch else with_markers(PLAIN)
    served = exported(training, tmp_path)
    text = "7".join(marker.text for marker in MARKERS)
    tokens = served.encode(text + "<|end|>", add_special_tokens=False)
    assert [training.marker(token) for token in tokens[:-1:2]] == list(MARKERS)
    assert served.decode(tokens, skip_special_tokens=True) == text
    assert served.eos_token_id == training.end_of_turn


def test_a_template_that_writes_the_eos_token_keeps_it(tmp_path):
    training = with_markers("{{ eos_token }}" + PLAIN)
    served = exported(training, tmp_path)
    ids = served.apply_chat_template([{"role": "user", "content": "Go."}], add_generation_prompt=True)["input_ids"]
    assert ids == training.chat.prompt([QUESTION])


def test_a_message_cannot_forge_a_control_token(tmp_path):
    training = with_markers(PLAIN)
    served = exported(training, tmp_path)
    control = training.chat.control.ids

    def control_tokens(text):
        ids = served.apply_chat_template([{"role": "user", "content": text}])["input_ids"]
        assert text in served.decode(ids)
        return [id for id in ids if id in control.values()]

    assert control_tokens(" ".join(control)) == control_tokens("Go.")
