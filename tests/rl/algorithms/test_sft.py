"""The cold start's demonstrations, written by the driver or ahead of it by the actors."""

import itertools

import pytest

from ninefold.harnesses.demonstrations import Demonstrator
from ninefold.pipeline.checks.preflight import prepare
from ninefold.pipeline.workers import cluster_for, open_workers
from ninefold.rl.algorithms import sft
from ninefold.rl.algorithms.sft import PrefetchedSftData, SftData, demonstration_stream
from support.runs import compose, smoke_plan


def streams(plan):
    return [demonstration_stream(domain, plan.prompts, plan.base.renderer, 512, 8) for domain in plan.domains]


@pytest.fixture
def rollouts(local_actors):
    plan = smoke_plan()
    with open_workers(plan, cluster_for(plan)) as workers:
        workers.rollouts.update_weights(workers.backend.load(None, plan.spec).publish())
        yield workers.rollouts


def prefetched(rollouts, envs):
    own = streams(smoke_plan())
    return PrefetchedSftData(own, own, envs, rollouts, 512)


def steps(data, first=0):
    for step in itertools.count(first):
        state = data.state_dict()
        samples = data.take(step)
        with data.prefetching(step + 1):
            pass
        yield state, [(sample.tokens, sample.trained) for sample in samples]


def test_prefetching_changes_no_sample_and_no_checkpoint(rollouts):
    envs = {"reasoning", "relay", "repair"}
    expected = list(itertools.islice(steps(SftData(streams(smoke_plan()))), 8))
    assert list(itertools.islice(steps(prefetched(rollouts, envs)), 8)) == expected
    resumed = prefetched(rollouts, envs)
    resumed.load_state_dict(expected[5][0])
    assert list(itertools.islice(steps(resumed, 5), 3)) == expected[5:]


def test_only_the_given_environments_are_written_ahead_and_none_twice(rollouts, monkeypatch):
    data = prefetched(rollouts, {"reasoning"})
    written = []
    attempt = Demonstrator.attempt

    def recording(demonstrator, family, spec):
        written.append(family.name)
        return attempt(demonstrator, family, spec)

    monkeypatch.setattr(Demonstrator, "attempt", recording)
    with data.prefetching(0):
        pass
    assert written == ["reasoning"] * 24
    data.take(0)
    assert written.count("reasoning") == 24
    assert {"relay", "repair"} < set(written)


@pytest.mark.parametrize(("general", "sizes"), [(12, [12, 12, 14, 14]), (0, [2, 2, 2, 2])])
def test_a_delayed_domain_waits_unless_no_other_has_demonstrations(general, sizes):
    words = ["grid.domains=[general,agents]", "domains.agents.sft_delay=0.25", f"domains.general.sft_batch={general}"]
    data = SftData(streams(prepare(compose(*words))))
    assert [len(data.take(step)) for step in range(4)] == sizes


def test_a_demonstration_is_written_once_and_repeated_far_apart(monkeypatch):
    written = []
    write = Demonstrator.outcome
    monkeypatch.setattr(Demonstrator, "outcome", lambda *given: written.append(1) or write(*given))
    monkeypatch.setattr(sft, "_DRAFTS_BETWEEN_REPEATS", 20)
    plan = smoke_plan()

    def first(count, repeats):
        written.clear()
        stream = demonstration_stream("agents", plan.prompts, plan.base.renderer, 512, 8, repeats)
        return [tuple(episode[0].tokens) for episode in itertools.islice(stream.episodes, count)]

    fresh = first(60, 1)
    drafts_for_fresh = len(written)
    repeated = first(60, 2)
    distinct = list(dict.fromkeys(repeated))
    assert distinct == fresh[: len(distinct)]
    assert repeated[:8] == fresh[:8]
    assert max(map(repeated.count, distinct)) == 2
    assert len(written) < 0.8 * drafts_for_fresh
