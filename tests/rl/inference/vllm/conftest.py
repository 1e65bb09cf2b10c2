import contextlib

import pytest
from fake_vllm import FakeVllm

from ninefold.rl.inference.vllm import transfer
from ninefold.rl.rollout.weight_sync import write_served
from support.models import make_policy
from support.runs import renderer


@pytest.fixture(scope="session")
def tiny_moe(tmp_path_factory):
    """A folder to start a server on."""
    folder = tmp_path_factory.mktemp("vllm") / "base"
    write_served(folder, make_policy("qwen3_moe", renderer().vocabulary_size, precision="fp32"), renderer())
    return folder


@pytest.fixture
def start_fake(tiny_moe, monkeypatch):
    monkeypatch.setattr(transfer, "_groups", {})
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    with contextlib.ExitStack() as stack:

        def start(folder=tiny_moe, workers=1):
            server = stack.enter_context(FakeVllm(folder, workers))
            stack.callback(server.shutdown)
            return server

        yield start


@pytest.fixture
def fake(start_fake):
    return start_fake()
