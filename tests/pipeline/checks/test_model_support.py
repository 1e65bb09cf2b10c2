import pytest

from ninefold.core.errors import InputError
from ninefold.pipeline.checks.model_support import within_cache
from ninefold.pipeline.config import Config
from ninefold.rl.models.policy import PolicySpec
from ninefold.rl.rollout.worker import RolloutConfig
from support.models import model_config


def tier_with_cache(family, megabytes):
    config = Config(max_context=256, rollout=RolloutConfig(cache_megabytes=megabytes))
    return within_cache(config, PolicySpec(model_config(family), 32, False)).tier


def test_a_cache_too_small_for_one_context_sends_the_general_tier_to_the_plain_path():
    assert [tier_with_cache("mistral", megabytes) for megabytes in (8, 0.01)] == ["general", "plain"]
    with pytest.raises(InputError, match=r"rollout\.cache_megabytes: holds"):
        tier_with_cache("llama", 0.01)
