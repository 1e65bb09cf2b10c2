"""What a server renders from an export's tokenizer is what training rendered under the native harness."""

import copy
import json

import pytest
from transformers import AutoTokenizer

from ninefold.core.errors import InputError
from ninefold.envs.catalog import FAMILIES
from ninefold.envs.types import Call
from ninefold.harnesses.agent_loop import AgentLoop
from ninefold.harnesses.chat.serving import save_serving_tokenizer
from ninefold.harnesses.chat.template import ChatTemplate
from ninefold.harnesses.loading import load_harness
from ninefold.harnesses.messages import Message
from ninefold.harnesses.state import HarnessState
from ninefold.harnesses.tokens.renderer import Renderer, add_markers
from ninefold.harnesses.tokens.segments import TokenKind
from ninefold.harnesses.tools.tool_context import ToolContext
from support.runs import renderer
from support.tasks import make_task
from support.templates import TEMPLATES, tokenizer_for, trl_templates

EFFORTS = {"max": "Take care.", "high": "Be sensible.", "low": "Be brief."}
QUESTION = [{"role": "user", "content": "Hello."}]
# Their calls cannot be read back, or they take no plain text.
REFUSED = ("diffusion_gemma", "gemma4", "idefics", "inkling", "lfm2_2_5", "lfm2_v2", "llava", "muse", "olmo3_instruct")


def exported(training, folder, efforts=EFFORTS):
    save_serving_tokenizer(training, efforts, folder)
    return AutoTokenizer.from_pretrained(folder)


def assert_served_as_trained(training, folder):
    """Play an episode with thinking and parallel calls, and compare each prompt, and the whole, with the export's."""
    served = exported(training, folder)
    task = make_task("repair").with_system("You work for Ada.")
    harness = load_harness("native", "harness")["terse"]
    context = ToolContext(harness, FAMILIES["repair"].open(task), HarnessState(), 100_000, task.system)
    loop = AgentLoop(context, training, EFFORTS["high"], [])
    loop.begin(task.prompt)
    segment = loop.segment
    tools = [{"type": "function", "function": spec} for spec in loop.toolbox.specs]
    messages = [{"role": "system", "content": task.system}, {"role": "user", "content": task.prompt}]

    def served_ids(prompt):
        return served.apply_chat_template(
            messages, tools=tools, reasoning_effort="high", add_generation_prompt=prompt, return_dict=False
        )

    reads = (Call("read", {"path": "CHANGES"}), Call("read", {"path": "AGENTS.md"}))
    edit = Call("edit", {"path": "CHANGES", "old": ' "nothing",\n\t<b>é', "new": "12"})
    for turn in (
        Message("assistant", "", "Read both.\nThen edit.", reads if training.chat.layout.parallel_calls else reads[:1]),
        Message("assistant", "", None, (edit,)),
        Message("assistant", "Done.", "That is all."),
    ):
        assert served_ids(True) == segment.tokens
        prefix, tokens = loop.format.sft_turn([turn])
        segment.add(prefix + tokens, TokenKind.ANSWER)
        assert not training.stop_ids & set(tokens[:-1])
        assert loop.read_turn().calls == turn.calls
        assert loop.read_turn().reply == turn.text
        results = loop.advance()
        assert len(results) == len(turn.calls)

        # As OpenAI's client has them: no content beside calls, and results in any order.
        functions = [{"name": call.name, "arguments": dict(call.arguments)} for call in turn.calls]
        calls = [{"id": f"id-{n}", "type": "function", "function": function} for n, function in enumerate(functions)]
        reply = {"content": turn.text or None, "reasoning_content": turn.thinking, "tool_calls": calls or None}
        messages.append({"role": "assistant", **reply})
        answers = [{"role": "tool", "tool_call_id": f"id-{n}", "content": r.text} for n, r in enumerate(results)]
        messages += reversed(answers)
    assert loop.finished
    assert served_ids(False) == segment.tokens
    assert ("Read both." in training.text(segment.tokens)) == training.chat.can_think


def test_a_scratch_model(tmp_path):
    assert_served_as_trained(renderer(), tmp_path)


