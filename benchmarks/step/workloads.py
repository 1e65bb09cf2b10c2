"""What Ninefold and TRL are both given: the model, the prompts, the lengths and the reward."""

import random
import zlib
from dataclasses import dataclass
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LEARNING_RATE = 1e-6
SYSTEM = "You are a helpful assistant."


@dataclass(frozen=True)
class Workload:
    """The shape of one training step: `prompts` groups of `samples` episodes."""

    prompt_tokens: int
    turn_tokens: int
    """Every turn samples exactly this many, whatever the model says."""
    turns: int = 1
    long_tail: bool = False
    """Whether `turns` is only the most: the chance of n turns or more is then 1/n."""
    tool_seconds: float = 0.0
    prompts: int = 4
    samples: int = 8
    micro_batch_tokens: int = 1024


WORKLOADS = {
    "A": Workload(267, 64),
    # The tokens in TRL's micro-batch of four.
    "B": Workload(41, 128, micro_batch_tokens=676),
    "C": Workload(267, 16, turns=4),
    "D": Workload(41, 16, turns=32, long_tail=True, tool_seconds=0.5),
    # Decoding so few rollouts is bound by reading the weights, and in fp32 takes about as long as learning from them.
    "E": Workload(41, 128, prompts=1, samples=6),
    "A10": Workload(267, 64, prompts=40),
}


def messages(text: str) -> list[dict[str, str]]:
    """Return the chat for a prompt."""
    return [{"role": "system", "content": SYSTEM}, {"role": "user", "content": text}]


def prompts(tokenizer: Any, workload: Workload, count: int) -> list[str]:
    """Return prompts of the workload's exact length. They are random words, so two share only the system message."""
    words = sorted(token[1:] for token in tokenizer.get_vocab() if token[0] == "Ġ" and token[1:].isalpha())
    single_tokens = [word for word in words if word.isascii() and len(tokenizer.encode(f" {word}")) == 1]
    framing = len(tokenizer.apply_chat_template(messages("Read"), add_generation_prompt=True)["input_ids"])
    rng = random.Random(0)
    length = workload.prompt_tokens - framing
    return [" ".join(["Read", *rng.choices(single_tokens, k=length)]) for _ in range(count)]


def reward(reply: str) -> float:
    """Return an arbitrary reward that differs between replies, so that no group can be skipped."""
    return zlib.crc32(reply.encode()) / 2**32
