"""A model on the real engine, behind a listening server."""

import asyncio
import contextlib
import http.client
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import anthropic
import openai
import pytest
import torch
from openai.lib.streaming.chat import ChatCompletionStreamState
from transformers import AutoModelForCausalLM, AutoTokenizer

from ninefold.core.errors import InputError
from ninefold.envs.types import Call
from ninefold.harnesses.chat.serving import save_serving_tokenizer
from ninefold.harnesses.messages import Message
from ninefold.rl.inference import engine
from ninefold.rl.inference.server.loading import ServedModelConfig, default_sampling
from ninefold.rl.inference.server.served_model import ServedModel
from ninefold.rl.inference.server.types import RequestError, ServerRequest
from ninefold.rl.models.packing import TrainingSample
from ninefold.rl.models.policy import Policy, PolicySpec
from ninefold.rl.models.storage.base import from_pretrained
from ninefold.rl.models.storage.export import export
from ninefold.rl.models.storage.store import ModelStore
from support.pretrained import pretrained
from support.serving import eventually, listening

ASK = {"role": "user", "content": "Hi"}
HI = ServerRequest((Message("user", "Hi"),), max_tokens=8)
TOOL = {
    "name": "add",
    "description": "Add.",
    "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A random model that has efforts."""
    folder = tmp_path_factory.mktemp("model")
    torch.manual_seed(0)
    pretrained(folder, thinks=True, context=4096)
    renderer = from_pretrained(str(folder), markers=False).renderer
    save_serving_tokenizer(renderer, {"max": "Think hard.", "low": "Be quick."}, folder)
    return folder


@pytest.fixture(scope="module")
def served(folder):
    with opened(folder, quant="mxfp4") as model, listening(model) as server:
        yield server


def opened(folder, **keys):
    return contextlib.closing(ServedModel(ServedModelConfig(model=str(folder), device="cpu", **keys)))


def last_reply(model, request):
    async def collect():
        return [reply async for reply in model.generate(request)]

    return asyncio.run(collect())[-1]


@pytest.fixture
def steps(monkeypatch):
    """The jobs of each step of the engine."""
    seen = []

    def advance(jobs, *rest):
        seen.append(list(jobs))
        engine.advance(jobs, *rest)

    monkeypatch.setattr("ninefold.rl.inference.tree_engine.advance", advance)
    return seen


@pytest.fixture
def script(monkeypatch, folder):
    """Call it with a message, and the model says that. The engine waits for `gate` before each token."""
    chat = from_pretrained(str(folder), markers=False).renderer.chat

    def say(message, gate=lambda: None):
        tokens = chat.turn(message)

        def advance(jobs, logprobs, *rest):
            gate()
            logprobs.fill_(-torch.inf)
            for row, job in enumerate(jobs):
                logprobs[row, tokens[len(job.completion.tokens)]] = 0
            engine.advance(jobs, logprobs, *rest)

        monkeypatch.setattr("ninefold.rl.inference.tree_engine.advance", advance)
        return tokens

    return say


def complete(server, stream=False, **options):
    """Returns a reply's thinking, its text, its calls, why it ended, and its length."""
    options = {"model": "any", "messages": [ASK]} | options
    if not stream:
        completion = server.openai.chat.completions.create(**options)
    else:
        state = ChatCompletionStreamState()
        for chunk in server.openai.chat.completions.create(
            **options, stream=True, stream_options={"include_usage": True}
        ):
            state.handle_chunk(chunk)
        completion = state.current_completion_snapshot
    (choice,) = completion.choices
    message = choice.message
    calls = tuple(Call(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ())
    thinking = getattr(message, "reasoning_content", None)
    return thinking, message.content, calls, choice.finish_reason, completion.usage.completion_tokens


def test_thirty_two_clients_at_once_get_the_replies_that_they_get_alone(served, steps, monkeypatch):
    def ask(client):
        question = {"role": "user", "content": "Shared words. " * (client % 5) + str(client % 20)}
        sampling = {"temperature": [0, 1, 0.7][client % 3], "top_p": [1, 0.8][client % 2], "seed": client}
        return complete(served, client % 4 < 2, messages=[question], max_tokens=10 + client % 7, **sampling)

    alone = list(map(ask, range(32)))
    logprobs = {job.request.seed: job.completion.logprobs for (job,) in steps}
    steps.clear()
    # The first step waits for all of them, so that they do share a batch.
    scheduler = served.backend._scheduler
    step = scheduler._step
    monkeypatch.setattr(
        scheduler, "_step", lambda batch: (eventually(lambda: steps or len(scheduler._open) == 32), step(batch))
    )
    with ThreadPoolExecutor(32) as clients:
        assert list(clients.map(ask, range(32))) == alone
    assert max(map(len, steps)) >= 24
    assert {job.request.seed: job.completion.logprobs for jobs in steps for job in jobs} == logprobs
    assert len(set(alone)) > 25


def test_a_plain_model_replies_as_transformers_does(tmp_path):
    pretrained(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    prompt = tokenizer.apply_chat_template([ASK], add_generation_prompt=True, return_tensors="pt")
    length = prompt["input_ids"].shape[1]
    expected = AutoModelForCausalLM.from_pretrained(tmp_path).generate(**prompt, max_new_tokens=8)[0, length:]
    with opened(tmp_path) as model:
        reply = last_reply(model, HI)
    assert (reply.message.text, reply.prompt_tokens) == (tokenizer.decode(expected).strip(), length)


@pytest.mark.parametrize("weights_only", [False, True])
@pytest.mark.parametrize("form", ["checkpoint", "dequantized", "packed"])
def test_a_student_samples_from_the_distribution_that_it_trained_with(folder, tmp_path, steps, form, weights_only):
    base = from_pretrained(str(folder), markers=False)
    # The export holds the weights that are not quantised in bf16.
    masters = {
        name: weight if ".mlp." in name else weight.bfloat16().float() for name, weight in base.weights().items()
    }
    trained = Policy(PolicySpec(base.config, base.renderer.vocabulary_size, quantize=True, weights_only=weights_only))
    trained.load(masters)
    if form == "checkpoint":
        ModelStore(base, quantized=True, weights_only=weights_only).save(tmp_path / "student", masters)
    else:
        export(folder, tmp_path / "student", quantized=True, packed=form == "packed", weights_only=weights_only)

    def error(**keys):
        with opened(tmp_path / "student", **keys) as model:
            last_reply(model, replace(HI, temperature=1, seed=0))
        (job,) = steps[-1]
        (expected,) = trained.logprobs(
            [TrainingSample(job.tokens, range(len(job.request.context), len(job.tokens)))], 1
        )
        return (expected - torch.tensor(job.completion.logprobs)).abs().max()

    otherwise = {"quant_activations": "mxfp8"} if weights_only else {"quant": "none"}
    assert error() < 1e-4 < 1e-2 < error(**otherwise)


def test_sampling_defaults_come_from_the_generation_config(tmp_path, steps):
    pretrained(tmp_path, context=64)
    stored = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.9, "max_new_tokens": 3}
    (tmp_path / "generation_config.json").write_text(json.dumps(stored))
    with opened(tmp_path) as model:
        last_reply(model, replace(HI, max_tokens=None))
        last_reply(model, replace(HI, temperature=1e-30, top_k=0, top_p=1, max_tokens=10**30))
    first, last = (jobs[0].request for jobs in (steps[0], steps[-1]))
    assert (first.temperature, first.top_k, first.top_p, first.max_tokens) == (0.6, 20, 0.9, 3)
    assert (last.temperature, last.top_k, last.top_p, last.max_tokens) == (0, 0, 1, 64 - len(last.context))
    assert first.seed != last.seed
    assert default_sampling({}, ServedModelConfig()).temperature == 0
    assert default_sampling(stored | {"do_sample": False}, ServedModelConfig()).temperature == 0
    assert default_sampling(stored, ServedModelConfig(temperature=0, max_tokens=5)) == (0, 0.9, 20, 5)


def test_the_prompt_is_what_the_models_template_renders(served, folder, steps):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tools = [{"type": "function", "function": TOOL}]
    for effort, words in [(None, "Think hard."), ("low", "Be quick."), ("minimal", "Be quick.")]:
        complete(served, tools=tools, reasoning_effort=effort, max_tokens=1)
        text = tokenizer.apply_chat_template(
            [ASK], tools, add_generation_prompt=True, tokenize=False, reasoning_effort=effort
        )
        assert words in text
        assert steps[-1][0].request.context == tokenizer.encode(text)
    counted = served.anthropic.messages.count_tokens(model="any", messages=[ASK]).input_tokens
    assert counted == len(tokenizer.apply_chat_template([ASK], add_generation_prompt=True)["input_ids"])
    with pytest.raises(openai.BadRequestError, match="one of max, low"):
        complete(served, reasoning_effort="some")


def test_an_earlier_export_takes_its_efforts_from_its_file(tmp_path, steps):
    pretrained(tmp_path)
    (tmp_path / "efforts.json").write_text(json.dumps({"messages": {"max": "Think hard.", "low": "Be quick."}}))
    with opened(tmp_path, effort="low") as model:
        last_reply(model, HI)
    assert "system\nBe quick.</s>" in AutoTokenizer.from_pretrained(tmp_path).decode(steps[0][0].request.context)
    (tmp_path / "efforts.json").write_text("[]")
    with pytest.raises(InputError, match="cannot read each effort"):
        opened(tmp_path)


def test_a_templates_switch_changes_how_the_reply_is_read(tmp_path):
    pretrained(tmp_path, thinks=True)
    path = tmp_path / "chat_template.jinja"
    opening = "<think>{% if enable_thinking is false %}</think>{% endif %}"
    path.write_text(path.read_text() + "{% if add_generation_prompt %}" + opening + "{% endif %}")
    with opened(tmp_path) as model:
        thinking = last_reply(model, replace(HI, template_arguments={"tokenize": True})).message
        direct = last_reply(model, replace(HI, template_arguments={"enable_thinking": False})).message
        with pytest.raises(RequestError, match="true or false"):
            last_reply(model, replace(HI, template_arguments={"enable_thinking": "</s>"}))
    assert (bool(thinking.thinking), thinking.text) == (True, "")
    assert (direct.thinking, bool(direct.text)) == (None, True)


@pytest.mark.parametrize("stream", [False, True])
def test_thinking_text_and_calls_are_read_from_the_sampled_tokens(served, script, stream):
    turn = Message("assistant", "Voilà <b>.", "Two sums, é.", (Call("add", {"a": 1}), Call("add", {"a": 2})))
    tokens = script(turn)
    tools = [{"type": "function", "function": TOOL}]
    assert complete(served, stream, tools=tools) == (turn.thinking, turn.text, turn.calls, "tool_calls", len(tokens))
    assert complete(served, stream, tools=tools, max_tokens=5) == ("Two", "", (), "length", 5)
    usage = served.openai.responses.create(model="any", input="Hi").usage
    assert usage.output_tokens_details.reasoning_tokens == len(turn.thinking.encode())


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_ends_the_text_at_the_token_that_completes_it(served, script, stream):
    tokens = script(Message("assistant", "one EN two END three E", "END"))
    assert complete(served, stream, stop=["END", "three"]) == (
        "END",
        "one EN two ",
        (),
        "stop",
        len(tokens) - len(" three E") - 1,
    )
    assert complete(served, stream, stop="E!") == ("END", "one EN two END three E", (), "stop", len(tokens))


def test_each_token_is_sent_before_the_next_is_sampled(served, script):
    # The template begins a turn with two thinking tags.
    allowed = threading.Semaphore(3)
    waits = []
    script(Message("assistant", "abc"), lambda: waits.append(allowed.acquire(timeout=60)))
    texts = []
    with served.anthropic.messages.stream(model="any", messages=[ASK], max_tokens=9) as events:
        for text in events.text_stream:
            texts.append(text)
            allowed.release()
    assert (texts, all(waits)) == (["a", "b", "c"], True)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_frees_its_slot(folder, script, stream):
    # The cache has room for one of these prompts, and the first reply has barely begun when its client leaves.
    body = {"messages": [{"role": "user", "content": "a" * 1200}], "stream": stream}
    with opened(folder, cache_megabytes=1) as model, listening(model) as server:
        sampled = []
        script(
            Message("assistant", "b" * 600),
            lambda: (sampled.append(1), eventually(lambda: 0 not in model._scheduler._open)),
        )
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
            connection.request("POST", "/v1/chat/completions", json.dumps(body), {"Content-Type": "application/json"})
            eventually(lambda: sampled)
        assert complete(server, messages=[{"role": "user", "content": "c" * 1200}], max_tokens=5)[1] == "bbb"
        assert (len(sampled), model._scheduler._engine._cache.room) == (1 + 5, model.max_context)


def test_a_request_that_breaks_the_engine_fails_alone(served, monkeypatch):
    def ask(seed):
        try:
            return complete(served, seed=seed, temperature=1, max_tokens=12, top_p=0.5 if seed == 0 else 1)
        except openai.InternalServerError:
            return None

    expected = list(map(ask, range(4)))
    scheduler = served.backend._scheduler
    failed_batches = []

    def advance(jobs, *rest):
        eventually(lambda: failed_batches or len(scheduler._open) == 4)
        if any(job.request.top_p < 1 and len(job.tokens) > prompt_length + 4 for job in jobs):
            failed_batches.append(len(jobs))
            raise RuntimeError("broken")
        engine.advance(jobs, *rest)

    prompt_length = last_reply(served.backend, HI).prompt_tokens
    monkeypatch.setattr("ninefold.rl.inference.tree_engine.advance", advance)
    with ThreadPoolExecutor(4) as clients:
        assert list(clients.map(ask, range(4))) == [None, *expected[1:]]
    assert failed_batches == [4, 1]


@pytest.mark.parametrize("length", [4090, 10**6])
def test_a_prompt_that_fills_the_context_is_refused(served, length):
    long = [{"role": "user", "content": "a" * length}]
    with pytest.raises(openai.BadRequestError, match="maximum context length is 4096") as raised:
        complete(served, True, messages=long)
    assert raised.value.code == "context_length_exceeded"
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        served.anthropic.messages.create(model="any", messages=long, max_tokens=1)


def test_a_reply_ends_where_the_context_does(folder, script):
    script(Message("assistant", "b" * 600))
    with opened(folder, max_context=64) as model:
        reply = last_reply(model, replace(HI, max_tokens=32000))
    assert (reply.prompt_tokens + reply.sampled_tokens, reply.finish) == (64, "length")


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"effort": "some"}, "effort: "),
        ({"max_context": 5000}, "max_context: "),
        ({"max_context": 4000, "cache_megabytes": 1}, "cache_megabytes: "),
        ({"quant": "int4"}, "quant: "),
    ],
)
def test_bad_settings_are_named(folder, keys, words):
    with pytest.raises(InputError, match=words):
        opened(folder, **keys)


def test_closing_the_model_tells_open_requests_why(folder, script):
    with opened(folder) as model, listening(model) as server:
        script(Message("assistant", "b" * 600), lambda: eventually(lambda: not model._scheduler._open))
        chunks = server.openai.chat.completions.create(model="any", messages=[ASK], stream=True)
        model.close()
        with pytest.raises(openai.APIError, match="is stopping"):
            list(chunks)
        with pytest.raises(openai.InternalServerError, match="is stopping"):
            complete(server)
