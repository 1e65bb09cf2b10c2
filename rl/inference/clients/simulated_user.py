"""A model that plays the user in an environment's conversation."""

import asyncio
import json
from collections.abc import Mapping, Sequence
from typing import Any

from ninefold.core import seeds
from ninefold.core.settings import check_bounds
from ninefold.core.user_code.calls import CallFailed
from ninefold.rl.inference.clients.connect import connect
from ninefold.rl.inference.clients.types import ChatRequest, ClientConfig, reply_text

_DONE = "[DONE]"
_ROLE = (
    "You play a person who is talking to an assistant. Write only that person's next message. "
    f"When the person has nothing more to say, write {_DONE} instead."
)
_BEGIN = "Begin the conversation."


class SimulatedUser:
    """A model in a folder, on the hub or at an OpenAI-compatible `url`, to call from `Env.user_turn`.

    With no `url`, each rollout actor loads its own copy, on its CPUs.
    """

    def __init__(
        self, model: str, url: str | None = None, *, temperature: float = 0.7, max_tokens: int = 256, **client: Any
    ) -> None:
        """`client` has any other keys that a judge is reached by, such as `key_variable`."""
        config = ClientConfig(model, url, **client)
        check_bounds(config, "SimulatedUser's ")
        self._client = connect(config, "SimulatedUser's ", "cpu")
        self._temperature = temperature
        self._max_tokens = max_tokens

    def respond(self, instructions: str, conversation: Sequence[Mapping[str, str]]) -> str | None:
        """Return the user's next message, or None once the user is done. A failed request crashes the episode.

        `instructions` say who the user is, and `conversation` is `state["conversation"]`. The sampling seed comes
        from those two, so a pause changes nothing.
        """
        # The roles are reversed: the model's own turns are the user's messages.
        turns = ((_BEGIN,), *((message["content"],) for message in conversation))
        seed = seeds.derive(instructions, json.dumps(list(conversation)))
        request = ChatRequest(f"{_ROLE}\n\n{instructions}", turns, self._max_tokens, self._temperature, seed)
        (reply,) = self._client.answer([request])
        if reply is None:
            raise CallFailed("the simulated user's model gave no reply: it refused, or ran out of context or tokens")
        text = reply_text(reply)
        return text if text and _DONE not in text else None

    async def respond_async(self, instructions: str, conversation: Sequence[Mapping[str, str]]) -> str | None:
        """`respond` for an `async def user_turn`, under which many episodes wait for the model at once."""
        return await asyncio.to_thread(self.respond, instructions, conversation)
