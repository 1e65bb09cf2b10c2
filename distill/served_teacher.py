"""A teacher at a vLLM server, which scores the student's token ids as a prompt."""

import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

from ninefold.core.errors import InputError, RunError, ServiceLost, first_line
from ninefold.core.settings import setting
from ninefold.core.user_code.calls import call_with_retries
from ninefold.harnesses.tokens.renderer import Renderer
from ninefold.rl.inference.vllm.client import VllmClient
from ninefold.rl.models.packing import TrainingSample
from ninefold.rl.models.predictions import TokenScores

_KEY = "mopd.vllm.url"
_IDS_AT_ONCE = 16384


@dataclass
class TeacherServerConfig:
    """A vLLM server that has `mopd.teacher`. Its weights are never touched."""

    url: str | None = None
    """The server's address. With null, the teacher runs beside the student."""
    key_variable: str = "VLLM_API_KEY"
    """The environment variable that holds the server's API key, if it has one."""
    concurrency: int = setting(32, at_least=1, at_most=4096)
    """How many requests are open at once."""


@dataclass(frozen=True)
class ServedTeacher:
    """The model that a server knows by `name`."""

    client: VllmClient
    name: str
    vocabulary_size: int
    """The student's."""
    concurrency: int

    def scores(self, samples: Sequence[TrainingSample], top_k: int) -> list[TokenScores]:
        """Score each sample's trained tokens, at temperature 1. Raises ServiceLost if the server stays down."""

        def with_retries(sample: TrainingSample) -> TokenScores:
            return call_with_retries("the teacher's server", functools.partial(self._attempt, sample, top_k))

        with ThreadPoolExecutor(self.concurrency) as threads:
            return list(threads.map(with_retries, samples))

    def check(self, renderer: Renderer, max_context: int, top_k: int) -> None:
        """Raise InputError unless the server has this model, with the student's vocabulary, and can score a context."""
        try:
            cards = self.client.model_cards()
            if self.name not in cards:
                raise InputError(f"mopd.teacher: the server at {self.client.url} has only {', '.join(cards)}")
            # It samples one token after the prompt.
            length = cards[self.name].get("max_model_len")
            if length and length <= max_context:
                raise InputError(f"max_context: is {max_context}, and the teacher's server takes {length - 1} tokens")
            self._check_vocabulary(renderer)
            self._score(TrainingSample([0, self.vocabulary_size - 1], [1]), top_k)
        except (RunError, LookupError, TypeError) as error:
            raise InputError(f"{_KEY}: {first_line(error)}") from error

    def _check_vocabulary(self, renderer: Renderer) -> None:
        for start in range(0, self.vocabulary_size, _IDS_AT_ONCE):
            ids = list(range(start, min(start + _IDS_AT_ONCE, self.vocabulary_size)))
            if self.client.detokenize(self.name, ids) != renderer.tokenizer.decode(ids):
                raise InputError(f"mopd.teacher: the vocabulary of {self.name} differs from the student's")

    def _attempt(self, sample: TrainingSample, top_k: int) -> TokenScores:
        try:
            return self._score(sample, top_k)
        except RunError as error:
            raise ServiceLost(str(error)) from error

    def _score(self, sample: TrainingSample, top_k: int) -> TokenScores:
        tokens = sample.tokens[: sample.trained[-1] + 1]
        by_position = self.client.prompt_logprobs(self.name, list(tokens), top_k)
        logprobs = []
        top_ids = torch.zeros(len(sample.trained), top_k, dtype=torch.long)
        # A place stays empty where the teacher likes a token that the student lacks.
        top_logprobs = torch.full(top_ids.shape, -torch.inf)
        for row, position in enumerate(sample.trained):
            listed = by_position[position]
            logprobs.append(listed[tokens[position]])
            best = sorted(listed, key=listed.__getitem__, reverse=True)[:top_k]
            known = [token for token in best if token < self.vocabulary_size]
            top_ids[row, : len(known)] = torch.tensor(known)
            top_logprobs[row, : len(known)] = torch.tensor([listed[token] for token in known])
        return TokenScores(torch.tensor(logprobs), torch.zeros(0), top_ids, top_logprobs)
