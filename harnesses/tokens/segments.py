"""The token sequences of an episode. A rewritten context, or a sub-agent's, is a new one."""

import enum
from dataclasses import dataclass, field


class Kind(enum.IntEnum):
    CONTEXT = 0
    """Not sampled here: the prompt, observations, the template's framing and turns copied from an earlier segment."""
    THINKING = 1
    ANSWER = 2
    CALL = 3
    BOUNDARY = 4
    """Sampled markers that open or close thinking, or end a turn."""


@dataclass
class Segment:
    """One unbroken context. It only ever grows."""

    tokens: list[int] = field(default_factory=list)
    kinds: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    """For each sampled token, as are `versions`."""
    versions: list[int] = field(default_factory=list)
    routes: list[list[int]] = field(default_factory=list)
    """With routing replay, the experts of each token that the engine has read."""

    def add(self, tokens: list[int], kind: Kind = Kind.CONTEXT) -> None:
        self.tokens += tokens
        self.kinds += [kind.value] * len(tokens)

    @property
    def sampled(self) -> list[int]:
        return [position for position, kind in enumerate(self.kinds) if kind]
