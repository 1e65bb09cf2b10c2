"""`ninefold chat`: talk to a model in the terminal."""

import asyncio
import contextlib
import importlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from ninefold.cli.launch import launch
from ninefold.cli.printing import escape_controls
from ninefold.core.errors import InputError
from ninefold.harnesses.messages import Message
from ninefold.rl.inference.server.loading import ServedModelConfig
from ninefold.rl.inference.server.served_model import ServedModel
from ninefold.rl.inference.server.types import RequestError, ServerRequest

_COMMANDS = "/effort NAME sets the effort, /clear forgets the conversation, and /exit or Ctrl-D ends it."
_DIM = "\x1b[2m{}\x1b[0m"


@dataclass
class ChatConfig(ServedModelConfig):
    """The keys of `ninefold chat`."""

    system: str | None = None
    """The system prompt. With null, the chat template's own."""
    seed: int | None = None
    """The random seed. With null, each reply draws its own."""


def main(words: list[str]) -> None:
    """Run the command."""
    launch("plain", ChatConfig, _chat, words)


def _chat(config: ChatConfig) -> None:
    with contextlib.closing(ServedModel(config)) as model:
        _note(model.describe())
        conversation = _Conversation(model, config)
        for line in _lines():
            try:
                conversation.handle(line)
            except RequestError as error:
                _note(f"{error}. /clear starts afresh." if error.code == "context_length_exceeded" else str(error))
                if not sys.stdin.isatty():
                    sys.exit(1)
            except KeyboardInterrupt:
                if not sys.stdin.isatty():
                    raise
                _note("\nStopped. That message and its reply are forgotten.")


def _lines() -> Iterator[str]:
    """Yield what the user types, or each line of a pipe."""
    is_typed = sys.stdin.isatty()
    if is_typed:
        _note(_COMMANDS)
        # Importing it gives `input` line editing and a history.
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")
    prompt = "> " if is_typed and sys.stdout.isatty() else ""
    while True:
        try:
            line = input(prompt)
        except UnicodeDecodeError as error:
            raise InputError(f"the input is not {error.encoding} text") from None
        except EOFError:
            if prompt:
                print()
            return
        if line.strip() == "/exit":
            return
        if line.strip():
            yield _encodable(line)


class _Conversation:
    """The messages so far. Replies go to standard output, and thinking and notes to standard error."""

    def __init__(self, model: ServedModel, config: ChatConfig) -> None:
        self._model = model
        self._seed = config.seed
        self._effort = config.effort
        self._opening = (Message("system", _encodable(config.system)),) if config.system else ()
        self._messages: tuple[Message, ...] = self._opening

    def handle(self, line: str) -> None:
        """Carry out a command, or else print the model's reply."""
        match line.split():
            case ["/clear"]:
                self._messages = self._opening
            case ["/effort", effort]:
                self._model.check_effort(effort)
                self._effort = effort
            case ["/effort" | "/help", *_]:
                _note(_COMMANDS)
            case _:
                messages = (*self._messages, Message("user", line))
                self._messages = (*messages, asyncio.run(self._print_reply(messages)))

    async def _print_reply(self, messages: tuple[Message, ...]) -> Message:
        request = ServerRequest(messages, effort=self._effort, seed=self._seed, stream=True)
        shown = Message("assistant")
        async with contextlib.aclosing(self._model.generate(request)) as replies:
            async for reply in replies:
                message = reply.message
                thinking = escape_controls((message.thinking or "")[len(shown.thinking or "") :])
                if thinking:
                    print(
                        _DIM.format(thinking) if sys.stderr.isatty() else thinking, end="", file=sys.stderr, flush=True
                    )
                if message.thinking and not shown.text and (message.text or reply.finish):
                    print(file=sys.stderr)
                print(escape_controls(message.text[len(shown.text) :]), end="", flush=True)
                shown = message
        print(flush=True)
        if reply.finish == "length":
            _note(f"The reply was cut off after {reply.sampled_tokens} tokens.")
        return shown


def _encodable(text: str) -> str:
    """Python keeps a byte that is not UTF-8 as half of a surrogate pair, which no tokenizer takes."""
    return text.encode(errors="replace").decode()


def _note(text: str) -> None:
    print(escape_controls(text), file=sys.stderr)
