"""SmolVLM-256M-Instruct on pictures: against transformers, through SFT and RL with crops, and served."""

import argparse
import contextlib
import json
import logging
import socket
from pathlib import Path

import openai
import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

import ninefold
from ninefold.data.pictures.picture import picture_from_image
from ninefold.data.pictures.storage import preview
from ninefold.data.pictures.text import IN_WORDS, illustrated
from ninefold.harnesses.messages import Message
from ninefold.rl.inference.server.access import local_only
from ninefold.rl.inference.server.app import create_app
from ninefold.rl.inference.server.listening import serving
from ninefold.rl.inference.server.loading import ServedModelConfig
from ninefold.rl.inference.server.served_model import ServedModel
from ninefold.rl.models.packing import TrainingSample
from ninefold.rl.models.policy import Policy, PolicySpec
from ninefold.rl.models.storage.base import from_pretrained
from ninefold.rl.models.vision.config import VisionConfig

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_QUESTION = "What colour is the circle?"
_TRAINING = """
    experiment=small stages=[sft,experts] grid.domains=[general] grid.efforts=[max] harness.train=[native]
    +vision.processor.do_image_splitting=false domains.general.env=visual domains.general.levels=[3]
    domains.general.sft_levels=[3] domains.general.sft_batch=2 domains.general.max_tokens=80 sft.steps=16
    rl.budgets=false rl.prompts=2 rl.samples=6 domains.general.experts.max.steps=2 eval.tasks=2
"""


def circle(colour: str) -> Image.Image:
    """Draw a circle on white."""
    image = Image.new("RGB", (128, 96), "white")
    ImageDraw.Draw(image).ellipse((34, 18, 94, 78), colour)
    return image


@torch.no_grad()
def largest_gap(settings: dict[str, object]) -> float:
    """Return the largest difference from transformers' log-probabilities of a reply, in fp32."""
    base = from_pretrained(MODEL, markers=False, vision=VisionConfig(processor=settings))
    policy = Policy(PolicySpec(base.config, base.renderer.vocabulary_size, quantize=False))
    policy.load(base.load())
    chat = base.renderer.chat
    prompt = chat.prompt([Message("user", illustrated([picture_from_image(circle("red")), _QUESTION]))])
    reply = chat.turn(Message("assistant", "The circle is red."))
    (ours,) = policy.logprobs([TrainingSample(prompt + reply, range(len(prompt), len(prompt + reply)))], 1.0)

    processor = AutoProcessor.from_pretrained(MODEL, **settings)
    content = [{"type": "image"}, {"type": "text", "text": _QUESTION}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    inputs = processor(text=[text], images=[[circle("red")]], return_tensors="pt")
    inputs["input_ids"] = torch.cat([inputs["input_ids"], torch.tensor([reply])], 1)
    del inputs["attention_mask"]
    logits = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)(**inputs).logits
    theirs = logits[0, len(prompt) - 1 : -1].log_softmax(-1)[range(len(reply)), reply]
    return float((ours - theirs).abs().max())


def train(run_dir: Path) -> dict[str, object]:
    """Run a short SFT and RL on `visual`, and return what the RL steps did."""
    ninefold.run(*_TRAINING.split(), f"model={MODEL}", f"run_dir={run_dir}")
    (metrics,) = run_dir.glob("stages/expert-*/metrics.jsonl")
    found: dict[str, object] = {}
    for step in map(json.loads, metrics.read_text().splitlines()):
        (log,) = metrics.parent.glob(f"*/step-{step['step']:06}.jsonl")
        rollouts = [rollout for line in log.read_text().splitlines() for rollout in json.loads(line)["rollouts"]]
        crops = sum(rollout["response"].count(IN_WORDS) for rollout in rollouts)
        found[f"step {step['step']}"] = {"episodes": len(rollouts), "crops": crops, "grad_norm": step.get("grad_norm")}
    return found


def served_replies(model: str) -> dict[str, str | None]:
    """Ask the server about two circles, through OpenAI's client."""
    replies = {}
    with (
        contextlib.closing(ServedModel(ServedModelConfig(model, temperature=0, max_tokens=16))) as backend,
        socket.create_server(("127.0.0.1", 0)) as listener,
        serving(create_app(local_only(backend)), listener),
        openai.OpenAI(base_url=f"http://127.0.0.1:{listener.getsockname()[1]}/v1", api_key="none") as client,
    ):
        for colour in ("red", "blue"):
            url = f"data:image/png;base64,{preview(picture_from_image(circle(colour)))}"
            reply = client.chat.completions.create(
                model=model,
                messages=[
                    {
                        "role": "user",
                        "content": [
                            {"type": "image_url", "image_url": {"url": url}},
                            {"type": "text", "text": _QUESTION},
                        ],
                    }
                ],
            )
            replies[colour] = reply.choices[0].message.content
    return replies


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.smolvlm", description=__doc__)
    parser.add_argument("--run-dir", type=Path, default=Path("runs/smolvlm"))
    run_dir = parser.parse_args().run_dir
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    print("one tile:", largest_gap({"do_image_splitting": False}))
    print("five tiles:", largest_gap({"size": {"longest_edge": 1024}}))
    print("RL:", train(run_dir))
    print("served:", served_replies(MODEL))


if __name__ == "__main__":
    main()
