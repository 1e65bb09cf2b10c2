"""The routes of a vLLM server that training needs."""

import functools
import json
import urllib.error
import urllib.request
from dataclasses import dataclass, field
from http.client import HTTPException
from pathlib import Path
from typing import Any

from ninefold.core.errors import InputError, RunError, first_line
from ninefold.core.settings import setting
from ninefold.core.urls import build_request

# The routes that change weights have no key, so a server is on a private network, and never behind a proxy.
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_SECONDS_TO_CHECK = 120.0


@dataclass
class VllmConfig:
    """vLLM servers to sample rollouts on, in place of the built-in engine."""

    urls: list[str] = field(default_factory=list)
    """The servers' addresses, one for each actor. With none, actors run the built-in engine."""
    concurrency: int = setting(256, at_least=1, at_most=4096)
    """How many requests are open at once on each server."""


class VllmClient:
    """The HTTP interface of one server. A request that fails, or takes over `seconds`, raises RunError."""

    def __init__(self, url: str, seconds: float) -> None:
        self._url = url
        self._seconds = seconds

    def complete(self, context: list[int], max_tokens: int, temperature: float, **options: Any) -> dict[str, Any]:
        """Sample one completion of some token ids, and return vLLM's choice."""
        request = {
            "model": self._model_card["id"],
            "prompt": context,
            "max_tokens": max_tokens,
            "temperature": temperature,
        }
        # The whole distribution, or the learner's probabilities would not be the sampler's.
        request |= {"top_p": 1.0, "top_k": -1, "logprobs": 0, "return_token_ids": True, "ignore_eos": True}
        return dict(self._send("/v1/completions", request | options)["choices"][0])

    def pause(self) -> None:
        """Stop sampling. Requests in flight return with what they have."""
        self._send("/pause?mode=abort", {})

    def resume(self) -> None:
        self._send("/resume", {})

    def load(self, folder: Path) -> None:
        """Replace the server's weights with those in a folder."""
        self.pause()
        try:
            self._send("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})
            # Loading leaves the old weights' keys and values in the cache.
            if not (self._send("/reset_prefix_cache", {}) or {}).get("success"):
                raise RunError(f"the vLLM server at {self._url} could not empty its prefix cache")
        finally:
            self.resume()

    def check(self, max_context: int, vocabulary_size: int) -> None:
        """Raises InputError if the server was not started as training needs."""
        if not self._url.startswith(("http://", "https://")):
            raise InputError(f"rollout.vllm.urls: {self._url} must start with http:// or https://")
        quick = VllmClient(self._url, _SECONDS_TO_CHECK)
        advice = "is it running?"
        try:
            length = quick._model_card["max_model_len"]
            advice = "start it with VLLM_SERVER_DEV_MODE=1"
            quick.resume()
            advice = "serve the folder that `ninefold check save_base=DIR` writes"
            cold = quick._top_logprobs(vocabulary_size - 1, temperature=0.5)
            hot = quick._top_logprobs(vocabulary_size - 1, temperature=2.0)
        except (RunError, LookupError, TypeError) as error:
            raise InputError(f"rollout.vllm.urls: {first_line(error)}; {advice}") from error
        if length < max_context:
            raise InputError(f"max_context: the vLLM server at {self._url} takes {length} tokens")
        if abs(max(cold.values()) - max(hot.values())) < 0.01:
            raise InputError(f"rollout.vllm.urls: start {self._url} with --logprobs-mode processed_logprobs")

    def _top_logprobs(self, token: int, temperature: float) -> Any:
        return self.complete([token], 1, temperature, logprobs=1)["logprobs"]["top_logprobs"][0]

    @functools.cached_property
    def _model_card(self) -> dict[str, Any]:
        return dict(self._send("/v1/models", None)["data"][0])

    def _send(self, route: str, body: object) -> Any:
        data = None if body is None else json.dumps(body).encode()
        try:
            path, _, query = route.partition("?")
            request = build_request(self._url, path, query, data)
            with _DIRECT.open(request, timeout=self._seconds) as response:
                return json.loads(response.read() or "null")
        except (OSError, HTTPException, ValueError) as error:
            detail = error.read(300).decode(errors="replace") if isinstance(error, urllib.error.HTTPError) else ""
            raise RunError(f"{route} at {self._url} failed: {first_line(error)} {detail}".strip()) from error
