import sys

import torch

from ninefold.rl.inference.engine import GenerationRequest
from ninefold.rl.inference.engines import cache_size
from ninefold.rl.models import families
from ninefold.rl.models.families import registry
from ninefold.rl.models.packing import TrainingSample
from ninefold.rl.models.policy import PolicySpec
from ninefold.rl.models.storage.export import can_pack
from support.models import FUSED_SIZES, complete, make_engine, make_policy, model_config

NEW_FILE = """
from ninefold.rl.models.families.base import DENSE_MLP, ModelFamily
from ninefold.rl.models.forward.decoder import Decoder

GRANITE = ModelFamily("granite", Decoder, packed_modules=DENSE_MLP)
"""


def test_every_fused_family_has_a_tiny_model_in_the_tests():
    assert {name for name, family in registry.MODEL_FAMILIES.items() if family.decoder} == set(FUSED_SIZES)


def test_a_new_dense_family_takes_one_new_file(tmp_path, monkeypatch):
    assert make_policy("granite").spec.tier == "general"
    (tmp_path / "new_family.py").write_text(NEW_FILE)
    monkeypatch.setattr(families, "__path__", [*families.__path__, str(tmp_path)])
    monkeypatch.setattr(registry, "MODEL_FAMILIES", registry.discover())
    del sys.modules[f"{families.__name__}.new_family"]

    policy = make_policy("granite")
    assert policy.spec.tier == "fused"
    assert can_pack(policy.spec.config)
    prompt = list(range(10))
    (completion,) = complete(make_engine(policy), GenerationRequest(0, prompt, 5, 0, 1.0))
    sample = TrainingSample(prompt + completion.tokens, range(10, 15))
    (expected,) = make_policy("granite", fast_path=False).logprobs([sample], 1.0)
    assert torch.allclose(torch.tensor(completion.logprobs).double(), expected, atol=1e-5)


def test_a_cache_is_sized_from_its_familys_layout():
    # Two layers, each with a key and a value for two heads of 16, in fp32.
    assert cache_size(PolicySpec(model_config("llama"), 32, False), 1) == (2**20 // (2 * 2 * 2 * 16 * 4), 1)
    # One MLA layer with a latent of 32 + 8. One KDA layer with two heads of 16, and a convolution over 4 tokens.
    hybrid = cache_size(PolicySpec(model_config("kimi_linear"), 32, False), 1)
    assert hybrid == (2**19 // (40 * 4), 2**19 // ((2 * 16 * 16 + 3 * 3 * 32) * 4))
