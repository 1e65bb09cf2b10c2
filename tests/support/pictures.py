"""Pictures, and small random models that read them."""

import base64
import functools
import io

import numpy as np
import torch
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForImageTextToText,
    CLIPImageProcessorPil,
    Idefics3ImageProcessorPil,
    Idefics3Processor,
    LlavaProcessor,
    PreTrainedTokenizerFast,
)

from ninefold.data.pictures.picture import picture_from_image
from ninefold.harnesses.tokens.scratch_tokenizer import byte_renderer
from ninefold.rl.models.policy import Policy, PolicySpec
from ninefold.rl.models.scratch import ScratchConfig, from_scratch
from ninefold.rl.models.vision.config import VisionConfig
from ninefold.rl.models.vision.moonvit import MoonViTFormat
from support.models import model_sizes

_PARTS = (
    "{% for m in messages %}<s>{{ m['role'] }}{{ ':' if m['content'][0]['type'] == 'image' else ': ' }}"
    "{% for part in m['content'] %}{{ part['text'] if part['type'] == 'text' else '<image>' }}{% endfor %}</s>"
    "{% endfor %}{% if add_generation_prompt %}<s>assistant:{% endif %}"
)
_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_TOWER |= {"image_size": 16, "patch_size": 4}


def noise(seed=0, size=(56, 28), mode="RGB"):
    """An image of random pixels."""
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], len(mode)), dtype=np.uint8)
    return Image.fromarray(pixels)


def picture(seed=0, size=(56, 28)):
    return picture_from_image(noise(seed, size))


def file_bytes(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def data_url(image):
    return f"data:image/png;base64,{base64.b64encode(file_bytes(image)).decode()}"


def picture_renderer():
    """A renderer for `k3_mini`, with a token for each byte."""
    return byte_renderer(MoonViTFormat(14))


@functools.cache
def seeing_k3():
    sizes = ScratchConfig(width=32, layers=2, heads=2, head_width=16, expert_width=32, expert_latent=32, dense_width=32)
    vision = VisionConfig(width=16, layers=1, heads=2, head_width=8, mlp_width=32)
    return from_scratch("k3_mini", sizes, picture_renderer().tokenizer, 4096, 0, vision)


def policy_of(base, quantize=False, **spec):
    policy = Policy(PolicySpec(base.config, base.renderer.vocabulary_size, quantize, "fp64", **spec))
    policy.load(base.load())
    return policy


def pretrained_vlm(folder, family="idefics3", language_model="llama"):
    """Save a vision-language model of transformers', with a token for each byte, and return its folder's name."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: id for id, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    backend.add_special_tokens(["<s>", "</s>", "<image>", "<global-img>", *tiles])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", pad_token="</s>")
    if family == "idefics3":
        images = Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
        processor = Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=_PARTS)
        outer = {"vision_config": _TOWER, "scale_factor": 2, "pad_token_id": tokenizer.pad_token_id}
    else:
        images = CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16})
        processor = LlavaProcessor(images, tokenizer, 4, "default", _PARTS, num_additional_image_tokens=1)
        outer = {"vision_config": {"model_type": "clip_vision_model", **_TOWER}}
    text = model_sizes(language_model, vocab_size=len(tokenizer), max_position_embeddings=8192, pad_token_id=None)
    text |= {"model_type": language_model, "eos_token_id": tokenizer.eos_token_id}
    config = AutoConfig.for_model(family, text_config=text, **outer)
    config.image_token_id = tokenizer.convert_tokens_to_ids("<image>")
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)
