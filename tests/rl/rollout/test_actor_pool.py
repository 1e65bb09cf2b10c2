import pytest

from ninefold.core.cluster import Resources
from ninefold.core.errors import RunError
from ninefold.rl.rollout.actor_pool import ActorPool
from ninefold.rl.rollout.heartbeat import Heartbeat


@pytest.fixture
def work(ray_instance):
    class Hand:
        def build(self, spec):
            self.spec = spec
            # So that the imports are not timed.
            self.kind = Heartbeat

        def run(self, number, mark, fate, heartbeat):
            import os
            import time

            from ninefold.core.user_code.calls import CallFailed

            if fate == "plods":
                mark.write_text(mark.read_text() + "again" if mark.exists() else "once")
                for _ in range(30):
                    time.sleep(0.2)
                    heartbeat.progress()
            elif fate == "dies in a step":
                try:
                    with heartbeat.step("the step"):
                        os._exit(1)
                except CallFailed:
                    return "failed", number
            elif fate == "fills its GPU":
                mark.write_text(mark.read_text() + "again" if mark.exists() else "once")
                raise RuntimeError("CUDA error: out of memory")
            elif fate and not (mark and mark.exists()):
                mark and mark.touch()
                os._exit(1) if fate == "dies" else time.sleep(600)
            return self.spec, number

    def work(fates, mark, seconds=60, retries=1):
        def start(number, fate):
            return lambda actor, heartbeat: actor.run.remote(number, mark, fate, heartbeat)

        pool = ActorPool(ray_instance, lambda _: ray_instance.spawn(Hand, (), Resources()), 1, seconds, retries)
        try:
            return pool.start("built", [start(number, fate) for number, fate in enumerate(fates)])()
        finally:
            pool.shutdown()

    return work


@pytest.mark.parametrize(("fate", "seconds"), [("dies", 60), ("hangs", 6)])
def test_a_lost_actor_is_replaced_and_its_work_sent_again(work, tmp_path, fate, seconds):
    assert work([None, fate, None], tmp_path / "struck", seconds) == [("built", 0), ("built", 1), ("built", 2)]
    assert (tmp_path / "struck").exists()


def test_an_actor_that_makes_progress_may_outlast_the_time_limit(work, tmp_path):
    assert work(["plods"], tmp_path / "begun", seconds=5, retries=9) == [("built", 0)]
    assert (tmp_path / "begun").read_text() == "once"


def test_a_step_that_keeps_killing_its_actor_fails_alone(work):
    assert work(["dies in a step", None], None, retries=2) == [("failed", 0), ("built", 1)]


def test_an_actor_that_runs_out_of_gpu_memory_is_not_replaced(work, tmp_path):
    with pytest.raises(RunError, match=r"^actor-0 ran out of GPU memory .*rollout\.cache_megabytes"):
        work(["fills its GPU"], tmp_path / "begun", retries=9)
    assert (tmp_path / "begun").read_text() == "once"


def test_work_that_kills_every_actor_stops_the_run(work):
    with pytest.raises(RunError, match="2 rollout actors were lost in a row"):
        work(["dies"], None)