@pytest.mark.parametrize("markers", [False, True])
@pytest.mark.parametrize("sentencepiece", [None, "first"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_each_style_of_template(name, sentencepiece, markers, tmp_path):
    tokenizer = tokenizer_for(TEMPLATES[name], sentencepiece)
    if markers:
        add_markers(tokenizer)
    assert_served_as_trained(Renderer(tokenizer), tmp_path)


@pytest.mark.parametrize("markers", [False, True])
def test_smollm2(markers, tmp_path):
    try:
        tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", local_files_only=True)
    except OSError:
        pytest.skip("SmolLM2-135M-Instruct is not in the hub's cache")
    if markers:
        add_markers(tokenizer)
    assert_served_as_trained(Renderer(tokenizer), tmp_path)


@pytest.mark.parametrize("name", trl_templates())
def test_the_templates_that_trl_ships(name, tmp_path, long_trial):
    tokenizer = tokenizer_for(trl_templates()[name])
    if name.startswith(REFUSED) or name == "smolvlm":
        with pytest.raises(InputError, match="chat template"):
            Renderer(tokenizer).chat.check_tools()
    else:
        assert_served_as_trained(Renderer(tokenizer), tmp_path)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("llama3_1", '<|python_tag|>{"type": "function", "name": "f", "parameters": {"x": 1}}'),
        ("gptoss", '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"x":1}'),
    ],
)
def test_calls_that_models_write_otherwise_than_their_templates(name, text):
    if name not in trl_templates():
        pytest.skip("TRL is not installed")
    tokenizer = tokenizer_for(trl_templates()[name])
    assert Renderer(tokenizer).chat.parse(tokenizer.encode(text), {"f": {}}).calls == (Call("f", {"x": 1}),)


def test_reasoning_effort_chooses_the_message_that_ends_the_system_prompt(tmp_path):
    served = exported(renderer(), tmp_path)

    def system(**variables):
        return served.apply_chat_template(QUESTION, tokenize=False, **variables).split("<|end|>")[0]

    assert system() == system(reasoning_effort="xhigh") == "<|system|>Take care."
    assert system(reasoning_effort="medium") == "<|system|>Be sensible."
    assert system(reasoning_effort="low") == system(reasoning_effort="minimal") == "<|system|>Be brief."
    asked_in_words = [{"role": "system", "content": "Hi.\n\nBe brief."}, *QUESTION]
    assert served.apply_chat_template(asked_in_words, tokenize=False).startswith("<|system|>Hi.\n\nBe brief.<|end|>")
    with pytest.raises(Exception, match="reasoning_effort must be one of max, high, low"):
        system(reasoning_effort="lots")


def test_a_models_own_reasoning_effort_is_left_to_it_only_if_the_run_had_no_efforts(tmp_path):
    training = Renderer(tokenizer_for("{{ reasoning_effort | default('usual') }}" + TEMPLATES["no tools or thinking"]))
    for efforts, expected in (({"max": ""}, "low<|turn|>user"), (EFFORTS, "usual<|turn|>system\nBe brief.")):
        served = exported(training, tmp_path / expected[:3], efforts)
        assert served.apply_chat_template(QUESTION, tokenize=False, reasoning_effort="low").startswith(expected)


def test_an_effort_message_stays_text_and_an_export_is_not_wrapped_twice(tmp_path):
    message = 'It\'s {{ 1 + 1 }} {% if %} -#} \\n "é"\n'
    base = tokenizer_for(TEMPLATES["thinking only in the last turn"])
    template = ChatTemplate(base.chat_template, {"enable_thinking": False})
    served = exported(Renderer(base, template=template), tmp_path, {"deep": message, "quick": "Hurry."})
    text = served.apply_chat_template(QUESTION, tokenize=False, add_generation_prompt=True)
    assert message in text
    assert text.endswith("<think></think>")
    as_vllm = {"reasoning_effort": "low", "enable_thinking": True, "add_generation_prompt": True}
    assert served.apply_chat_template(QUESTION, tokenize=False, **as_vllm) == text.replace(message, "Hurry.")
    assert ChatTemplate.of(served) == ChatTemplate(
        template.base, template.arguments, {"deep": message, "quick": "Hurry."}
    )


def test_what_clients_send_is_rendered_alike(tmp_path):
    served = exported(renderer(), tmp_path, {})
    call = {"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
    usual = [
        {"role": "system", "content": "A\n\nB"},
        {"role": "user", "content": "C\n\nD"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "E"},
    ]
    other = copy.deepcopy(usual)
    other[2]["tool_calls"][0]["function"]["arguments"] = json.dumps({"x": 1})
    other[3]["content"] = [{"type": "text", "text": "E"}]
    other[:2] = [
        {"role": role, "content": text}
        for role, text in zip(("system", "developer", "user", "user"), "ABCD", strict=True)
    ]
    assert served.apply_chat_template(other, tokenize=False) == served.apply_chat_template(usual, tokenize=False)
    with pytest.raises(Exception, match="reads only text"):
        served.apply_chat_template([{"role": "user", "content": [{"type": "image"}]}])
