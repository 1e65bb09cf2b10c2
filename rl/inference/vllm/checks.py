"""Checking before a run that each vLLM server samples as the learner scores, and how it can take weights."""

import importlib.util
import logging
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

from ninefold.core.cluster import is_loopback
from ninefold.core.errors import InputError, RunError, first_line
from ninefold.rl.inference.vllm.client import Refused, Unauthorized, VllmClient, VllmConfig, clients_for
from ninefold.rl.models.hardware import PRECISIONS
from ninefold.rl.models.policy import PolicySpec

_SECONDS_TO_CHECK = 120.0
_SERVE_THE_BASE = "serve the folder that `ninefold check save_base=DIR` writes"
_log = logging.getLogger(__name__)


def check_servers(config: VllmConfig, spec: PolicySpec, max_context: int, on_loopback: bool = False) -> None:
    """Raise InputError for a server that was not started as training needs, and log how weights will reach them.

    `on_loopback` is as `can_broadcast` takes it.
    """
    if not config.urls:
        return
    servers = clients_for(config, _SECONDS_TO_CHECK)
    for server in servers:
        if not server.url.startswith(("http://", "https://")):
            raise InputError(f"rollout.vllm.urls: {server.url} must start with http:// or https://")
        _check_routes(server, spec.vocabulary_size, max_context)
        _check_numerics(server, spec.precision)
    if not can_broadcast(servers, spec.device, on_loopback):
        _log.info("Weights reach vLLM through the run folder, which the servers must be able to read.")
    elif importlib.util.find_spec("nccl"):
        _log.info("Weights reach vLLM by NCCL broadcast.")
    else:
        raise InputError(
            "rollout.vllm.urls: the servers take weights by NCCL, which needs nccl4py; install it with "
            "`pip install '.[nccl]'`, or start them without --weight-transfer-config"
        )


def can_broadcast(servers: Sequence[VllmClient], device: str, on_loopback: bool = False) -> bool:
    """Whether the learner is on a GPU, and so is every server, with its NCCL weight transfer turned on.

    Ranks that are `on_loopback` keep NCCL there, so they reach only servers at a loopback address.
    """
    if on_loopback and not all(is_loopback(urlsplit(server.url).netloc.rpartition("@")[2]) for server in servers):
        return False
    return device == "cuda" and all(_takes_nccl(_settings(server)) for server in servers)


def _takes_nccl(settings: dict[str, Any]) -> bool:
    backend = (settings.get("weight_transfer_config") or {}).get("backend")
    device = str(settings.get("device_config", {}).get("device"))
    return backend == "nccl" and device.startswith("cuda")


def _settings(server: VllmClient) -> dict[str, Any]:
    """Return none where the server cannot list them. That route runs pip, which its environment may lack."""
    try:
        return server.settings()
    except Refused:
        return {}


def _check_routes(server: VllmClient, vocabulary_size: int, max_context: int) -> None:
    advice = "is it running?"
    try:
        length = server.model_card["max_model_len"]
        advice = "it must be vLLM 0.32 or later, started with VLLM_SERVER_DEV_MODE=1"
        if server.is_changing_weights():
            # It may be a live run that is changing them, so the server is left as it is.
            _log.warning("%s is taking new weights, or was left so. Its sampling is not checked.", server.url)
            return
        server.resume()
        advice = _SERVE_THE_BASE
        logprob = _forced_logprob(server, vocabulary_size - 1)
        has_more_tokens = _can_sample(server, vocabulary_size)
    except Unauthorized as error:
        raise InputError(str(error)) from error
    except (RunError, LookupError, TypeError) as error:
        raise InputError(f"rollout.vllm.urls: {first_line(error)}; {advice}") from error
    if length < max_context:
        raise InputError(f"max_context: the vLLM server at {server.url} takes {length} tokens")
    if abs(logprob) > 0.01:
        raise InputError(f"rollout.vllm.urls: start {server.url} with --logprobs-mode processed_logprobs")
    if has_more_tokens:
        raise InputError(f"rollout.vllm.urls: {server.url} has more tokens than the tokenizer; {_SERVE_THE_BASE}")


def _forced_logprob(server: VllmClient, token: int) -> float:
    """Force a token by a bias. Whatever the weights, its log-probability is 0 if it is the sampler's own."""
    choice = server.complete([0], 1, 1.0, logit_bias={token: 100})
    return float(choice["logprobs"]["token_logprobs"][0])


def _can_sample(server: VllmClient, token: int) -> bool:
    """vLLM refuses a bias on a token that its LM head lacks."""
    try:
        _forced_logprob(server, token)
    except Refused:
        return False
    return True


def _check_numerics(server: VllmClient, precision: str) -> None:
    """Refuse a server that quantises the weights again, and warn of one that rounds otherwise than the learner."""
    settings = _settings(server)
    if not settings:
        _log.warning("%s does not list its settings, so its dtype and quantisation are not checked.", server.url)
        return
    model = settings["model_config"]
    if model["quantization"]:
        raise InputError(
            f"rollout.vllm.urls: {server.url} quantises by {model['quantization']}, and the learner does not; "
            f"{_SERVE_THE_BASE}, with no --quantization"
        )
    served = model["dtype"].removeprefix("torch.")
    learnt = str(PRECISIONS[precision]).removeprefix("torch.")
    if served != learnt:
        _log.warning(
            "%s runs in %s and the learner in %s, which widens engine_gap. Make its --dtype and `precision` agree.",
            server.url,
            served,
            learnt,
        )
    cache = settings["cache_config"]["cache_dtype"]
    if cache not in ("auto", served):
        _log.warning("%s rounds its KV cache to %s, which widens engine_gap.", server.url, cache)
