"""From a config to a model that answers."""

import importlib.util
from pathlib import Path
from typing import Any

from ninefold.core.disk import digest_files
from ninefold.core.errors import InputError, ServiceLost
from ninefold.rl.inference.clients.local import LocalClient
from ninefold.rl.inference.clients.types import ClientConfig, LLMClient


def connect(config: ClientConfig, prefix: str, device: str = "auto") -> LLMClient:
    """Raises InputError with the key at fault, which starts with `prefix`."""
    if not config.model:
        raise InputError(f"{prefix}model: name a folder, a hub model, or the model at {prefix}url")
    if config.url is None:
        try:
            return LocalClient(config, device)
        except InputError as error:
            raise InputError(f"{prefix}{error}") from error
    if not config.url.startswith(("http://", "https://")):
        raise InputError(f"{prefix}url: must start with http:// or https://")
    if not importlib.util.find_spec("openai"):
        raise InputError(f"{prefix}url: needs OpenAI's client; install it with `pip install '.[endpoint]'`")
    from ninefold.rl.inference.clients.endpoint import EndpointClient

    chat = EndpointClient(config)
    try:
        chat.check()
    except ServiceLost as error:
        raise InputError(f"{prefix}url: {error}") from error
    return chat


def identity(config: ClientConfig) -> list[Any]:
    """What a model's replies depend on. An endpoint may move without redoing any work."""
    folder = Path(config.model) if config.model and not config.url else None
    parts = [digest_files(folder.iterdir()) if folder and folder.is_dir() else config.model, config.max_context]
    return parts if config.thinking_tokens == ClientConfig.thinking_tokens else [*parts, config.thinking_tokens]
