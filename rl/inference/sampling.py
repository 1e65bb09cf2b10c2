"""Drawing tokens, with noise that depends on nothing but a seed and a position."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

_BUCKET = 256


def sample(
    logprobs: Tensor, temperatures: Sequence[float], seeds: Sequence[int], positions: Sequence[int]
) -> tuple[list[int], list[float]]:
    """Draw a token for each row of [sequences, vocabulary]. Also returns their log-probabilities after temperature.

    A temperature of 0 is greedy.
    """
    if any(temperature not in (0, 1) for temperature in temperatures):
        divisors = logprobs.new_tensor([temperature or 1 for temperature in temperatures])
        # Normalising a row again would change its last bits, by what else is in the batch.
        logprobs = torch.where(divisors[:, None] == 1, logprobs, (logprobs / divisors[:, None]).log_softmax(-1))
    # A running sum is slow, so the draw picks a bucket of tokens first and then a token within it.
    buckets = nn.functional.pad(logprobs.exp(), (0, -logprobs.shape[1] % _BUCKET)).unflatten(1, (-1, _BUCKET))
    noise = _uniform(seeds, positions).to(logprobs.device)
    bucket = _draw(buckets.sum(-1), noise[0])
    within_bucket = buckets[torch.arange(len(bucket), device=bucket.device), bucket]
    tokens = bucket * _BUCKET + _draw(within_bucket, noise[1])
    if 0 in temperatures:
        tokens = torch.where(logprobs.new_tensor(temperatures) == 0, logprobs.argmax(-1), tokens)
    return tokens.tolist(), logprobs.gather(1, tokens[:, None]).squeeze(1).tolist()


def truncate(logprobs: Tensor, temperature: float, top_k: int, top_p: float) -> None:
    """Renormalise one row, in place, over the tokens that top-k and then top-p keep.

    As in transformers, top-p counts the probabilities after temperature. Tokens that tie with the last are kept too.
    """
    if not temperature:
        return
    candidates = logprobs.topk(top_k).values if 0 < top_k < len(logprobs) else logprobs
    lowest = candidates.min()
    if top_p < 1:
        shares = (candidates.double() / temperature).softmax(-1)
        # Sorting a whole vocabulary is slow. The tokens below this share hold less than 1 - top_p between them.
        likely = shares >= (1 - top_p) / len(shares) / 2
        best, order = candidates[likely].sort(descending=True)
        needed = int((shares[likely][order].cumsum(-1) < top_p).sum())
        lowest = best[min(needed, len(best) - 1)]
    logprobs.copy_(logprobs.masked_fill(logprobs < lowest, -torch.inf).log_softmax(-1))


def _draw(weights: Tensor, noise: Tensor) -> Tensor:
    cumulative = weights.cumsum(-1, dtype=torch.float64)
    return torch.searchsorted(cumulative, noise[:, None] * cumulative[:, -1:]).squeeze(1)


def _uniform(seeds: Sequence[int], positions: Sequence[int]) -> Tensor:
    """Return noise [2, sequences] in (0, 1], from SplitMix64."""
    counters = 2 * np.array(positions, dtype=np.uint64) + np.arange(2, dtype=np.uint64)[:, None]
    x = np.array(seeds, dtype=np.uint64) + counters * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
    return torch.from_numpy((((x ^ (x >> 31)) >> 11) + 1) / 2.0**53)
