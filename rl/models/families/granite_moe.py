"""GraniteMoE."""

from ninefold.rl.models.families.base import ModelFamily
from ninefold.rl.models.forward.decoder import Decoder

# Its export is not packed: transformers would skip the packed experts and leave them random.
GRANITE_MOE = ModelFamily("granitemoe", Decoder, router="block_sparse_moe.router")
