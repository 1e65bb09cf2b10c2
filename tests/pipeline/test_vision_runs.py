"""Whole runs on pictures, and their exports in plain transformers and in `ninefold serve`."""

import base64
import contextlib
import json
import subprocess
import sys

import openai
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, AutoProcessor

import ninefold
from ninefold.core.errors import InputError
from ninefold.data.pictures.text import illustrated
from ninefold.harnesses.messages import Message
from ninefold.harnesses.tokens.picture_tokens import shown_pictures
from ninefold.pipeline.checks.preflight import prepare
from ninefold.rl.inference.server.loading import ServedModelConfig
from ninefold.rl.inference.server.scheduler import Scheduler
from ninefold.rl.inference.server.served_model import ServedModel
from ninefold.rl.models.packing import TrainingSample
from ninefold.rl.models.storage.base import from_pretrained
from support.files import ROOT, read_jsonl, write_jsonl
from support.pictures import data_url, file_bytes, noise, picture, policy_of, pretrained_vlm
from support.pretrained import pretrained
from support.runs import as_a_user, compose
from support.serving import listening

SHORT = "sft.steps=2 rl.prompts=2 rl.samples=2 budget.tasks=2 budget.samples=1 eval.tasks=2 eval.side_tasks=1".split()
SHORT += "eval.frontier_samples=0 probe.times=0 wandb.mode=disabled grid.efforts=[max] placement.chains=1".split()
SHORT += ["domains.general.experts.max.steps=1", "domains.general.sft_batch=2", "domains.general.max_tokens=128"]
# Run with no Ninefold to import.
PLAIN_TRANSFORMERS = """
import json, sys
sys.modules["ninefold"] = None
import torch
from PIL import Image
from transformers import AutoModelForCausalLM, AutoProcessor

processor = AutoProcessor.from_pretrained(sys.argv[1], trust_remote_code=True)
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], trust_remote_code=True)
content = [{"type": "image", "image": Image.open(sys.argv[2])}, {"type": "text", "text": "What is it?"}]
inputs = processor.apply_chat_template(
    [{"role": "user", "content": content}], add_generation_prompt=True, tokenize=True, return_dict=True,
    return_tensors="pt",
)
first = model(**inputs).logits[0, -1]
options = {"num_return_sequences": 2, "output_logits": True, "return_dict_in_generate": True}
out = model.generate(**inputs, max_new_tokens=2, **options)
assert torch.allclose(out.logits[0], first.expand(2, -1), atol=1e-4)
print(json.dumps([inputs["input_ids"].shape[1], first.tolist()]))
"""


def next_logprob(folder, token):
    """Return the length of a prompt with a picture, and the log-probability that Ninefold gives a token after it."""
    base = from_pretrained(str(folder), markers=False, serving=True)
    prompt = base.renderer.chat.prompt([Message("user", illustrated([picture(), "What is it?"]))])
    (logprob,) = policy_of(base).logprobs([TrainingSample([*prompt, token], [len(prompt)])], 1.0)[0]
    return len(prompt), float(logprob), base.renderer.vocabulary_size


def test_tiny_vision_runs_and_its_export_loads_with_plain_transformers(local_actors, tmp_path):
    merging = ["trajectories.per_expert=2", "warmup.steps=1", "mopd.steps=1", "mopd.prompts=2"]
    ninefold.run("experiment=tiny_vision", *SHORT, *merging, f"run_dir={tmp_path / 'run'}")
    (metrics,) = (tmp_path / "run").glob("stages/sft-*/metrics.jsonl")
    assert all(0 < step["encoder_grad_norm"] < step["grad_norm"] for step in read_jsonl(metrics))
    assert 'src="data:image/png;base64,iVBOR' in (tmp_path / "run/report.html").read_text()

    noise().save(tmp_path / "picture.png")
    words = [sys.executable, "-c", PLAIN_TRANSFORMERS, tmp_path / "run/export", tmp_path / "picture.png"]
    result = subprocess.run(words, capture_output=True, **as_a_user(tmp_path))
    assert result.returncode == 0, result.stderr
    length, logits = json.loads(result.stdout.splitlines()[-1])
    own_length, logprob, vocabulary = next_logprob(tmp_path / "run/export", 9)
    assert own_length == length
    assert logprob == pytest.approx(float(torch.tensor(logits[:vocabulary]).log_softmax(0)[9]), abs=1e-4)


