from types import SimpleNamespace

import pytest
from openai.types.chat import ChatCompletionMessage

from benchmarks.served_scores import Outcome, compare, plan_of, play, play_cell
from ninefold.evaluation.evaluate import load_results
from ninefold.harnesses.loading import load_harness
from ninefold.rl.rollout.prompts import Prompt
from support.runs import smoke_plan


def scripted(*replies, tokens=3):
    """Return a server that gives these replies in turn, and the list of its requests."""
    requests = []

    def ask(messages, tools, effort):
        message = ChatCompletionMessage(role="assistant", **replies[len(requests) % len(replies)])
        requests.append((list(messages), tools, effort))
        usage = SimpleNamespace(prompt_tokens=20, completion_tokens=tokens)
        return SimpleNamespace(choices=[SimpleNamespace(message=message, finish_reason="stop")], usage=usage)

    return ask, requests


def first_task(domain):
    plan = smoke_plan()
    task = plan.prompts.tasks(domain, "held_out", 1)[0]
    prompt = Prompt((domain, "low"), task, load_harness("native", "harness")["terse"])
    return plan.prompts.rollout(prompt, 0, 0), plan.domains[domain].source.families[task.env], plan.base.renderer


def test_only_the_right_answer_within_the_cap_scores():
    for tokens, total in ((16, 1), (17, 0)):
        replies = [scripted({"content": f"Answer: {digit}"}, tokens=tokens)[0] for digit in range(10)]
        assert sum(play(*first_task("general"), ask).score for ask in replies) == total


def test_calls_are_run_and_their_results_go_back():
    call = {"id": "1", "type": "function", "function": {"name": "read", "arguments": '{"path": "nowhere"}'}}
    ask, requests = scripted({"tool_calls": [call]}, {"content": "Done."})
    outcome = play(*first_task("coding"), ask)
    assert (outcome.score, outcome.tokens) == (0, 6)
    messages, tools, effort = requests[1]
    assert [message["role"] for message in messages] == ["user", "assistant", "tool"]
    assert messages[2]["content"].startswith("Error: ")
    assert "read" in [tool["function"]["name"] for tool in tools]
    assert effort == "low"


def test_it_plays_the_tasks_of_the_export_rows(smoke):
    plan = plan_of(smoke[0])
    for result in load_results(next(smoke[0].glob("stages/eval-export-*"))):
        outcomes = play_cell(plan, (result.domain, result.effort), scripted({"content": "No."})[0], 1, 2)
        assert [outcome.task for outcome in outcomes] == [episode.key for episode in result.sampled]


def test_noise_comes_from_each_tasks_own_samples():
    outcomes = [Outcome("a", 1, 2), Outcome("a", 0, 4), Outcome("b", 1, 6), Outcome("b", 1, 8)]
    figures = compare(outcomes, {"domain": "d", "effort": "e", "score": 0.5, "output_tokens": 1})
    assert (figures["difference"], figures["served_tokens"], figures["noise"]) == pytest.approx((0.25, 5, 0.25))
