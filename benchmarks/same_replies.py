"""Does `ninefold eval` write the replies that plain transformers does? Both decode greedily, in fp32."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ninefold
from benchmarks import workloads


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.same_replies", description=__doc__)
    parser.add_argument("tasks", help="a file of questions")
    parser.add_argument("--model", default=workloads.MODEL)
    parser.add_argument("--max-tokens", type=int, default=128)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as out:
        words = [f"model={options.model}", f"tasks={options.tasks}", f"out={out}", f"max_tokens={options.max_tokens}"]
        (row,) = ninefold.evaluate(*words, "precision=fp32", "temperature=0")
        replies = list(map(json.loads, Path(out, "replies.jsonl").read_text().splitlines()))

    tokenizer: Any = AutoTokenizer.from_pretrained(options.model, padding_side="left")
    model: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    turns = [{"system": reply["system"], "user": reply["prompt"]} for reply in replies]
    messages = [[{"role": role, "content": text} for role, text in turn.items() if text] for turn in turns]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, padding=True, return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=options.max_tokens, do_sample=False)
    theirs = tokenizer.batch_decode(tokens[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    differing = [reply["task"] for reply, text in zip(replies, theirs, strict=True) if reply["response"] != text]
    figures = {key: row[key] for key in ("n", "score", "tokens", "cut_off", "unreadable")}
    print(json.dumps(figures | {"differing_rows": differing}))


if __name__ == "__main__":
    main()
