"""An episode's token sequences. It starts with one, and each rewritten context or sub-agent adds another."""

import enum
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ninefold.data.pictures.text import pictures_in
from ninefold.harnesses.tokens.picture_tokens import PictureToken, picture_spans
from ninefold.harnesses.tokens.routes import Routes, as_routes, equal_with_routes


class TokenKind(enum.IntEnum):
    """What a token is part of. Every kind but CONTEXT is the policy's own, and is trained on."""

    CONTEXT = 0
    """Not sampled here: the prompt, observations, the template's framing and turns copied from an earlier segment."""
    THINKING = 1
    ANSWER = 2
    CALL = 3
    BOUNDARY = 4
    """Sampled markers that open or close thinking, or end a turn."""


@dataclass
class Segment:
    """One unbroken context as token ids, which is one sequence to train on. It only ever grows."""

    tokens: list[int] = field(default_factory=list)
    kinds: list[int] = field(default_factory=list)
    """Each token's kind. Where it is not 0, the loss mask is 1."""
    logprobs: list[float] = field(default_factory=list)
    """The engine's log-probability of each sampled token."""
    versions: list[int] = field(default_factory=list)
    """The version of the weights that sampled each of those tokens."""
    routes: Routes = field(default_factory=as_routes)
    """With routing replay, the MoE experts chosen for each token that the engine has read."""

    __eq__ = equal_with_routes

    def to_dict(self) -> dict[str, Any]:
        """Return it as JSON-ready data, with lists of its own.

        A picture's tokens are -1, and `pictures` has each span's reference, start, first row and length.
        """
        fields = {name: list(value) for name, value in vars(self).items() if name != "routes"}
        for picture, start, rows in picture_spans(self.tokens):
            fields["tokens"][start : start + len(rows)] = [-1] * len(rows)
            fields.setdefault("pictures", []).append([repr(picture), start, rows.start, len(rows)])
        return fields | {"routes": self.routes.tolist()}

    def restore_pictures(self, spans: Iterable[Sequence[Any]]) -> None:
        """Put back the tokens that `to_dict` listed under `pictures`. The file's pictures must have been loaded."""
        for reference, start, first_row, length in spans:
            pictures = pictures_in(reference)
            if not pictures:
                raise ValueError(f"the trajectory shows {reference}, which is not stored with it")
            self.tokens[start : start + length] = [PictureToken(pictures[0], first_row + row) for row in range(length)]

    def add(self, tokens: list[int], kind: TokenKind = TokenKind.CONTEXT) -> None:
        """Append tokens that no engine sampled, and so have no log-probabilities."""
        self.tokens += tokens
        self.kinds += [kind.value] * len(tokens)

    @property
    def sampled(self) -> list[int]:
        """The positions of the tokens to train on."""
        return [position for position, kind in enumerate(self.kinds) if kind]
