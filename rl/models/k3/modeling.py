"""The layers put together, as transformers expects a causal language model."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, GenerationMixin, PreTrainedModel
from transformers import initialization as init
from transformers.modeling_outputs import CausalLMOutputWithPast

from .configuration import KDA, K3MiniConfig
from .kda import DeltaAttention, ForgetGate
from .latent_moe import Experts, LatentMoe
from .mla import LatentAttention
from .moonvit import Block, MoonViTSizes, PatchEmbedding, Projector, VisionTower
from .residuals import mix, through_blocks, with_written
from .routing import Router
from .situ import FeedForward


def _vector_if_mixed_twice(config: K3MiniConfig) -> nn.Parameter | None:
    return nn.Parameter(torch.empty(config.hidden_size)) if config.residual_mixes == 2 else None


class Layer(nn.Module):
    """Attention and a feed-forward block. It returns what it adds to the residual stream."""

    def __init__(self, config: K3MiniConfig, index: int) -> None:
        super().__init__()
        width = config.hidden_size
        self.index = index
        self.per_block = config.layers_per_block
        self.epsilon = config.rms_norm_eps
        self.residual_query = nn.Parameter(torch.empty(width))
        self.residual_gain = _vector_if_mixed_twice(config)
        self.mlp_residual_query = _vector_if_mixed_twice(config)
        self.mlp_residual_gain = _vector_if_mixed_twice(config)
        self.input_layernorm = nn.RMSNorm(width, self.epsilon)
        self.post_attention_layernorm = nn.RMSNorm(width, self.epsilon)
        attention = DeltaAttention if config.layer_types[index] == KDA else LatentAttention
        self.self_attn = attention(config, index)
        self.mlp = LatentMoe(config) if index else FeedForward(width, config.intermediate_size)

    def forward(self, sources: Tensor, attention_mask: Tensor | None, cache: Any) -> Tensor:
        x = mix(sources, self.residual_query, self.residual_gain, self.epsilon)
        attended = self.self_attn(self.input_layernorm(x), attention_mask, cache)
        if self.mlp_residual_query is None:
            x = x + attended
        else:
            sources = with_written(sources, attended, self.index, self.per_block)
            x = mix(sources, self.mlp_residual_query, self.mlp_residual_gain, self.epsilon)
        written: Tensor = attended + self.mlp(self.post_attention_layernorm(x))
        return written


class Stack(nn.Module):
    """The embeddings, the layers and the final norm."""

    def __init__(self, config: K3MiniConfig) -> None:
        super().__init__()
        self.per_block = config.layers_per_block
        self.epsilon = config.rms_norm_eps
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(Layer(config, index) for index in range(config.num_hidden_layers))
        self.residual_query = nn.Parameter(torch.empty(config.hidden_size))
        self.residual_gain = _vector_if_mixed_twice(config)
        self.norm = nn.RMSNorm(config.hidden_size, self.epsilon)

    def forward(self, embedded: Tensor, attention_mask: Tensor | None, cache: Any) -> Tensor:
        def run_layer(index: int, sources: Tensor) -> Any:
            return self.layers[index](sources, attention_mask, cache)

        sources = through_blocks(embedded, len(self.layers), self.per_block, run_layer)
        hidden: Tensor = self.norm(mix(sources, self.residual_query, self.residual_gain, self.epsilon))
        return hidden


class K3MiniForCausalLM(PreTrainedModel, GenerationMixin):
    """The whole model, with its LM head and any encoder of pictures."""

    config: K3MiniConfig
    base_model_prefix = "model"
    _is_stateful = True
    _no_split_modules = ["Layer"]  # noqa: RUF012
    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}  # noqa: RUF012

    def __init__(self, config: K3MiniConfig) -> None:
        super().__init__(config)
        self.model = Stack(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        if config.vision is not None:
            self.vision = VisionTower(MoonViTSizes(**config.vision), config.hidden_size)
        self.post_init()

    def get_input_embeddings(self) -> nn.Module:
        return self.model.embed_tokens

    def set_input_embeddings(self, value: Any) -> None:
        self.model.embed_tokens = value

    def embed(self, input_ids: Tensor, pixel_values: Tensor | None, image_grid_thw: Tensor | None) -> Tensor:
        """Return the tokens' embeddings, with the pictures' in place of the placeholders'."""
        embedded: Tensor = self.model.embed_tokens(input_ids)
        if pixel_values is None or image_grid_thw is None:
            return embedded
        rows = self.vision(pixel_values, image_grid_thw.tolist())
        places: Any = input_ids == self.config.image_token_id
        if places.sum() != len(rows):
            raise ValueError(f"the pictures have {len(rows)} tokens, and the text has {places.sum()} placeholders")
        return embedded.masked_scatter(places[..., None], rows.to(embedded))

    def generate(self, inputs: Any = None, *arguments: Any, **options: Any) -> Any:
        """Sample as any model does. Pictures are embedded first, since a flat list of patches cannot be repeated."""
        pictures = [options.pop(key, None) for key in ("pixel_values", "image_grid_thw")]
        if pictures[0] is not None:
            with torch.no_grad():
                options["inputs_embeds"] = self.embed(options.get("input_ids", inputs), *pictures)
        return super().generate(inputs, *arguments, **options)

    def forward(
        self,
        input_ids: Any = None,
        attention_mask: Tensor | None = None,
        cache: Any = None,
        labels: Tensor | None = None,
        use_cache: bool = False,
        logits_to_keep: int = 0,
        inputs_embeds: Tensor | None = None,
        pixel_values: Tensor | None = None,
        image_grid_thw: Tensor | None = None,
        **_: Any,
    ) -> CausalLMOutputWithPast:
        """Return the logits. Padding may be on either side, but not between tokens."""
        if use_cache and cache is None:
            cache = DynamicCache(config=self.config)
        if inputs_embeds is None:
            inputs_embeds = self.embed(input_ids, pixel_values, image_grid_thw)
        logits = self.lm_head(self.model(inputs_embeds, attention_mask, cache)[:, -logits_to_keep:])
        loss = None if labels is None else self.loss_function(logits, labels, self.config.vocab_size)
        return CausalLMOutputWithPast(loss=loss, logits=logits, cache=cache)

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, Router | Experts):
            for weight in module.parameters():
                init.normal_(weight, std=self.config.initializer_range)
        if isinstance(module, Router):
            init.zeros_(module.e_score_correction_bias)
        elif isinstance(module, Layer | Stack):
            for name, vector in module.named_parameters(recurse=False):
                init.constant_(vector, 1.0 if name.endswith("gain") else 0.0)
        elif isinstance(module, ForgetGate):
            init.zeros_(module.A_log)
            init.copy_(module.dt_bias, module.first_bias())
        elif isinstance(module, nn.Conv1d):
            init.uniform_(module.weight, -0.5, 0.5)
        elif isinstance(module, PatchEmbedding):
            init.normal_(module.positions)
        elif isinstance(module, Block | Projector):
            for linear in (module.fc0, module.fc1):
                init.trunc_normal_(linear.weight, std=(2 / linear.in_features) ** 0.5)
