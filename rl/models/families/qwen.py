"""Qwen2, Qwen3 and Qwen3-MoE."""

from ninefold.rl.models.families.base import DENSE_MLP, ModelFamily
from ninefold.rl.models.forward.decoder import Decoder

QWEN2 = ModelFamily("qwen2", Decoder, packed_modules=DENSE_MLP)
QWEN3 = ModelFamily("qwen3", Decoder, packed_modules=DENSE_MLP)
QWEN3_MOE = ModelFamily(
    "qwen3_moe", Decoder, router="mlp.gate", packed_modules=r".*\.experts\.\d+\.(gate|up|down)_proj$"
)
