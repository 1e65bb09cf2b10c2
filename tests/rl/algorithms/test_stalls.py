import pytest

from ninefold.rl.algorithms.stalls import diagnose
from support.files import write_jsonl
from support.runs import smoke_plan

SOUND = {"cut_off": 0.1, "over_budget": 0.2, "unreadable": 0.1, "groups_all_equal": 0.4, "score": 0.5}


@pytest.mark.parametrize(
    ("steps", "words"),
    [
        ([{"cut_off": 0.95, "over_budget": 0.95, "unreadable": 0}] * 9, "domains.general.max_reply_tokens (now 32)"),
        ([{"over_budget": 0.95, "unreadable": 0}] * 9, "Raise domains.general.experts.low.tau"),
        ([{"crashed": 64, "episodes": 64}] * 9, "every episode crashed"),
        ([{"crashed": 50, "episodes": 64}] * 9, None),
        ([{"unreadable": 0.75}] * 9, "answer_format"),
        ([{"groups_all_equal": 1, "score": 0}] * 9, "easier tasks, with domains.general.levels"),
        ([{"groups_all_equal": 1, "score": 1}] * 9, "harder ones, with domains.general.levels"),
        ([{}] * 20 + [{"over_budget": 1, "unreadable": 0}] * 5, "by its last steps: most rollouts were over budget"),
        ([{}] * 20 + [{"groups_all_equal": 1, "score": 1}] * 5, None),
        ([{}] * 3 + [{"groups_all_equal": 1, "score": 0.55}] * 9, "always gives one reply, lower rl.optim.lr"),
        ([{}] * 30 + [{"groups_all_equal": 1, "score": 0.99}] * 970, None),
        ([{"unreadable": 0.8}] * 5 + [{}] * 20, None),
    ],
)
def test_a_stage_that_learnt_nothing_names_the_key(tmp_path, steps, words):
    write_jsonl(tmp_path / "metrics.jsonl", [*(SOUND | step for step in steps), {"held_out/general/score": 0}])
    found = diagnose(tmp_path, smoke_plan().domains["general"], "low")
    assert words in found if words else found is None
