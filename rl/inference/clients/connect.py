"""Making the client that a config describes."""

import importlib.util
from pathlib import Path
from typing import Any

from ninefold.core.disk import digest_files
from ninefold.core.errors import InputError, ServiceLost
from ninefold.rl.inference.clients.local import LocalClient
from ninefold.rl.inference.clients.types import ClientConfig, LLMClient


def connect(config: ClientConfig, prefix: str, device: str = "auto", *, offline: bool = False) -> LLMClient:
    """Return a client for a local model or an endpoint. An InputError names the key at fault, after `prefix`.

    An `offline` client is only for planning: no weights are downloaded, and no endpoint is tried.
    """
    if not config.model:
        raise InputError(f"{prefix}model: name a folder, a hub model, or the model at {prefix}url")
    if config.url is None:
        try:
            return LocalClient(config, device, weightless=offline)
        except InputError as error:
            raise InputError(f"{prefix}{error}") from error
    if not config.url.startswith(("http://", "https://")):
        raise InputError(f"{prefix}url: must start with http:// or https://")
    if not importlib.util.find_spec("openai"):
        raise InputError(f"{prefix}url: needs OpenAI's client; install it with `pip install '.[endpoint]'`")
    from ninefold.rl.inference.clients.endpoint import EndpointClient

    client = EndpointClient(config)
    if offline:
        return client
    try:
        client.check()
    except ServiceLost as error:
        raise InputError(f"{prefix}url: {error}") from error
    return client


def client_fingerprint(config: ClientConfig) -> list[Any]:
    """Return what a model's replies depend on, for a fingerprint. An endpoint may move without redoing any work."""
    model = config.model
    if model and not config.url and Path(model).is_dir():
        model = digest_files(Path(model).iterdir())
    parts: list[Any] = [model, config.max_context]
    if config.thinking_tokens != ClientConfig.thinking_tokens:
        parts.append(config.thinking_tokens)
    return parts
