"""What is refused, or warned of, before a run."""

import importlib.util
import pickle
from dataclasses import replace
from types import SimpleNamespace

import pytest

from ninefold.core.errors import InputError, RunError
from ninefold.core.redaction import redacted
from ninefold.rl.inference.vllm.checks import can_broadcast, check_servers
from ninefold.rl.inference.vllm.client import VllmConfig, clients_for
from ninefold.rl.models.policy import PolicySpec
from ninefold.rl.rollout.weight_sync import BroadcastWeightSync, DiskWeightSync, vllm_weight_sync
from support.runs import renderer

KEY = "sk-7c01d9f4e2"
NCCL = {"weight_transfer_config": {"backend": "nccl"}, "device_config": {"device": "cuda"}}


def check(server, key_variable="VLLM_API_KEY", **changes):
    spec = replace(PolicySpec(None, renderer().vocabulary_size, True), **changes)
    check_servers(VllmConfig([server.url], key_variable), spec, 256)


@pytest.mark.parametrize(
    ("setting", "advice"), [("dev_mode", "VLLM_SERVER_DEV_MODE"), ("processed", "--logprobs-mode")]
)
def test_a_server_that_was_started_wrongly_is_refused(fake, setting, advice):
    setattr(fake, setting, False)
    with pytest.raises(InputError, match=advice):
        check(fake)


def test_a_server_with_another_vocabulary_or_its_own_quantisation_is_refused(fake):
    with pytest.raises(InputError, match="has more tokens than the tokenizer"):
        check(fake, vocabulary_size=32)
    with pytest.raises(InputError, match=r"out-of-vocab.*save_base"):
        check(fake, vocabulary_size=10**6)
    fake.settings["model_config"]["quantization"] = "fp8"
    with pytest.raises(InputError, match="quantises by fp8"):
        check(fake)


def test_a_server_that_rounds_otherwise_is_warned_of(fake, caplog):
    check(fake)
    assert not caplog.messages
    fake.settings["cache_config"]["cache_dtype"] = "fp8"
    check(fake, precision="bf16")
    assert "runs in float32 and the learner in bfloat16" in caplog.text
    assert "KV cache to fp8" in caplog.text
    fake.settings = None
    check(fake)
    assert "are not checked" in caplog.text


def test_a_missing_or_wrong_key_names_its_variable(fake, monkeypatch):
    fake.key = KEY
    with pytest.raises(InputError, match=r"^rollout.vllm.key_variable: .* needs an API key; .* variable HANDLE$"):
        check(fake, "HANDLE")
    monkeypatch.setenv("HANDLE", "another")
    with pytest.raises(InputError, match=r"refuses the API key in the environment variable HANDLE$"):
        check(fake, "HANDLE")
    monkeypatch.setenv("HANDLE", "two\nlines")
    with pytest.raises(InputError, match="printable ASCII"):
        check(fake, "HANDLE")
    monkeypatch.setenv("HANDLE", f"{KEY}\n")
    check(fake, "HANDLE")
    assert redacted(f"it is {KEY}") == "it is ${oc.env:HANDLE}"


def test_the_key_goes_with_a_client_and_into_no_error(fake, monkeypatch):
    fake.key = KEY
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    sent = pickle.dumps(clients_for(VllmConfig([fake.url]), 60))
    monkeypatch.delenv("VLLM_API_KEY")
    (client,) = pickle.loads(sent)
    assert len(client.complete([5], 2, 1.0)["token_ids"]) == 2
    fake.dev_mode = False
    with pytest.raises(RunError, match="Bearer <secret>") as caught:
        client.pause()
    assert KEY not in f"{caught.value} {client}"


@pytest.mark.parametrize(
    ("device", "second", "kind"),
    [
        ("cuda", NCCL, BroadcastWeightSync),
        ("cpu", NCCL, DiskWeightSync),
        ("cuda", NCCL | {"weight_transfer_config": None}, DiskWeightSync),
        ("cuda", NCCL | {"weight_transfer_config": {"backend": "ipc"}}, DiskWeightSync),
        ("cuda", NCCL | {"device_config": {"device": "cpu"}}, DiskWeightSync),
    ],
    ids=["all can", "learner cannot", "not turned on", "another backend", "server cannot"],
)
def test_weights_are_broadcast_only_if_the_learner_and_every_server_can(start_fake, tmp_path, device, second, kind):
    fakes = [start_fake(), start_fake()]
    fakes[0].settings |= NCCL
    fakes[1].settings |= second
    servers = clients_for(VllmConfig([fake.url for fake in fakes]), 60)
    assert isinstance(vllm_weight_sync(servers, device, tmp_path, renderer()), kind)


@pytest.mark.skipif(importlib.util.find_spec("nccl") is not None, reason="nccl4py is installed")
def test_a_broadcast_without_its_library_says_what_to_install(fake):
    fake.settings |= NCCL
    with pytest.raises(InputError, match=r"\.\[nccl\]"):
        check(fake, device="cuda")


@pytest.mark.parametrize(("url", "expected"), [("http://127.0.0.1:8001", True), ("http://node2:8001", False)])
def test_ranks_on_loopback_broadcast_only_to_servers_there(url, expected):
    server = SimpleNamespace(url=url, settings=lambda: NCCL)
    assert can_broadcast([server], "cuda", on_loopback=True) is expected
    assert can_broadcast([server], "cuda")
