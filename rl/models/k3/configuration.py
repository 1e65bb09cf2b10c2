"""The config of `k3_mini`."""

from typing import Any, ClassVar

from transformers import PreTrainedConfig

KDA = "linear_attention"
MLA = "full_attention"
_FIRST_RELEASE = {"q_lora_rank": None, "qk_rope_head_dim": 0, "residual_mixes": 1}
"""The shape of a model that was saved before its config had these keys."""


class K3MiniConfig(PreTrainedConfig):
    """The model's sizes. The defaults are Kimi K3's."""

    model_type = "k3_mini"
    # Every head has one width. These are `kimi_linear`'s names, so that one reader serves both.
    attribute_map: ClassVar[dict[str, str]] = {
        **dict.fromkeys(("linear_head_dim", "qk_nope_head_dim", "v_head_dim"), "head_dim"),
        "linear_num_heads": "num_attention_heads",
    }

    vocab_size: int = 163_840
    hidden_size: int = 7168
    num_hidden_layers: int = 93
    layers_per_block: int = 12
    num_attention_heads: int = 96
    head_dim: int = 128
    num_experts: int = 896
    num_experts_per_tok: int = 16
    num_shared_experts: int = 2
    moe_latent_size: int = 3584
    moe_intermediate_size: int = 3072
    kv_lora_rank: int = 512
    q_lora_rank: int | None = 1536
    """With None, MLA's queries come from one full-rank projection."""
    qk_rope_head_dim: int = 64
    """MLA's extra query and key channels. All heads share the key's, and despite the name none is rotated."""
    residual_mixes: int = 2
    """In each layer. With 1, the MLP reads what attention read plus its output, and no mix has a norm gain."""
    intermediate_size: int = 33_792
    linear_conv_kernel_dim: int = 4
    max_position_embeddings: int = 1 << 20
    rms_norm_eps: float = 1e-5
    initializer_range: float = 0.02
    tie_word_embeddings: bool = False
    use_cache: bool = True
    eos_token_id: int | list[int] | None = None
    vision: dict[str, int] | None = None
    """The fields of `MoonViTSizes`. With None, the model reads only text."""
    image_token_id: int | None = None

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **options: Any) -> Any:
        """Read a saved config."""
        return super().from_dict(_FIRST_RELEASE | config_dict, **options)

    @property
    def layer_types(self) -> list[str]:
        """Every fourth layer and the last are MLA, and the others KDA."""
        count = self.num_hidden_layers
        return [MLA if number % 4 == 0 or number == count else KDA for number in range(1, count + 1)]
