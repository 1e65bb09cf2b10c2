import copy
import json

import pytest

from ninefold.envs.catalog import FAMILIES
from ninefold.envs.general.reasoning import Reasoning
from ninefold.envs.task_files import task_from_row
from ninefold.harnesses.messages import CALL, END_CALL, END_THINK, THINK
from ninefold.harnesses.tokens.renderer import Renderer
from ninefold.harnesses.tokens.segments import TokenKind
from ninefold.rl.algorithms.rewards import reward
from ninefold.rl.rollout.types import Rollout, Stop
from ninefold.rl.rollout.worker import run_episodes
from support.episodes import ScriptedEngine, after_steps, demonstration, make_rollout, solution
from support.runs import renderer
from support.tasks import EMBEDDED, make_task, require

SEVEN = task_from_row({"question": "What is 3 + 4?", "answer": "7"})
RUN = (CALL, '{"name": "run"}', END_CALL)
CHATML = (
    "{% for m in messages %}<|{{ m['role'] }}|>"
    "{{ m['content'].split('</think>')[-1] }}<|end|>{{ '\\n' }}{% endfor %}<|assistant|>"
)


def templated(template):
    tokenizer = copy.deepcopy(renderer().tokenizer)
    tokenizer.chat_template = template
    return Renderer(tokenizer)


def played(rollout, script, own_renderer=None, families=FAMILIES):
    own_renderer = own_renderer or renderer()
    run_episodes([rollout], ScriptedEngine(script, stop_ids=own_renderer.stop_ids), families, own_renderer)
    return rollout


def trained(rollout):
    return [row.tokens[position] for row in rollout.training_samples() for position in row.trained]


def thought(count):
    return renderer().turn((THINK, "1" * count, END_THINK, "7"))


def test_sampled_ids_are_trained_as_they_were_sampled():
    letters = [renderer().turn((letter,))[0] for letter in "Done."]
    assert len(renderer().turn(("Done.",))) < len(letters)
    script = [*letters, *renderer().turn(RUN), *renderer().turn(("Done.",))]
    assert trained(played(make_rollout(make_task("repair")), script)) == script


def test_the_templates_newline_follows_a_turn_once_and_is_not_trained():
    own = templated(CHATML)
    (segment,) = played(make_rollout(make_task("repair")), own.turn(RUN) + own.turn(("Done.",)), own).segments
    end = segment.sampled[len(own.turn(RUN)) - 1]
    assert own.text(segment.tokens[end:]).startswith("<|end|>\n<|user|><tool_response>")
    assert segment.kinds[end : end + 2] == [TokenKind.BOUNDARY, TokenKind.CONTEXT]


def test_thinking_stays_in_context_even_if_the_template_would_drop_it():
    own = templated(CHATML)
    script = own.turn((THINK, "hmm", END_THINK, *RUN)) + own.turn(("Done.",))
    (row,) = played(make_rollout(make_task("repair")), script, own).training_samples()
    assert "<think>hmm</think><tool_call>" in own.text(row.tokens[: row.trained[-1]])


def test_thinking_that_the_prompt_opened_counts():
    own = templated(CHATML + "<think>")
    script = renderer().turn(("1", END_THINK, "7"))
    rollout = played(make_rollout(SEVEN, counts="thinking"), script, own)
    assert (rollout.spent, rollout.score) == (1, 1)
    assert own.turn((THINK, "1", END_THINK, "7")) == script


def test_any_stop_id_finishes_a_turn():
    other = renderer().tokenizer.convert_tokens_to_ids("<|user|>")
    rollout = played(make_rollout(SEVEN), [renderer().turn(("7",))[0], other], Renderer(renderer().tokenizer, [other]))
    assert (rollout.stop, rollout.score) == (Stop.FINISHED, 1)


@pytest.mark.parametrize(("thinks", "spent", "expected"), [(4, 4, 1), (5, 5, -1), (50, 5, -1)])
def test_sampling_stops_one_token_past_the_budget(thinks, spent, expected):
    rollout = played(make_rollout(SEVEN, counts="thinking", budget=4), thought(thinks))
    assert (rollout.spent, reward(rollout)) == (spent, expected)


@pytest.mark.parametrize(("slack", "expected"), [(0, 1), (-1, -1)])
def test_an_agents_budget_counts_every_sampled_token_and_no_observation(slack, expected):
    task = make_task("relay")
    tokens, script = demonstration(task)[0].tokens, solution(task)
    rollout = played(make_rollout(task, budget=len(script) + slack), script)
    assert (rollout.segments[0].tokens, rollout.score, reward(rollout)) == (tokens, 1, expected)


def test_reasoning_cannot_move_into_the_reply():
    script = renderer().turn(("1" * 20 + "\nAnswer: 7",))
    rollout = played(make_rollout(SEVEN, counts="thinking", budget=0, max_reply_tokens=8), script)
    assert (rollout.stop, reward(rollout)) == (Stop.CAP, -1)


@pytest.mark.parametrize("pause", [7, 10])
def test_the_cap_runs_on_across_a_pause_and_the_verifier_is_asked_once(pause):
    asked = []

    class Counting(Reasoning):
        def verify(self, task, snapshot):
            asked.append(task)
            return super().verify(task, snapshot)

    rollout, engine = make_rollout(max_tokens=10), ScriptedEngine(thought(50))
    run_episodes([rollout], engine, {"reasoning": Counting()}, renderer(), after_steps(pause))
    assert rollout.sampled == pause
    run_episodes([rollout], engine, {"reasoning": Counting()}, renderer())
    assert (rollout.sampled, rollout.stop, len(asked)) == (10, Stop.CAP, 1)


@pytest.mark.parametrize("env", [*EMBEDDED, "function"])
def test_a_rollout_can_pass_through_json_at_every_token(env):
    task = make_task(env, level=3)
    script = solution(task)
    rollout, engine = make_rollout(task), ScriptedEngine(script)
    while rollout.stop is None:
        run_episodes([rollout], engine, FAMILIES, renderer(), after_steps(1))
        rollout = Rollout.from_dict(json.loads(json.dumps(rollout.to_dict())))
    assert rollout == played(make_rollout(task), script)
    assert rollout.score == 1


def test_a_rollout_with_a_shell_can_pass_through_json_between_its_calls():
    require("repository")
    rollout = make_rollout(task := make_task("repository"), max_tokens=5000, max_context=8000)
    (segment,) = demonstration(task, window=8000)
    engine, pauses = ScriptedEngine([segment.tokens[position] for position in segment.sampled]), 0
    while rollout.stop is None:
        run_episodes([rollout], engine, FAMILIES, renderer(), after_steps(20))
        rollout, pauses = Rollout.from_dict(json.loads(json.dumps(rollout.to_dict()))), pauses + 1
    assert (rollout.segments[0].tokens, rollout.score) == (segment.tokens, 1)
    assert pauses > 4


def test_a_built_in_verifier_that_raises_scores_0():
    class Broken(Reasoning):
        def verify(self, task, snapshot):
            raise OSError("too odd")

    rollout = played(make_rollout(), thought(1), families={"reasoning": Broken()})
    assert (rollout.stop, rollout.score, rollout.crashed) == (Stop.FINISHED, 0, True)
    assert "OSError: too odd (test_episode.py, line" in rollout.crash


def test_a_trajectory_from_a_later_format_is_refused():
    with pytest.raises(ValueError, match="format 2"):
        Rollout.from_dict(make_rollout().to_dict() | {"format": 2})
