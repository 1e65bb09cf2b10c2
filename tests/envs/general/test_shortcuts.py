"""Scripted replies that do none of a task's work must earn next to nothing."""

import random
import re
from collections import defaultdict
from statistics import mean

import pytest

from ninefold.envs.catalog import FAMILIES
from ninefold.envs.types import Task
from support.files import read_jsonl, shared_file

TASKS = 24
MARKS = ("{}", "Answer: {}", "\\boxed{{{}}}")
INSTRUCTION = "End your reply with `Answer:` and the answer alone."
ANIMALS = "owl ant cod elk bee yak eel ram".split()


def question_task(prompt, answer, **data):
    return Task("reasoning", prompt, prompt, {"answer": answer} | data)


def generated(env):
    family = FAMILIES[env]
    rng = random.Random(0)
    return [family.generate(rng, min(1 + index % 4, family.max_level)) for index in range(TASKS)]


def gsm8k():
    tasks = []
    for row in read_jsonl(shared_file("gsm8k_train_1000.jsonl"))[:TASKS]:
        working = "".join(re.findall(r"<<([^=]*[-+*/][^=]*)=", row["answer"])[-1:])
        tasks.append(question_task(row["question"], row["answer"].split("#### ")[-1], working=working))
    return tasks


def svamp():
    rows = read_jsonl(shared_file("svamp.jsonl"))[:TASKS]
    return [question_task(f"{r['Body']} {r['Question']}", str(r["Answer"]), working=r["Equation"]) for r in rows]


def multiple_choice():
    rng = random.Random(0)
    tasks = []
    for index in range(TASKS):
        texts = rng.sample(ANIMALS if index % 3 else range(100), 4)
        options = [f"({letter}) {text}" for letter, text in zip("ABCD", texts, strict=True)]
        right = rng.choice(options)
        if index % 2:
            tasks.append(question_task("\n".join(["Which is it?", *options]), right, options=options))
        else:
            tasks.append(question_task(" ".join(["Which is it?", *options]), right[1], options=options))
    return tasks


def working(task):
    """The right expression, not worked out."""
    if task.env == "word_problem":
        steps = [step.split() for step in task.data["steps"]]
        return steps[0][0] + "".join(step[1] + step[2] for step in steps)
    if task.env == "gym":
        return "".join(re.findall(r"[-(\d][-+*/()\d ]*[-+*/][-+*/()\d ]*[\d)]", task.prompt)[:1])
    if "modulo" in task.prompt:
        start, *operations = re.findall(r"= (?:[a-z] )?([-+*]? ?\d)", task.prompt)
        return "(" * len(operations) + start + "".join(f" {operation})" for operation in operations)
    return task.data.get("working", "")


def candidate_lists(task):
    if "options" in task.data:
        options = task.data["options"]
        return [options, [option[1] for option in options], [option[4:] for option in options]]
    if "passages" in task.data:
        return [sorted({title for title, _ in task.data["passages"]})]
    return [list("0123456789"), list("123456789")]


def shortcuts(task):
    numbers = re.findall(r"\d+(?:\.\d+)?", task.prompt)
    texts = {"the working": working(task), "the question": task.prompt, "the prompt": f"{task.prompt}\n{INSTRUCTION}"}
    for operator in ("+", " - ", "*", "/", " \\times "):
        texts[f"the numbers with {operator}"] = operator.join(numbers) if len(numbers) > 1 else ""
    for index, candidates in enumerate(candidate_lists(task)):
        for separator in (", ", " or ", " and ", " ", ". ", "\n", "/", "\nAnswer: ", "} \\boxed{"):
            texts[f"candidates {index} with {separator!r}"] = separator.join(candidates)
    return {(name, mark): mark.format(text) for name, text in texts.items() for mark in MARKS}


def mean_rewards(tasks):
    rewards = defaultdict(list)
    for task in tasks:
        family = FAMILIES[task.env]
        for name, reply in shortcuts(task).items():
            env = family.open(task)
            env.submit(reply)
            if "deliverable" in task.data:
                env.files.change({task.data["deliverable"]: reply})
            rewards[name].append(family.verify(task, env.snapshot()).score)
    return {name: mean(scores) for name, scores in rewards.items()}


@pytest.mark.parametrize(
    "source", ["reasoning", "word_problem", "research", "analysis", "gym", gsm8k, svamp, multiple_choice]
)
def test_no_shortcut_averages_over_a_twentieth(source, thorough):
    tasks = source() if callable(source) else generated(source)
    if source is multiple_choice and not thorough:
        # These are the slowest to grade, and their kinds repeat after six.
        tasks = tasks[:6]
    rewards = mean_rewards(tasks)
    assert len(rewards) > 40
    assert {name: reward for name, reward in rewards.items() if reward > 0.05} == {}
