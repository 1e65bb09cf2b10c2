"""What the model is asked during synthesis, and how its replies are read. The words are in `prompts.yaml`."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any

import yaml

from ninefold.envs.general.corpus import Passage, has_phrase, words
from ninefold.rl.inference.clients.types import ChatRequest

_PROMPTS: dict[str, Any] = yaml.safe_load(resources.files("ninefold.synthesis").joinpath("prompts.yaml").read_text())
_MOST_CONCEPT_WORDS = 4
_TEMPERATURE = 0.5


@dataclass(frozen=True)
class Author:
    ask: Callable[[list[ChatRequest]], list[str]]
    max_tokens: int

    def subjects(self, passages: Sequence[Passage]) -> list[str]:
        replies = self.ask([self._ask("subject", text=passage.text) for passage in passages])
        return [name for reply in replies for name in _names(reply)[:1]]

    def concepts(self, cases: Sequence[tuple[str, Passage]]) -> list[list[str]]:
        """For each topic, the finer ones that its passage really mentions."""
        replies = self.ask([self._ask("concepts", text=passage.text, topic=topic) for topic, passage in cases])
        return [
            [name for name in _names(reply) if has_phrase(passage.text, name)]
            for reply, (_, passage) in zip(replies, cases, strict=True)
        ]

    def questions(self, cases: Sequence[tuple[str, Passage, int]]) -> list[tuple[str, str] | None]:
        """For each topic, passage and seed, a question and its answer."""
        replies = self.ask(
            [
                self._ask("question", n, text=p.text, topic=topic, sentence=_sentence(p, topic, n))
                for topic, p, n in cases
            ]
        )
        found = [re.search(r"Question:[ \t]*(.+)\s+Answer:[ \t]*(.+)", reply.replace("**", "")) for reply in replies]
        return [(match[1].strip(), match[2].strip().rstrip(".")) if match else None for match in found]

    def answers(self, cases: Sequence[tuple[str, Passage]]) -> list[str]:
        return self.ask([self._ask("answer", text=passage.text, question=question) for question, passage in cases])

    def _ask(self, name: str, seed: int | None = None, **fields: str) -> ChatRequest:
        prompt, turns = _PROMPTS[name], list[str]()
        for example in prompt["examples"]:
            turns += [_fill(prompt["user"], example), example["reply"]]
        every = tuple((turn,) for turn in (*turns, _fill(prompt["user"], fields)))
        return ChatRequest(prompt["system"], every, self.max_tokens, 0.0 if seed is None else _TEMPERATURE, seed or 0)


def _sentence(passage: Passage, topic: str, seed: int) -> str:
    """Left with a whole passage, a small model mixes its facts up."""
    sentences = re.split(r"(?<=[.!?]) ", passage.text)
    fitting = [sentence for sentence in sentences if has_phrase(sentence, topic)] or sentences
    return fitting[seed % len(fitting)]


def _fill(template: str, fields: dict[str, str]) -> str:
    # Quoted, a document cannot pose as the instructions around it.
    return template.format(**{key: json.dumps(value, ensure_ascii=False) for key, value in fields.items()})


def _names(reply: str) -> list[str]:
    parts = (re.sub(r"^\W*(?:\d+[.)] )?\W*|\W+$", "", part) for part in re.split(r"[,;\n]", reply))
    return [part for part in parts if 0 < len(words(part)) <= _MOST_CONCEPT_WORDS and part.casefold() != "none"]
