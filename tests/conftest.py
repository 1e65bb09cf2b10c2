import os

import pytest
import torch

from ninefold.rl.rollout.cluster import Cluster, RayConfig
from support import command

# No test downloads a model.
os.environ["HF_HUB_OFFLINE"] = "1"


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    return request.param


@pytest.fixture(scope="session")
def ray_instance():
    """One private Ray for every test that samples in this process."""
    with Cluster(RayConfig()) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def smoke(tmp_path_factory):
    """A finished `smoke` run, and what it printed. Tests that would change it work on a copy."""
    home = tmp_path_factory.mktemp("smoke")
    done = command("run", "experiment=smoke", "run_dir=run", cwd=home)
    assert done.returncode == 0, done.stderr
    return home / "run", done
