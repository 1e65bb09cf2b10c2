"""What the model is asked during synthesis, and how its replies are read. The words are in `prompts.yaml`."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any

import yaml

from ninefold.envs.general.corpus import Passage, has_phrase, split_words
from ninefold.rl.inference.clients.types import ChatRequest

_PROMPTS: dict[str, Any] = yaml.safe_load(resources.files("ninefold.synthesis").joinpath("prompts.yaml").read_text())
_MAX_CONCEPT_WORDS = 4
_TEMPERATURE = 0.5
_QUESTION_AND_ANSWER = re.compile(r"Question:[ \t]*(.+)\s+Answer:[ \t]*(.+)")
_LIST_MARKUP = re.compile(r"^\W*(?:\d+[.)] )?\W*|\W+$")


@dataclass(frozen=True)
class TaskWriter:
    """Prompts a model for concepts, questions and answers. Each method sends one batch of requests."""

    ask: Callable[[list[ChatRequest]], list[str]]
    max_tokens: int

    def subjects(self, passages: Sequence[Passage]) -> list[str]:
        """Return the subject of each passage for which the model names one."""
        replies = self.ask([self._request("subject", text=passage.text) for passage in passages])
        return [names[0] for names in map(_parse_names, replies) if names]

    def concepts(self, cases: Sequence[tuple[str, Passage]]) -> list[list[str]]:
        """For each topic and passage, return the narrower concepts that the passage really mentions."""
        replies = self.ask([self._request("concepts", text=passage.text, topic=topic) for topic, passage in cases])
        concepts = []
        for reply, (_, passage) in zip(replies, cases, strict=True):
            concepts.append([name for name in _parse_names(reply) if has_phrase(passage.text, name)])
        return concepts

    def questions(self, cases: Sequence[tuple[str, Passage, int]]) -> list[tuple[str, str] | None]:
        """For each topic, passage and seed, return a question and its answer, or None if the reply has no such pair."""
        requests = []
        for topic, passage, seed in cases:
            sentence = _pick_sentence(passage, topic, seed)
            requests.append(self._request("question", seed, text=passage.text, topic=topic, sentence=sentence))
        return [_parse_question(reply) for reply in self.ask(requests)]

    def answers(self, cases: Sequence[tuple[str, Passage]]) -> list[str]:
        """For each question and passage, return the model's answer."""
        return self.ask([self._request("answer", text=passage.text, question=question) for question, passage in cases])

    def _request(self, prompt_name: str, seed: int | None = None, **fields: str) -> ChatRequest:
        """Build a few-shot request. With a seed it is sampled, and without one it is greedy."""
        prompt = _PROMPTS[prompt_name]
        turns: list[str] = []
        for example in prompt["examples"]:
            turns += [_fill(prompt["user"], example), example["reply"]]
        turns.append(_fill(prompt["user"], fields))
        temperature = 0.0 if seed is None else _TEMPERATURE
        return ChatRequest(prompt["system"], tuple((turn,) for turn in turns), self.max_tokens, temperature, seed or 0)


def _pick_sentence(passage: Passage, topic: str, seed: int) -> str:
    """Pick the sentence to ask about. Left with a whole passage, a small model mixes its facts up."""
    sentences = re.split(r"(?<=[.!?]) ", passage.text)
    candidates = [sentence for sentence in sentences if has_phrase(sentence, topic)] or sentences
    return candidates[seed % len(candidates)]


def _fill(template: str, fields: dict[str, str]) -> str:
    # Quoted, a document cannot pose as the instructions around it.
    return template.format(**{key: json.dumps(value, ensure_ascii=False) for key, value in fields.items()})


def _parse_question(reply: str) -> tuple[str, str] | None:
    match = _QUESTION_AND_ANSWER.search(reply.replace("**", ""))
    if not match:
        return None
    return match[1].strip(), match[2].strip().rstrip(".")


def _parse_names(reply: str) -> list[str]:
    """Return the short items of a list, without its bullets and numbers."""
    items = (_LIST_MARKUP.sub("", item) for item in re.split(r"[,;\n]", reply))
    return [item for item in items if 0 < len(split_words(item)) <= _MAX_CONCEPT_WORDS and item.casefold() != "none"]
