"""Routes are arrays in memory, and lists in files."""

import json

import numpy as np
import pytest

from ninefold.harnesses.tokens.routes import as_routes
from ninefold.harnesses.tokens.segments import Segment
from ninefold.rl.rollout.types import Rollout
from support.episodes import make_rollout

EXPERTS = [[0, 300], [7, 2]]


def routed_rollout(experts):
    rollout = make_rollout()
    rollout.segments = [Segment([1, 2, 3], [0, 0, 2], [-1.0], [1], as_routes(experts)), Segment([1], [0])]
    return rollout


def test_routes_are_stored_as_lists_and_read_back_as_compact_arrays():
    rollout = routed_rollout(EXPERTS)
    trajectory = json.loads(json.dumps(rollout.to_dict()))
    outcome = json.loads(json.dumps(rollout.outcome()))
    for saved in (trajectory, outcome):
        assert [segment["routes"] for segment in saved["segments"]] == [EXPERTS, []]
    for read in (Rollout.from_dict(trajectory), make_rollout().with_outcome(outcome)):
        assert read == rollout
        assert read.training_samples()[0].routes.dtype == np.int16


def test_rollouts_that_differ_only_in_their_routes_are_unequal():
    assert routed_rollout(EXPERTS) != routed_rollout([[0, 300], [7, 3]])
    assert routed_rollout(EXPERTS) != routed_rollout([])


def test_stored_routes_of_the_wrong_shape_are_refused():
    saved = routed_rollout(EXPERTS).to_dict()
    saved["segments"][0]["routes"] = [1, 2]
    with pytest.raises(ValueError, match="a list of experts for each token"):
        Rollout.from_dict(saved)
