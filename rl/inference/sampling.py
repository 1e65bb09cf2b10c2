"""Drawing tokens, with noise that depends on nothing but a seed and a position."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ninefold.rl.inference.device_memory import upload

_BUCKET = 256


class Truncation(NamedTuple):
    """One row's top-k and top-p."""

    temperature: float
    """Above 0."""
    top_k: int
    top_p: float


def sample(
    logprobs: Tensor, temperatures: Sequence[float], seeds: Sequence[int], positions: Sequence[int]
) -> tuple[list[int], list[float]]:
    """Draw a token for each row of [sequences, vocabulary]. Also returns their log-probabilities after temperature.

    A temperature of 0 is greedy. On a GPU, fetching the result is the only time that the host waits.
    """
    device = logprobs.device
    settings = [*_uniform(seeds, positions), temperatures, [temperature or 1 for temperature in temperatures]]
    bucket_noise, token_noise, temperature, divisor = upload(np.array(settings, dtype=np.float64), device).unbind()
    if not set(temperatures) <= {0, 1}:
        divisor = divisor[:, None].to(logprobs.dtype)
        # Normalising a row again would change its last bits, by what else is in the batch.
        logprobs = torch.where(divisor == 1, logprobs, (logprobs / divisor).log_softmax(-1))
    # A running sum is slow, so the draw picks a bucket of tokens first and then a token within it.
    probabilities = logprobs.exp()
    if logprobs.shape[1] % _BUCKET:
        probabilities = nn.functional.pad(probabilities, (0, -logprobs.shape[1] % _BUCKET))
    buckets = probabilities.unflatten(1, (-1, _BUCKET))
    bucket = _draw(buckets.sum(-1), bucket_noise)
    within_bucket = buckets[torch.arange(len(seeds), device=device), bucket]
    tokens = bucket * _BUCKET + _draw(within_bucket, token_noise)
    if 0 in temperatures:
        tokens = torch.where(temperature == 0, logprobs.argmax(-1), tokens)
    token_logprobs = logprobs.gather(1, tokens[:, None]).squeeze(1)
    drawn, drawn_logprobs = torch.stack([tokens.double(), token_logprobs.double()]).tolist()
    return list(map(int, drawn)), drawn_logprobs


def restrict(logprobs: Tensor, allowed: Mapping[int, list[int]]) -> None:
    """Renormalise some rows, in place, each over its allowed tokens."""
    if logprobs.is_cpu:
        for row, tokens in allowed.items():
            kept = logprobs[row, tokens].log_softmax(-1)
            logprobs[row] = -torch.inf
            logprobs[row, tokens] = kept
        return
    vocabulary = logprobs.shape[1]
    places = [index * vocabulary + token for index, tokens in enumerate(allowed.values()) for token in tokens]
    rows, kept = upload(np.array([*allowed, *places]), logprobs.device).split([len(allowed), len(places)])
    penalties = logprobs.new_full((len(allowed), vocabulary), -torch.inf)
    penalties.view(-1).index_fill_(0, kept, 0)
    logprobs.index_copy_(0, rows, (logprobs.index_select(0, rows) + penalties).log_softmax(-1))


def truncate(logprobs: Tensor, truncations: Mapping[int, Truncation]) -> None:
    """Renormalise some rows, in place, each over the tokens that its top-k and then its top-p keep.

    As in transformers, top-p counts the probabilities after temperature. Tokens that tie with the last are kept too.
    """
    if logprobs.is_cpu:
        for row, truncation in truncations.items():
            _truncate_row(logprobs[row], *truncation)
    else:
        _truncate_together(logprobs, truncations)


def _truncate_together(logprobs: Tensor, truncations: Mapping[int, Truncation]) -> None:
    """The form for a GPU, where sorting is cheap and a shape that depends on the data would make the host wait."""
    vocabulary = logprobs.shape[1]
    temperatures, top_ks, top_ps = np.array(list(truncations.values()), dtype=np.float64).T
    top_ks = np.where(top_ks > 0, np.minimum(top_ks, vocabulary), vocabulary)
    # Rounding could take a running sum to 1 before the last token.
    top_ps = np.where(top_ps < 1, top_ps, np.inf)
    settings = upload(np.array([list(truncations), temperatures, top_ks, top_ps]), logprobs.device)
    rows, temperature, top_k, top_p = settings[..., None].unbind()
    rows = rows[:, 0].long()
    chosen = logprobs.index_select(0, rows)
    best = chosen.topk(int(top_ks.max())).values
    beyond_top_k = torch.arange(best.shape[1], device=best.device) >= top_k
    shares = (best.double() / temperature).masked_fill(beyond_top_k, -torch.inf).softmax(-1)
    needed = (shares.cumsum(-1) < top_p).sum(-1, keepdim=True)
    lowest = best.gather(1, needed.minimum(top_k.long() - 1))
    logprobs.index_copy_(0, rows, chosen.masked_fill(chosen < lowest, -torch.inf).log_softmax(-1))


def _truncate_row(logprobs: Tensor, temperature: float, top_k: int, top_p: float) -> None:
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


def _uniform(seeds: Sequence[int], positions: Sequence[int]) -> NDArray[np.float64]:
    """Return noise [2, sequences] in (0, 1], from SplitMix64."""
    counters = 2 * np.array(positions, dtype=np.uint64) + np.arange(2, dtype=np.uint64)[:, None]
    x = np.array(seeds, dtype=np.uint64) + counters * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
    return (((x ^ (x >> 31)) >> 11) + 1) / 2.0**53
