import json
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from ninefold.harnesses.tokens.scratch_tokenizer import byte_renderer
from ninefold.rl.algorithms.losses import sft_loss
from ninefold.rl.models.storage.checkpoint import save_checkpoint
from ninefold.rl.training.learners.local import LocalBackend
from support import device_rank
from support.models import model_config, random_weights


def saved_gradient(folder):
    """After one step, momentum is a multiple of the gradient."""
    files = [load_file(path) for path in sorted(folder.iterdir())]
    keys = [key for key in files[0] if key.startswith(("momentum/", "exp_avg/"))]
    return {key: torch.cat([file[key] for file in files]) for key in keys}


@pytest.mark.parametrize("ranks", [1, 2])
def test_fsdp_and_the_exchange_of_experts_give_one_processs_gradient_in_bf16(request, device, ranks, tmp_path):
    if device == "cpu":
        request.getfixturevalue("long_trial")
    config = model_config("qwen3_moe")
    save_checkpoint(tmp_path / "base", config, random_weights(config), byte_renderer())
    for name in ("ranks", "alone"):
        (tmp_path / name).mkdir()
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-P", device_rank.__file__, tmp_path, device]
    started = [subprocess.Popen([*command, str(rank), str(ranks)], env=environment) for rank in range(ranks)]
    try:
        store, spec = device_rank.model_in(tmp_path / "base", device)
        alone = LocalBackend(store).learner(None, spec, device_rank.OPTIM, 1)
        loss = alone.step([sample for batch in device_rank.BATCHES for sample in batch], sft_loss)["loss"]
        alone.start_saving(tmp_path / "alone").result()
        assert [process.wait(180) for process in started] == [0] * ranks
    finally:
        for process in started:
            process.kill()

    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert metrics["loss"] == pytest.approx(loss, rel=1e-2)
    assert (metrics["expert_copies"] > 0) == (ranks > 1)
    found = saved_gradient(tmp_path / "ranks")
    for name, expected in saved_gradient(tmp_path / "alone").items():
        # A token that bf16 sends to another expert moves a gradient by several percent.
        assert (found[name] - expected).norm() < 0.2 * expected.norm(), name
