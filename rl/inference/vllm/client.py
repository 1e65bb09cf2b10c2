"""The routes of a vLLM server that training needs."""

import contextlib
import functools
import json
import os
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from typing import Any

from torch import Tensor

from ninefold.core.errors import InputError, RunError, first_line
from ninefold.core.redaction import HIDDEN, register_variable
from ninefold.core.settings import setting
from ninefold.core.urls import build_request

# The routes that change weights have no key, so a server is on a private network, and never behind a proxy.
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_CHANGING = "ninefold-changing"
"""A server's tag from when its weights begin to change until they all have."""
# The whole distribution, whatever the server's defaults, or the learner's probabilities would not be the sampler's.
_PLAIN_SAMPLING = {
    "top_p": 1.0,
    "top_k": -1,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}
_QUOTED_CHARACTERS = 300


@dataclass
class VllmConfig:
    """vLLM servers to sample rollouts on, in place of the built-in engine."""

    urls: list[str] = field(default_factory=list)
    """The servers' addresses, one for each actor. With none, actors run the built-in engine."""
    key_variable: str = "VLLM_API_KEY"
    """The environment variable that holds the servers' API key, if they have one. Only the driver reads it."""
    concurrency: int = setting(256, at_least=1, at_most=4096)
    """How many requests are open at once on each server."""


class Refused(RunError):
    """A server answered a request with an error."""


class Unauthorized(RunError):
    """A server wants an API key, or another one."""


