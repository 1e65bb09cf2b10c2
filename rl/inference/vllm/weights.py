"""A policy's working copy in the form that vLLM loads: as a checkpoint has it, with no padding in the vocabulary."""

import copy
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from ninefold.rl.models.families.registry import family_of
from ninefold.rl.models.policy import Policy, meta_model, saved_tensors

_LAYER = re.compile(r".*?\.\d+\.")


def served_model(policy: Policy) -> tuple[Any, dict[str, Tensor]]:
    """Return the config and the weights to serve. Rows beyond the tokenizer's are cut, since vLLM would sample them."""
    config = copy.deepcopy(policy.spec.config)
    config.vocab_size = policy.spec.vocabulary_size
    # vLLM reads this key. Its logits would otherwise be in bf16, whose step at 16 is an eighth.
    config.head_dtype = "float32"
    weights = dict(policy.parameters)
    # On a CPU, vLLM keeps a packed copy of a tied LM head, and does not renew it with the embeddings.
    # It cannot run every architecture untied, but it can these.
    if family_of(config).decoder and "lm_head.weight" not in weights:
        config.tie_word_embeddings = False
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    shapes = {name: weight.shape for name, weight in saved_tensors(meta_model(config)).items()}
    return config, {name: weight[: shapes[name][0]] for name, weight in weights.items()}


def served_chunks(policy: Policy, most_bytes: int) -> Iterator[dict[str, Tensor]]:
    """Yield the tensors that a saved checkpoint would have, in chunks. Only a lone tensor may pass `most_bytes`."""
    chunk: dict[str, Tensor] = {}
    size = 0
    for name, weight in _checkpoint_tensors(policy):
        if chunk and size + weight.nbytes > most_bytes:
            yield chunk
            chunk = {}
            size = 0
        chunk[name] = weight
        size += weight.nbytes
    yield chunk


def _checkpoint_tensors(policy: Policy) -> Iterator[tuple[str, Tensor]]:
    """Splitting fused experts copies them, so it is done a layer at a time."""
    config, weights = served_model(policy)
    model = meta_model(config)
    layers: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, weight in weights.items():
        layer = _LAYER.match(name)
        layers[layer[0] if layer else ""][name] = weight.detach()
    for tensors in layers.values():
        yield from revert_weight_conversion(model, tensors).items()
