"""Stand-ins for Ray's actors, which do their work in the test's own process."""

import copy
from types import SimpleNamespace

import torch

from ninefold.core.cluster import Cluster
from ninefold.rl.rollout.actor_pool import ActorPool
from ninefold.rl.rollout.heartbeat import Heartbeat


def remote(method):
    return SimpleNamespace(remote=lambda *given: method(*copy.deepcopy(given)))


def run_actors_here(monkeypatch):
    def start(pool, spec, starts):
        worker = pool._spawn(0)
        worker.build(spec)
        actor = SimpleNamespace(run=remote(worker.run), demonstrate=remote(worker.demonstrate))
        results = [each(actor, Heartbeat()) for each in starts]
        return lambda: results

    # An actor sets this for its whole process, and sums then round differently.
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    monkeypatch.setattr(Cluster, "spawn", lambda _, kind, arguments, *where: kind(*arguments))
    monkeypatch.setattr(ActorPool, "start", start)
    monkeypatch.setattr(Cluster, "share", lambda _, value: value)