@dataclass(frozen=True)
class VllmClient:
    """The HTTP interface of one server. A request that fails, or takes over `seconds`, raises RunError.

    It is pickled with its key, which is how the key reaches actors and ranks on other machines.
    """

    url: str
    seconds: float
    key: str = field(default="", repr=False)
    key_variable: str = VllmConfig.key_variable
    section: str = "rollout.vllm"
    """Where its settings are, for messages."""

    @functools.cached_property
    def model_card(self) -> dict[str, Any]:
        """The served model's name and context length."""
        return dict(self._send("/v1/models", None)["data"][0])

    def model_cards(self) -> dict[str, dict[str, Any]]:
        """Return the card of every model and adapter that the server has, by name."""
        return {card["id"]: card for card in self._send("/v1/models", None)["data"]}

    def detokenize(self, model: str, tokens: list[int]) -> str:
        """Return the text that a served model's tokenizer makes of some ids."""
        return str(self._send("/detokenize", {"model": model, "tokens": tokens})["prompt"])

    def prompt_logprobs(self, model: str, tokens: list[int], top_k: int) -> list[dict[int, float]]:
        """Return, for each position, the log-probabilities of its token and of the likeliest. The first has none."""
        request = {"model": model, "prompt": tokens, "max_tokens": 1, "temperature": 0, "prompt_logprobs": top_k}
        positions = self._send("/v1/completions", request)["choices"][0]["prompt_logprobs"]
        return [{int(token): entry["logprob"] for token, entry in (own or {}).items()} for own in positions]

    def settings(self) -> dict[str, Any]:
        """Return the server's `VllmConfig`, as JSON. The first call takes it some seconds."""
        return dict(self._send("/server_info?config_format=json", None)["vllm_config"])

    def complete(self, context: list[int], max_tokens: int, temperature: float, **options: Any) -> dict[str, Any]:
        """Sample one completion of some token ids, and return vLLM's choice."""
        request = {
            "model": self.model_card["id"],
            "prompt": context,
            "max_tokens": max_tokens,
            "temperature": temperature,
            "logprobs": 0,
            "return_token_ids": True,
            "ignore_eos": True,
        }
        return dict(self._send("/v1/completions", request | _PLAIN_SAMPLING | options)["choices"][0])

    def pause(self) -> None:
        """Stop sampling. Requests in flight return with what they have."""
        self._send("/pause?mode=abort", {})

    def resume(self) -> None:
        self._send("/resume", {})

    def weights_tag(self) -> str:
        """Return the tag of the weights that the server has. One that has restarted has forgotten ours."""
        return str(self._send("/weight_info", None)["weight_version"])

    def is_changing_weights(self) -> bool:
        """Whether a run is replacing the server's weights, or stopped while it was."""
        return self.weights_tag() == _CHANGING

    @contextlib.contextmanager
    def changing_weights(self, tag: str) -> Iterator[None]:
        """Pause the server while its weights are replaced. It gets `tag`, and resumes, only if that succeeds."""
        self._end_abandoned_transfer()
        self.pause()
        self._send("/update_weight_version", {"new_version": _CHANGING})
        yield
        # Loading leaves the old weights' keys and values in the cache.
        if not (self._send("/reset_prefix_cache", {}) or {}).get("success"):
            raise RunError(f"the vLLM server at {self.url} could not empty its prefix cache")
        self._send("/update_weight_version", {"new_version": tag})
        self.resume()

    def load(self, folder: Path) -> None:
        """Have the server read its weights from a folder."""
        try:
            self._send("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})
        except Refused as error:
            raise RunError(f"{error}; restart it, on the run's model and where it can read {folder}") from error

    def world_size(self) -> int:
        """Count the server's workers, over every kind of parallelism."""
        return int(self._send("/get_world_size", None)["world_size"])

    def join_group(self, init_info: Mapping[str, Any]) -> None:
        """Have the workers leave any earlier group, and join this one. It returns once every rank has."""
        self._end_abandoned_transfer()
        self._send("/shutdown_weight_transfer_engine", {})
        self._send("/init_weight_transfer_engine", {"init_info": init_info})

    def start_transfer(self) -> None:
        self._send("/start_weight_update", {})

    def receive(self, weights: Mapping[str, Tensor]) -> None:
        """Have the workers take tensors like these from the next broadcast. It returns once they have."""
        update_info = {
            "names": list(weights),
            "dtype_names": [str(weight.dtype).removeprefix("torch.") for weight in weights.values()],
            "shapes": [list(weight.shape) for weight in weights.values()],
        }
        self._send("/update_weights", {"update_info": update_info})

    def finish_transfer(self) -> None:
        self._send("/finish_weight_update", {})

    def _end_abandoned_transfer(self) -> None:
        """Finish a transfer that a run left half done. Until then, the server can neither sample nor start another."""
        if self.is_changing_weights():
            # It refuses if the run had stopped before or after the transfer itself.
            with contextlib.suppress(Refused):
                self.finish_transfer()

    def _send(self, route: str, body: object) -> Any:
        data = None if body is None else json.dumps(body).encode()
        path, _, query = route.partition("?")
        try:
            request = build_request(self.url, path, query, data)
            # A user and password in the URL have the same header. A redirect drops either.
            if self.key and not request.has_header("Authorization"):
                request.add_unredirected_header("Authorization", f"Bearer {self.key}")
            with _DIRECT.open(request, timeout=self.seconds) as response:
                return json.loads(response.read() or "null")
        except urllib.error.HTTPError as error:
            raise self._refusal(route, error) from None
        except (OSError, HTTPException, ValueError) as error:
            raise RunError(f"{route} at {self.url} failed: {first_line(error)}") from error

    def _refusal(self, route: str, error: urllib.error.HTTPError) -> RunError:
        if error.code == HTTPStatus.UNAUTHORIZED:
            problem = "refuses the API key in" if self.key else "needs an API key; put it in"
            return Unauthorized(
                f"{self.section}.key_variable: {self.url} {problem} the environment variable {self.key_variable}"
            )
        answer = error.read().decode(errors="replace")
        # An answer may quote the request, and an actor's process has no list of secrets.
        if self.key:
            answer = answer.replace(self.key, HIDDEN)
        return Refused(f"{route} at {self.url} failed: {first_line(error)} {answer[:_QUOTED_CHARACTERS]}".strip())


def clients_for(config: VllmConfig, seconds: float, section: str = VllmClient.section) -> list[VllmClient]:
    """Return a client for each server, with the key from this process's environment."""
    register_variable(config.key_variable)
    key = os.environ.get(config.key_variable, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{section}.key_variable: the key must be printable ASCII, to go in a header")
    return [VllmClient(url, seconds, key, config.key_variable, section) for url in config.urls]
