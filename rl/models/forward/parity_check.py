"""Decides whether a model can run on the general tier, by trying a shrunken copy of it against the plain path."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ninefold.core.errors import first_line
from ninefold.rl.models.families.layouts import GroupedQueryLayout, TokenShape
from ninefold.rl.models.families.registry import attention_layout
from ninefold.rl.models.forward.decoder import STATIC_ROPE_TYPES, head_dim
from ninefold.rl.models.forward.hf_model import HFModel
from ninefold.rl.models.forward.hf_tree_model import HFTreeModel, UnsupportedAttention
from ninefold.rl.models.packing import MicroBatch, TrainingSample, pack
from ninefold.rl.models.vision.encoder import PictureEncoder

_ATTENTION_LAYERS = ("full_attention", "sliding_attention")
_VOCABULARY = 64
_WINDOW = 5
"""Shorter than the test's samples, so that a window which the tree gets wrong shows."""
_SIZE_LIMITS = {
    "intermediate_size": 32,
    "ffn_hidden_size": 32,
    "ffn_dim": 32,
    "n_inner": 32,
    "num_experts": 16,
    "num_local_experts": 16,
    "n_routed_experts": 16,
    "num_experts_per_tok": 2,
    "moe_k": 2,
    "sliding_window": _WINDOW,
}
"""Limits for the settings whose names end this way."""
_MOST_PARAMETERS = 50_000_000
_TOLERANCE = 1e-3
_CPU = torch.device("cpu")
_verdicts: dict[str, str | None] = {}


def why_no_tree(config: Any) -> str | None:
    """Return why transformers' code for a model cannot run over a token tree, or None if it can."""
    try:
        return _ruled_out_by_config(config) or _verdict(config)
    except Exception as error:
        # An unknown model's config and code can fail in any way, and the plain path is always there.
        return f"a small copy of it failed on a token tree ({first_line(error)})"


def _verdict(config: Any) -> str | None:
    key = config.to_json_string()
    if key not in _verdicts:
        try:
            with torch.random.fork_rng(devices=[]), torch.no_grad():
                _verdicts[key] = _compare_with_plain(_shrunken(config))
        except UnsupportedAttention as error:
            _verdicts[key] = str(error)
    return _verdicts[key]


def _ruled_out_by_config(config: Any) -> str | None:
    """Find what the config gives away, some of which only a long context would show."""
    other_layers = sorted(set(getattr(config, "layer_types", None) or ()) - set(_ATTENTION_LAYERS))
    if other_layers:
        return f"it has layers of type {', '.join(other_layers)}"
    if not isinstance(attention_layout(config), GroupedQueryLayout):
        return "it has latent attention"
    rope = getattr(config, "rope_parameters", None) or {}
    # Some models have one set of parameters for each type of layer.
    for parameters in (rope, *rope.values()):
        if isinstance(parameters, dict) and parameters.get("rope_type", "default") not in STATIC_ROPE_TYPES:
            return f"its rotary embeddings ({parameters['rope_type']}) may depend on the sequence's length"
    return None


def _shrunken(config: Any) -> Any:
    """Return a narrow copy of a config. It keeps every layer, since layers may differ."""
    small = copy.deepcopy(config)
    real = GroupedQueryLayout(config).token_shapes()[0]
    kv_heads = min(real.heads, 2)
    small.num_attention_heads = kv_heads * min(config.num_attention_heads // real.heads, 2)
    small.hidden_size = small.num_attention_heads * min(head_dim(config), 32)
    small.vocab_size = _VOCABULARY
    limits = _SIZE_LIMITS | {"num_key_value_heads": kv_heads, "head_dim": 32}
    for name, value in vars(config).items():
        if name.endswith("_token_id") and value is not None:
            setattr(small, name, 0)
        for ending, limit in limits.items():
            if name.endswith(ending) and isinstance(value, int):
                setattr(small, name, min(value, limit))
    return small


def _compare_with_plain(config: Any) -> str | None:
    """Run a branching tree with random weights, and return how it differs from its samples run one by one."""
    # Only text is compared, so no tower is built.
    encoder = PictureEncoder(None, _CPU)
    weightless = HFModel(config, False, torch.float32, torch.device("meta"), encoder)
    if weightless.model.num_parameters() > _MOST_PARAMETERS:
        return "no small copy of it could be made to test"
    plain = HFModel(config, False, torch.float32, _CPU, encoder)
    general = HFTreeModel(config, False, torch.float32, _CPU, encoder)
    weights = _random_weights(plain.model)
    plain.bind(weights)
    general.bind(weights)

    batch = _branching_batch()
    tree = _RecordingTree(batch)
    with _IndexWatch(len(batch.tokens)) as watch:
        features, _ = general.run(tree, batch.predictors)
    if tree.shapes != attention_layout(config).token_shapes():
        return "its layers do not each call transformers' attention interface once, with the heads in its config"
    if tree.widest_window > _WINDOW:
        return "its attention window could not be made small enough to test"
    if watch.saw_indices:
        return "it uses a token's index in the batch, where a tree needs its position"
    expected = plain.features(batch)
    difference = (general.logits(features) - expected).abs().max()
    # Written so that a NaN fails.
    if not difference < _TOLERANCE * expected.std():
        return "a small copy of it gives other logits on a token tree"
    return None


def _random_weights(model: Any) -> dict[str, Tensor]:
    """Return weights under which every part counts. A model's own initialisation may switch parts off."""
    generator = torch.Generator().manual_seed(0)
    weights = {}
    for name, weight in model.state_dict().items():
        noise = torch.randn(weight.shape, generator=generator)
        if weight.ndim > 1:
            weights[name] = noise * weight.shape[-1] ** -0.5
        elif name.endswith("bias"):
            weights[name] = 0.1 * noise
        else:
            weights[name] = 1 + 0.1 * noise
    return weights


def _branching_batch() -> MicroBatch:
    """Return two prompts with three replies each. They make 56 nodes, which is no size of the shrunken model."""
    samples = []
    for first in (1, 30):
        prompt = list(range(first, first + 10))
        for reply in range(3):
            tokens = prompt + list(range(40 + reply, 54 + reply, 2))
            samples.append(TrainingSample(tokens, range(1, len(tokens))))
    (batch,) = pack(samples, 56, True, False, _CPU, None)
    return batch


class _RecordingTree:
    """A micro-batch that notes what each layer would put in a KV cache, and how far back it looks."""

    routes: Tensor | None = None

    def __init__(self, batch: MicroBatch) -> None:
        self.tokens = batch.tokens
        self.pictures = batch.pictures
        self.positions = batch.positions
        self.shapes: dict[int, TokenShape] = {}
        self.widest_window = 0
        self._batch = batch

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None = None
    ) -> Tensor:
        self.shapes[layer] = TokenShape(2, key.shape[1], key.shape[2])
        self.widest_window = max(self.widest_window, window or 0)
        return self._batch.attend(layer, query, key, value, scale, window)


class _IndexWatch(TorchFunctionMode):
    """Notices a model numbering its tokens itself. The effect may start only after thousands, as in Llama 4."""

    def __init__(self, nodes: int) -> None:
        super().__init__()
        self._nodes = nodes
        self.saw_indices = False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is torch.arange and len(result) == self._nodes:
            self.saw_indices = True
        return result
