"""Engines and learners on pictures, against transformers' own forward pass and processor."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor

from ninefold.core.errors import InputError
from ninefold.data.pictures.picture import picture_from_bytes, picture_from_image
from ninefold.data.pictures.text import illustrated
from ninefold.harnesses.messages import Message
from ninefold.rl.algorithms.losses import sft_loss
from ninefold.rl.inference.engine import GenerationRequest
from ninefold.rl.models import qat
from ninefold.rl.models.k3.processing import K3MiniImageProcessor, K3MiniProcessor
from ninefold.rl.models.packing import TrainingSample
from ninefold.rl.models.policy import meta_model
from ninefold.rl.models.storage.base import from_pretrained
from ninefold.rl.models.storage.checkpoint import load_weights, save_checkpoint
from ninefold.rl.models.vision.config import VisionConfig, is_in_encoder
from ninefold.rl.training.learners.local import LocalLearner
from ninefold.rl.training.optim.optimizers import OptimConfig
from support.models import complete, make_engine
from support.pictures import file_bytes, noise, policy_of, pretrained_vlm, seeing_k3
from support.pretrained import pretrained

REPLY = [40, 41, 42]


class Reader:
    """A model that reads pictures, as Ninefold opens it and as transformers does."""

    def __init__(self, base, model, processor):
        self.base = base
        self.model = model.double().eval()
        self.processor = processor

    def prompt(self, *images):
        text = illustrated([*map(picture_from_image, images), "What is it?"])
        return self.base.renderer.chat.prompt([Message("user", text)])

    def sample(self, *images):
        tokens = self.prompt(*images) + REPLY
        return TrainingSample(tokens, range(len(tokens) - len(REPLY), len(tokens)))

    def plain_logprobs(self, images, reply=REPLY):
        content = [*({"type": "image"} for _ in images), {"type": "text", "text": "What is it?"}]
        text = self.processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        inputs = self.processor(text=[text], images=[images], return_tensors="pt", add_special_tokens=False)
        ids = torch.cat([inputs.pop("input_ids"), torch.tensor([reply])], 1)
        pixels = {key: value for key, value in inputs.items() if "pixel" in key or "grid" in key}
        pixels["pixel_values"] = pixels["pixel_values"].double()
        logits = self.model(input_ids=ids, **pixels).logits[0, -len(reply) - 1 : -1]
        return logits[:, : self.base.renderer.vocabulary_size].log_softmax(-1)[range(len(reply)), reply]


@pytest.fixture(scope="module", params=["k3_mini", "idefics3 llama", "llava olmo2"])
def reader(request, tmp_path_factory):
    if request.param == "k3_mini":
        base = seeing_k3()
        model = AutoModelForCausalLM.from_config(base.config)
        model.load_state_dict(base.load(), strict=False)
        tokenizer = base.renderer.tokenizer
        return Reader(base, model, K3MiniProcessor(K3MiniImageProcessor(), tokenizer, tokenizer.chat_template))
    folder = pretrained_vlm(tmp_path_factory.mktemp("vlm"), *request.param.split())
    base = from_pretrained(folder, markers=False)
    return Reader(base, AutoModelForImageTextToText.from_pretrained(folder), AutoProcessor.from_pretrained(folder))


def close(found, expected, reader):
    # transformers' own models work out their norms in fp32.
    tolerance = 1e-10 if reader.base.folder is None else 1e-5
    return torch.allclose(torch.as_tensor(found, dtype=torch.float64), expected, rtol=0, atol=tolerance)


def count_encodings(policy, monkeypatch):
    encoded = []
    tower = policy.encoder._tower
    encode = tower.encode
    monkeypatch.setattr(tower, "encode", lambda pictures: encoded.extend(pictures) or encode(pictures))
    return encoded


@pytest.mark.parametrize("fast_path", [True, False])
def test_two_pictures_of_one_size_under_one_prompt_are_scored_apart(reader, fast_path):
    shown = [[noise(0)], [noise(1)], [noise(0), noise(1)], [noise(0), noise(0)], [noise(2, (20, 90))]]
    policy = policy_of(reader.base, fast_path=fast_path)
    assert (policy.spec.tier != "plain") == fast_path
    found = policy.logprobs([reader.sample(*images) for images in shown], 1.0)
    assert (found[0] - found[1]).abs().max() > 1e-4
    for logprobs, images in zip(found, shown, strict=True):
        assert close(logprobs, reader.plain_logprobs(images), reader)


@pytest.mark.parametrize("spec", [{}, {"micro_batch_tokens": 7}, {"fast_path": False}], ids=str)
def test_two_pictures_of_one_size_under_one_prompt_are_sampled_apart(reader, spec):
    images = [noise(0, (84, 56)), noise(1, (84, 56))] * 2
    engine = make_engine(policy_of(reader.base, **spec))
    requests = [GenerationRequest(id, reader.prompt(image), 3, 0, 1.0) for id, image in enumerate(images)]
    # The second batch meets the first one's cache.
    completions = complete(engine, requests[0]) + complete(engine, *requests[1:])
    assert abs(completions[0].logprobs[0] - completions[1].logprobs[0]) > 1e-6
    for completion, image in zip(completions, images, strict=True):
        assert close(completion.logprobs, reader.plain_logprobs([image], completion.tokens), reader)


def test_the_encoders_gradient_is_that_of_the_plain_forward_pass(reader):
    shown = [[noise(0)], [noise(1)], [noise(0), noise(1)]]
    learner = LocalLearner(policy_of(reader.base), reader.base.load(), OptimConfig(lr=1e-3), 1)
    learner.backward([reader.sample(*images) for images in shown], sft_loss)
    reader.model.zero_grad()
    (-torch.cat([reader.plain_logprobs(images) for images in shown]).mean()).backward()
    plain = dict(reader.model.named_parameters())
    squares = 0.0
    for name in filter(is_in_encoder, learner.masters):
        weight = plain[name if name in plain else name.replace("vision.", "model.", 1)]
        expected = torch.zeros_like(weight) if weight.grad is None else weight.grad
        assert close(learner.masters[name].grad, expected, reader), name
        squares += float(expected.square().sum())
    assert squares > 0
    assert learner.update()["encoder_grad_norm"] == pytest.approx(squares**0.5, rel=1e-4)


@pytest.mark.parametrize("kind", ["adamw", "muon"])
def test_a_frozen_encoder_does_not_even_decay(reader, kind, tmp_path):
    start = reader.base.load()
    optim = OptimConfig(kind, lr=1e-2, weight_decay=0.5)
    learner = LocalLearner(policy_of(reader.base, frozen_encoder=True), start, optim, 2)
    learner.backward([reader.sample(noise(0))], sft_loss)
    assert "encoder_grad_norm" not in learner.update()
    learner.start_saving(tmp_path).result()
    learner.load_state(tmp_path, 1)
    changed = {name for name, master in learner.masters.items() if not torch.equal(master, start[name].double())}
    assert changed
    assert not any(map(is_in_encoder, changed))


def test_a_group_encodes_its_picture_once_for_each_version_of_the_weights(reader, monkeypatch):
    policy = policy_of(reader.base, micro_batch_tokens=7, share_prefixes=False)
    encoded = count_encodings(policy, monkeypatch)
    engine = make_engine(policy)
    group = [GenerationRequest(id, reader.prompt(noise(0, (84, 56))), 1, id, 0.0) for id in range(4)]
    complete(engine, *group)
    assert len(encoded) == 1

    weights = {name: weight * 1.5 if is_in_encoder(name) else weight for name, weight in reader.base.load().items()}
    policy.load(weights)
    complete(engine, *group)
    assert len(encoded) == 2
    fresh = policy_of(reader.base)
    sample = reader.sample(noise(0, (84, 56)))
    old = fresh.logprobs([sample], 1.0)[0]
    fresh.update_weights(policy.flat, 2)
    assert torch.allclose(policy.logprobs([sample], 1.0)[0], fresh.logprobs([sample], 1.0)[0], atol=1e-9)
    assert not torch.allclose(old, fresh.logprobs([sample], 1.0)[0], atol=1e-6)


def test_a_learner_encodes_a_groups_picture_once(reader, monkeypatch):
    learner = LocalLearner(policy_of(reader.base), reader.base.load(), OptimConfig(lr=1e-3), 1)
    encoded = count_encodings(learner.policy, monkeypatch)
    prompt = reader.prompt(noise(0))
    learner.backward([TrainingSample([*prompt, token], [len(prompt)]) for token in REPLY], sft_loss)
    assert len(encoded) == 1


def test_a_sampled_placeholder_is_a_token_like_any_other(reader):
    renderer = reader.base.renderer
    placeholder = renderer.tokenizer.convert_tokens_to_ids(renderer.pictures.placeholder)
    reply = (placeholder, placeholder, 40)
    prompt = reader.prompt(noise(0))
    policy = policy_of(reader.base)
    (completion,) = complete(make_engine(policy), GenerationRequest(0, prompt, 3, 0, 1.0, choices=(reply,)))
    assert completion.tokens == list(reply)
    sample = TrainingSample(prompt + completion.tokens, range(len(prompt), len(prompt) + 3))
    plain = policy_of(reader.base, fast_path=False)
    assert close(policy.logprobs([sample], 1.0)[0], plain.logprobs([sample], 1.0)[0], reader)


def test_a_clip_costs_what_a_frame_does_and_only_k3_mini_reads_one(reader):
    clips = [file_bytes(noise(0), save_all=True, append_images=[noise(seed)]) for seed in (1, 2)]
    messages = [Message("user", illustrated([picture_from_bytes(clip), "What is it?"])) for clip in clips]
    if reader.base.folder:
        with pytest.raises(InputError, match="reads still pictures"):
            reader.base.renderer.chat.prompt(messages[:1])
        return
    prompts = [reader.base.renderer.chat.prompt([message]) for message in messages]
    assert len(prompts[0]) == len(reader.prompt(noise(0)))
    first, second = policy_of(reader.base).logprobs([TrainingSample([*each, 40], [len(each)]) for each in prompts], 1.0)
    assert abs(first - second) > 1e-6


def test_qat_leaves_the_encoder_alone(reader):
    rounded = qat.quantized_weights(meta_model(reader.base.config))
    assert rounded
    assert not any(map(is_in_encoder, rounded))


def test_a_checkpoint_is_the_whole_model_with_its_processor(reader, tmp_path):
    base = reader.base
    weights = {name: weight * 1.1 for name, weight in base.load().items()}
    save_checkpoint(tmp_path, base.config, weights, base.renderer, quantized=True)
    loaded = load_weights(tmp_path)
    assert loaded.keys() == weights.keys()
    assert all(torch.equal(loaded[name], weights[name]) for name in weights)
    again = from_pretrained(str(tmp_path), markers=False)
    assert again.config.ninefold_quantization["weights"] == "mxfp4"
    assert again.renderer.chat.prompt([Message("user", illustrated([picture_from_image(noise()), "What is it?"]))]) == (
        reader.prompt(noise())
    )


def test_the_processors_settings_can_be_changed_and_are_saved(tmp_path):
    folder = pretrained_vlm(tmp_path / "base")
    picture = picture_from_image(noise(size=(40, 40)))
    assert from_pretrained(folder).renderer.pictures.expansion(picture).count("<image>") == 20
    base = from_pretrained(folder, vision=VisionConfig(processor={"do_image_splitting": False}))
    assert base.renderer.pictures.expansion(picture).count("<image>") == 4
    assert policy_of(base).encoder._tower.encode([picture])[0].shape == (4, 64)
    save_checkpoint(tmp_path / "saved", base.config, base.load(), base.renderer)
    assert not AutoProcessor.from_pretrained(tmp_path / "saved").image_processor.do_image_splitting
    with pytest.raises(InputError, match=r"vision\.processor\.splitting: the model's image processor has no such"):
        from_pretrained(folder, vision=VisionConfig(processor={"splitting": False}))


def test_without_its_encoder_a_model_is_its_language_model(tmp_path):
    base = from_pretrained(pretrained_vlm(tmp_path / "base"), vision=VisionConfig(enabled=False), serving=True)
    assert base.renderer.pictures is None
    assert not any(map(is_in_encoder, policy_of(base).parameters))


def test_a_model_with_no_encoder_has_no_processor_to_set(tmp_path):
    folder = pretrained(tmp_path).removeprefix("model=")
    with pytest.raises(InputError, match=r"vision\.processor: is for a pretrained model of the type"):
        from_pretrained(folder, vision=VisionConfig(processor={"size": 1}))
