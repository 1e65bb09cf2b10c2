"""How much of plain RL's gain on a file of labels is only the format of the answer?

The untouched model is given the format: its reply is begun with `Answer:`, and may go on only with a label.
What it scores then is what it knew already.
"""

import argparse
import json
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from ninefold.envs.general.answer_format import with_answer_format
from ninefold.envs.sources import split_of
from ninefold.envs.task_files import read_tasks


@torch.no_grad()
def label_probabilities(model: Any, tokenizer: Any, prompt: str, labels: list[str]) -> dict[str, float]:
    """Return each label's probability as the next token, among the labels, with or without a capital.

    No two labels may begin with the same token.
    """
    messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": "Answer:"}]
    inputs = tokenizer.apply_chat_template(messages, continue_final_message=True, return_tensors="pt")
    probabilities = model(**inputs, logits_to_keep=1).logits[0, -1].softmax(-1)
    totals = {}
    for label in labels:
        first_tokens = {tokenizer.encode(f" {word}", add_special_tokens=False)[0] for word in (label, label.title())}
        totals[label] = float(probabilities[list(first_tokens)].sum())
    return {label: total / sum(totals.values()) for label, total in totals.items()}


def main() -> None:
    """Print the base model's scores when it is given the format, and what share of RL's gain they are."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.format_share", description=__doc__)
    parser.add_argument("run_dir", type=Path, help="a finished run of experiment=rl")
    run_dir = parser.parse_args().run_dir
    config = json.loads((run_dir / "config.json").read_text())
    scores = {row["model"]: row["score"] for row in json.loads((run_dir / "results.json").read_text())["rows"]}
    tasks = {task.key: task for task in read_tasks(config["data"]["general"]) if split_of(task.key) == "held_out"}
    labels = sorted({task.data["answer"] for task in tasks.values()})
    tokenizer = AutoTokenizer.from_pretrained(config["model"])
    model = AutoModelForCausalLM.from_pretrained(config["model"], dtype=torch.float32)

    sampled = []
    greedy = []
    for task in tasks.values():
        prompt = with_answer_format(task, config["answer_format"]).prompt
        probabilities = label_probabilities(model, tokenizer, prompt, labels)
        sampled.append(probabilities[task.data["answer"]])
        greedy.append(sampled[-1] == max(probabilities.values()))
    figures = {"n": len(tasks), "base": scores["base"], "trained": scores["expert"]}
    for name, values in (("sampled", sampled), ("greedy", greedy)):
        figures[f"given_format_{name}"] = fmean(values)
        figures[f"share_of_gain_{name}"] = (fmean(values) - scores["base"]) / (scores["expert"] - scores["base"])
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
