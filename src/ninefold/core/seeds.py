"""Random streams named by their purpose, so that changing one stage never shifts another's draws."""

import hashlib
import random


def derive(*labels: object) -> int:
    """Return a 63-bit seed for these labels. It is the same in every process."""
    digest = hashlib.blake2b(repr(labels).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def stream(*labels: object) -> random.Random:
    """Return a random number generator that is seeded by these labels."""
    return random.Random(derive(*labels))
