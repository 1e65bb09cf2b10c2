import pytest

from ninefold.errors import RunError
from ninefold.rl.cluster import Claim
from ninefold.rl.rollout.crew import Crew


@pytest.fixture
def work(ray_instance):
    class Hand:
        def build(self, spec):
            self.spec = spec

        def run(self, number, mark, fate):
            import os
            import time

            if fate and not (mark and mark.exists()):
                mark and mark.touch()
                os._exit(1) if fate == "dies" else time.sleep(600)
            return self.spec, number

    def work(fates, mark, seconds=60):
        crew = Crew(ray_instance, lambda _: ray_instance.spawn(Hand, (), Claim()), 1, seconds, 1)
        jobs = [lambda actor, n=n, fate=fate: actor.run.remote(n, mark, fate) for n, fate in enumerate(fates)]
        try:
            return crew.work("built", jobs)
        finally:
            crew.dismiss()

    return work


@pytest.mark.parametrize(("fate", "seconds"), [("dies", 60), ("hangs", 6)])
def test_a_lost_actor_is_replaced_and_its_work_sent_again(work, tmp_path, fate, seconds):
    assert work([None, fate, None], tmp_path / "struck", seconds) == [("built", 0), ("built", 1), ("built", 2)]
    assert (tmp_path / "struck").exists()


def test_work_that_kills_every_actor_stops_the_run(work):
    with pytest.raises(RunError, match="2 rollout actors were lost in a row"):
        work(["dies"], None)
