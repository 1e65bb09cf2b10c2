"""Llama, and the models that use its architecture, such as SmolLM2."""

from ninefold.rl.models.families.base import DENSE_MLP, ModelFamily
from ninefold.rl.models.forward.decoder import Decoder

LLAMA = ModelFamily("llama", Decoder, packed_modules=DENSE_MLP)