@pytest.mark.parametrize("settings", [["vision.frozen=false"], ["lora.rank=2"]], ids=str)
def test_a_pretrained_model_trains_on_a_users_pictures(request, local_actors, tmp_path, monkeypatch, settings):
    if "lora.rank=2" in settings:
        request.getfixturevalue("long_trial")
    monkeypatch.syspath_prepend(ROOT / "examples")
    folder = pretrained_vlm(tmp_path / "base")
    own = ["+envs.stamps._target_=stamps.Stamps", "domains.general.env=stamps", "grid.domains=[general]"]
    own += ["domains.general.levels=[1]", "domains.general.sft_levels=[1]", "stages=[sft,experts]"]
    ninefold.run("experiment=small", f"model={folder}", *SHORT, *own, *settings, f"run_dir={tmp_path / 'run'}")

    export = tmp_path / "run/export"
    before, after = (load_file(each / "model.safetensors") for each in (tmp_path / "base", export))
    assert before.keys() == after.keys()
    name = "model.connector.modality_projection.proj.weight"
    assert torch.equal(before[name].to(after[name]), after[name]) == ("lora.rank=2" in settings)

    content = [{"type": "image", "image": noise()}, {"type": "text", "text": "What is it?"}]
    inputs = AutoProcessor.from_pretrained(export).apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    logits = AutoModelForImageTextToText.from_pretrained(export, dtype=torch.float32)(**inputs).logits[0, -1]
    length, logprob, vocabulary = next_logprob(export, 9)
    assert length == inputs["input_ids"].shape[1]
    assert logprob == pytest.approx(float(logits[:vocabulary].log_softmax(0)[9]), abs=1e-4)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    config = ServedModelConfig(model=pretrained_vlm(tmp_path_factory.mktemp("vlm")), device="cpu", max_tokens=12)
    with contextlib.closing(ServedModel(config)) as model, listening(model) as server:
        yield server


def chat(server, *content, role="user"):
    return server.openai.chat.completions.create(model="", messages=[{"role": role, "content": list(content)}])


def test_each_api_gives_the_engine_the_same_prompt_for_a_picture(server, monkeypatch):
    prompts = []
    submit = Scheduler.submit
    monkeypatch.setattr(Scheduler, "submit", lambda *given: prompts.append(given[1].context) or submit(*given))
    url = data_url(noise())
    words = {"type": "text", "text": "What is it?"}
    reply = chat(server, {"type": "image_url", "image_url": {"url": url}}, words)

    parts = [{"type": "input_image", "image_url": url}, words | {"type": "input_text"}]
    server.openai.responses.create(model="", input=[{"role": "user", "content": parts}])

    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(file_bytes(noise())).decode()}
    messages = [{"role": "user", "content": [{"type": "image", "source": source}, words]}]
    server.anthropic.messages.create(model="", max_tokens=12, messages=messages)
    assert prompts == [prompts[0]] * 3
    assert shown_pictures(prompts[0]) == [picture()]
    assert reply.usage.prompt_tokens == len(prompts[0])


def test_text_that_spells_a_picture_stays_text(server):
    held = picture()
    for text in (repr(held), "<image>"):
        added = chat(server, {"type": "text", "text": text}).usage.prompt_tokens
        added -= chat(server, {"type": "text", "text": "x"}).usage.prompt_tokens - 1
        # It has a token for each byte.
        assert added in (len(text), len(text) + 1)


@pytest.mark.parametrize(
    ("url", "count", "cause"),
    [
        ("http://127.0.0.1:9/a.png", 1, "fetches no URL"),
        ("file:///a.png", 1, "fetches no URL"),
        ("data:image/png;base64,AAAA", 1, "picture 1: a picture must be PNG"),
        (data_url(noise(size=(1, 1))), 101, "may have 100 pictures"),
    ],
)
def test_a_bad_picture_is_a_bad_request(server, url, count, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        chat(server, *[{"type": "image_url", "image_url": {"url": url}}] * count)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (["model=tiny_moe"], "model: tiny_moe reads only text, and a visual task has a picture"),
        (["vision.enabled=false"], "vision.enabled: is false, and a visual task has a picture"),
        (["vision.head_width=6"], "vision.head_width: must be a multiple of 4"),
        (["rollout.vllm.urls=[http://127.0.0.1:9]"], "rollout.vllm.urls: cannot be sent pictures"),
        (["lora.rank=2", "vision.frozen=false"], "vision.frozen: LoRA leaves the encoder"),
    ],
)
def test_what_cannot_go_with_pictures_is_refused_before_the_run(settings, cause, monkeypatch):
    monkeypatch.setattr("ninefold.pipeline.checks.preflight._TOKENIZER_DEMONSTRATIONS", 2)
    with pytest.raises(InputError, match=cause):
        prepare(compose(*settings, experiment="tiny_vision"))


def test_a_text_model_is_told_which_row_has_a_picture(tmp_path):
    rows = [{"question": f"What is {number} + 1?", "answer": str(number + 1)} for number in range(30)]
    rows[7]["image"] = data_url(noise())
    write_jsonl(tmp_path / "rows.jsonl", rows)
    with pytest.raises(InputError, match=r"reads only text, and .*rows\.jsonl, row 7 has a picture"):
        prepare(compose(pretrained(tmp_path / "model"), f"data.general={tmp_path / 'rows.jsonl'}", experiment="rl"))


@pytest.mark.parametrize("solved", ["true", "false"])
def test_show_writes_a_word_for_a_picture(command_line, solved):
    status, output, _ = command_line("show", "harness=hermes", "env=visual", f"solved={solved}")
    assert (status, output.count("[picture]")) == (0, 2 if solved == "true" else 1)
