"""`ninefold check` and `ninefold run`, on hardware that is found or described."""

from pathlib import Path

import pytest

import ninefold as api
from ninefold.core.errors import InputError
from ninefold.rl.models.storage import base
from support.files import write_jsonl
from support.memory import real_config
from support.pretrained import pretrained

H100 = ["hardware.gpus=1", "hardware.gpu_gb=80"]


@pytest.fixture
def words(tmp_path):
    """A run of plain RL on a small model."""
    rows = [{"question": f"What is {n} + 1?", "answer": n + 1} for n in range(30)]
    tasks = write_jsonl(tmp_path / "q.jsonl", rows)
    return ["experiment=rl", pretrained(tmp_path / "model"), f"data.general={tasks}", f"run_dir={tmp_path / 'run'}"]


def test_described_machines_need_no_weights_gpu_ray_or_server(ninefold, words, tmp_path, monkeypatch):
    folder = tmp_path / "model"
    (folder / "model.safetensors").unlink()
    real_config("Qwen/Qwen3-4B").save_pretrained(folder)
    asked = []

    def snapshot_download(name, revision, allow_patterns):
        asked.extend(allow_patterns)
        return folder

    monkeypatch.setattr(base, "snapshot_download", snapshot_download)
    cluster = ["hardware.nodes=2", "hardware.gpus=4", "hardware.gpu_gb=80", "learner.ranks=8", "ray.address=auto"]
    servers = ["rollout.vllm.urls=[http://127.0.0.1:1]", "lora.rank=8", "device=cuda"]
    status, output, errors = ninefold("check", *words, "model=some/model", *cluster, *servers)
    assert status == 0, errors
    assert "(qwen3; cuda, bf16," in output
    assert "GPUs 0-3 of nodes 0-1: peak" in output
    assert "*.json" in asked and "*.safetensors" not in asked


def test_check_prints_this_machines_plan(ninefold, words):
    status, output, _ = ninefold("check", *words, "device=cpu", "hardware.host_gb=7")
    assert status == 0
    assert " GB of 7.00" in output.partition("\nmemory:\n  host: peak ")[2]


@pytest.mark.parametrize("command", ["run", "eval"])
def test_what_cannot_fit_is_refused_before_anything_starts(ninefold, words, command):
    status, _, errors = ninefold(command, *words, "hardware.host_gb=0.1")
    assert (status, "error: model: host needs" in errors) == (2, True)
    assert not list(Path("run").glob("stages/*-*"))


@pytest.mark.parametrize(
    ("command", "keys", "message"),
    [
        (api.run, H100, "hardware.gpus: describes machines for `ninefold check` alone"),
        (api.check, ["hardware.gpus=8"], "hardware.gpu_gb: is needed"),
        (api.check, ["hardware.nodes=2"], "hardware.gpus: is needed"),
        (api.check, [*H100, "hardware.nodes=0"], "hardware.nodes: must be at least 1"),
        (api.check, [*H100, "learner.ranks=2"], "learner.ranks: 2 do not fit"),
    ],
)
def test_a_bad_description_names_its_key(command, keys, message):
    with pytest.raises(InputError, match=message):
        command("experiment=smoke", *keys)


def test_a_model_that_the_driver_queries_is_planned_for(ninefold, words, tmp_path):
    teacher = tmp_path / "teacher"
    pretrained(teacher)
    real_config("Qwen/Qwen3-4B").save_pretrained(teacher)
    status, output, errors = ninefold("check", *words, *H100, f"teacher.model={teacher}", "stages=[sft,experts]")
    assert status == 0, errors
    (row,) = [line for line in output.splitlines() if "judge and teacher.model" in line]
    # 4.02 billion weights, and four contexts of 4,096 tokens at 147,456 bytes each.
    assert row.split()[-1] == "10.46"
