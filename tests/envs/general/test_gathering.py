import random
import re

import pytest

from ninefold.envs.general import gathering
from ninefold.envs.general.research import Research, ResearchConfig
from support.runs import ONE_CELL
from support.tasks import solved


def long_task(words, level, seed):
    return Research(ResearchConfig(words)).generate(random.Random(seed), level)


@pytest.mark.parametrize(("words", "level"), [(200, 1), (200, 8), (1000, 3), (16_000, 5)])
def test_removing_any_one_fact_leaves_no_answer(words, level):
    for seed in range(10):
        task = long_task(words, level, seed)
        chain = gathering.follow(task.prompt)
        assert (len(set(chain)), chain[-1]) == (level + 1, task.data["answer"])
        for name, fact in zip(chain, gathering.working(chain).splitlines(), strict=False):
            without = task.prompt.replace(fact, "")
            assert gathering.follow(without) is None
            assert f"of {name} is" not in without


@pytest.mark.parametrize(("words", "hops"), [(200, 8), (200, 2), (1000, 3)])
def test_a_missing_mentor_cannot_be_found_by_elimination(words, hops):
    rng = random.Random(0)
    right = 0
    for _ in range(400):
        text, (chain,) = gathering.gathering(rng, words, hops)
        rest = text.replace(gathering.working(chain[-2:]), "")
        candidates = [name for name in re.findall(r"of (\w+) is", rest) if name not in chain[:-1]]
        nobodys_mentors = [name for name in candidates if f"is {name}." not in rest]
        right += rng.choice(nobodys_mentors or candidates) == chain[-1]
    # Chance is one in 25, at most.
    assert right / 400 < 0.07


def test_the_facts_lie_all_over_a_text_of_the_length_asked_for_and_in_any_order():
    orders = set()
    for seed in range(40):
        text, (chain,) = gathering.gathering(random.Random(seed), 4000, 4)
        assert len(text.split()) == pytest.approx(4000, rel=0.01)
        quarters = [
            4 * len(text[: text.index(fact)].split()) // len(text.split())
            for fact in gathering.working(chain).splitlines()
        ]
        assert sorted(quarters) == [0, 1, 2, 3]
        orders.add(tuple(quarters))
    assert len(orders) > 12


def test_the_long_prompt_form_has_no_tools_and_is_graded():
    family = Research(ResearchConfig(500))
    task = long_task(500, 3, 0)
    env = solved(task, families={"research": family})
    assert not env.tools
    assert family.verify(task, env.snapshot()).score == 1
    assert family.verify(task, {"reply": f"Answer: {gathering.follow(task.prompt)[-2]}"}).score == 0


def test_a_prompt_that_is_longer_than_the_context_is_refused_before_training(ninefold):
    words = ["experiment=smoke", *ONE_CELL, "domains.general.env=research", "research.prompt_words=2000"]
    status, _, errors = ninefold("check", *words)
    assert (status, "max_context" in errors) == (2, True)
