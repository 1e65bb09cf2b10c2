"""How the driver tells ranks at work from ranks that are stuck."""

import time

import pytest
import torch
from torch import distributed

from ninefold.core.cluster import Resources
from ninefold.core.errors import RunError
from ninefold.rl.training.learners.base import LearnerConfig
from ninefold.rl.training.learners.sharded import LearnerGroup

LIMIT = 5


@pytest.fixture
def on_ranks(long_trial, ray_instance):
    """Calls a function on the first rank while the second waits for it in a collective."""
    group = LearnerGroup(LearnerConfig(ranks=2), ray_instance, Resources(name="rank"), "cpu", 600)
    group.start()
    # Only now, so that the imports are not timed.
    group._seconds = LIMIT

    def on_ranks(work):
        def then_meet(_):
            if distributed.get_rank() == 0:
                work()
            distributed.barrier()
            return "met"

        return group.call("__ray_call__", then_meet)

    yield on_ranks
    group.shutdown()


def test_long_work_outlasts_the_time_limit_and_a_hang_does_not(on_ranks):
    def learn():
        network = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(8)))
        end = time.monotonic() + 3 * LIMIT
        while time.monotonic() < end:
            network(torch.ones(64, 256)).sum().backward()

    assert on_ranks(learn) == ["met", "met"]
    with pytest.raises(RunError, match=r"a rank of the learner was lost: it made no progress within rollout\.timeout"):
        on_ranks(lambda: time.sleep(600))


def test_waiting_for_a_download_is_progress(on_ranks, tmp_path):
    def download():
        from concurrent.futures import ThreadPoolExecutor

        def write():
            with (tmp_path / "weights").open("wb", buffering=0) as file:
                for _ in range(3 * LIMIT * 5):
                    file.write(bytes(2**20))
                    time.sleep(0.2)

        ThreadPoolExecutor(1).submit(write).result()

    assert on_ranks(download) == ["met", "met"]


def test_a_rank_that_runs_out_of_gpu_memory_stops_the_run_while_the_others_wait_for_it(on_ranks):
    def allocate():
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 9.00 GiB.")

    with pytest.raises(RunError, match=r"^rank-0 ran out of GPU memory .*learner\.recompute"):
        on_ranks(allocate)
