"""Does `ninefold eval` write the replies that plain transformers does? Both decode greedily, in fp32."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ninefold
from benchmarks.step import workloads


def transformers_replies(name: str, records: list[dict[str, Any]], max_tokens: int) -> list[str]:
    """Generate a reply to each record's system message and prompt, with transformers alone."""
    tokenizer: Any = AutoTokenizer.from_pretrained(name, padding_side="left")
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    chats = []
    for record in records:
        contents = {"system": record["system"], "user": record["prompt"]}
        chats.append([{"role": role, "content": text} for role, text in contents.items() if text])
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=max_tokens, do_sample=False)
    prompt_length = inputs["input_ids"].shape[1]
    return list(tokenizer.batch_decode(tokens[:, prompt_length:], skip_special_tokens=True))


def main() -> None:
    """Print Ninefold's scores, and the rows whose replies differ."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.same_replies", description=__doc__)
    parser.add_argument("tasks", help="a file of questions")
    parser.add_argument("--model", default=workloads.MODEL)
    parser.add_argument("--max-tokens", type=int, default=128)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as out:
        overrides = [
            f"model={options.model}",
            f"tasks={options.tasks}",
            f"out={out}",
            f"max_tokens={options.max_tokens}",
        ]
        (row,) = ninefold.evaluate(*overrides, "precision=fp32", "temperature=0")
        replies = list(map(json.loads, Path(out, "replies.jsonl").read_text().splitlines()))

    theirs = transformers_replies(options.model, replies, options.max_tokens)
    differing = [reply["task"] for reply, text in zip(replies, theirs, strict=True) if reply["response"] != text]
    figures = {key: row[key] for key in ("n", "score", "tokens", "cut_off", "unreadable")}
    print(json.dumps(figures | {"differing_rows": differing}))


if __name__ == "__main__":
    main()
