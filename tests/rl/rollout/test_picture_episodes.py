"""Pictures through whole episodes: truncation, rewritten contexts, pauses, files and the gateway."""

import gc
import itertools
import json
import random
from dataclasses import replace

import pytest

from ninefold.core.background import in_background
from ninefold.data.pictures.storage import dumps_with_pictures, loads_with_pictures
from ninefold.data.pictures.text import Illustrated, illustrated
from ninefold.envs.general.visual import Visual, VisualConfig
from ninefold.envs.types import Call, Environment, Tool
from ninefold.harnesses.agent_loop import AgentLoop
from ninefold.harnesses.chat.template import TemplateError
from ninefold.harnesses.demonstrations import EXTRA_TOOLS, Demonstrator
from ninefold.harnesses.harness import ContextPolicy, Subagents, ToolStyle, Truncation
from ninefold.harnesses.messages import Message
from ninefold.harnesses.state import HarnessState
from ninefold.harnesses.tokens.picture_tokens import picture_spans, shown_pictures
from ninefold.harnesses.tokens.scratch_tokenizer import byte_renderer
from ninefold.harnesses.tokens.segments import TokenKind
from ninefold.harnesses.tools.tool_context import ToolContext
from ninefold.rl.inference.engine import Completion
from ninefold.rl.rollout.episode import Episode
from ninefold.rl.rollout.gateway.recorder import Recorder
from ninefold.rl.rollout.records import PICTURES, TRAJECTORIES, read_trajectories, record, write_trajectories
from ninefold.rl.rollout.types import Rollout, Stop
from ninefold.rl.training.checkpoints import CheckpointConfig, Checkpoints
from ninefold.rl.training.rollout_cache import RolloutCache
from support.episodes import HERMES, make_rollout
from support.models import complete, make_engine
from support.pictures import picture, picture_renderer, policy_of, seeing_k3

VISUAL = Visual(VisualConfig(56))
ROWS = 6
"""Of a picture from `Camera`."""


class Camera(Environment):
    """Each call gives a new picture, between two texts."""

    tools = (Tool("look", "Look."),)

    def __init__(self, words=10):
        self._seeds = itertools.count(1)
        self._words = words

    def call(self, call):
        return illustrated(["a" * self._words, picture(next(self._seeds), (84, 56)), "b" * self._words])


def looking(harness=HERMES, env=None, window=100_000, renderer=None):
    context = ToolContext(harness, env or Camera(), HarnessState(), window)
    loop = AgentLoop(context, renderer or picture_renderer(), "Go.", [])
    loop.begin("Look round.")
    return loop


def take_turn(loop, call="look", **arguments):
    is_summary = loop.agent.summarizing
    message = Message("assistant", "So far.") if is_summary else Message("assistant", calls=(Call(call, arguments),))
    loop.segment.add(loop.format.sft_turn([message])[1], TokenKind.ANSWER)
    loop.advance()


def assert_whole(segment):
    """Each frame of a picture has all of one picture's rows in it, and no row is anywhere else."""
    spans = list(picture_spans(segment.tokens))
    text = picture_renderer().text(segment.tokens)
    assert all(span.rows == range(ROWS) for span in spans)
    assert text.count("<|media_content|>[picture]<|media_end|>") == text.count("<|media_begin|>") == len(spans)
    assert "picture:" not in text


@pytest.mark.parametrize("keep", ["head", "head_and_tail", "spill"])
@pytest.mark.parametrize("words", [5, 30, 45, 500])
def test_truncation_cuts_text_and_never_a_picture(keep, words):
    loop = looking(replace(HERMES, truncation=Truncation(keep, 0.01)), Camera(words), window=2000)
    take_turn(loop)
    assert_whole(loop.segment)
    assert shown_pictures(loop.segment.tokens) == [picture(1, (84, 56))]
    assert loop.tool_context.state.cut_results == (2 * words > 80)


@pytest.mark.parametrize("call_format", ["hermes", "native"])
@pytest.mark.parametrize(
    "context",
    [
        ContextPolicy(clear_at=0.5, tail=0.15),
        ContextPolicy(compaction="user_summary", compact_at=0.8),
        ContextPolicy(compaction="head_summary_tail", compact_at=0.85, tail=0.2),
    ],
    ids=["clear", "summary", "head and tail"],
)
def test_a_rewritten_context_has_its_own_pictures_and_each_whole(context, call_format):
    for words in range(1, 200, 23):
        loop = looking(replace(HERMES, format=call_format, context=context), Camera(words), window=1500)
        for _ in range(24):
            take_turn(loop)
        assert len(loop.segments) > 1
        for segment in loop.segments:
            assert_whole(segment)
        assert picture(2, (84, 56)) not in shown_pictures(loop.segment.tokens)


def test_a_sub_agent_is_shown_the_tasks_pictures():
    context = ToolContext(replace(HERMES, subagents=Subagents(depth=1)), Camera(), HarnessState(), 10_000)
    loop = AgentLoop(context, picture_renderer(), "Go.", [])
    loop.begin(illustrated([picture(), "What is it?"]))
    take_turn(loop, "delegate", brief="Describe it.")
    assert [shown_pictures(segment.tokens) for segment in loop.segments] == [[picture()]] * 2


def test_no_demonstration_trains_on_a_picture_or_its_reference():
    harness = replace(HERMES, subagents=Subagents(depth=1), memory=0.05, tools=ToolStyle(todo=True))
    task = VISUAL.generate(random.Random(0), 3)
    for count in range(len(EXTRA_TOOLS)):
        demonstrator = Demonstrator(picture_renderer(), 5000)
        for segment in demonstrator.demonstrate(VISUAL, task, harness, "Go.", 1.0, EXTRA_TOOLS[: count + 1]):
            assert min(segment.tokens[position] for position in segment.sampled) >= 0
            assert "picture:" not in picture_renderer().text(segment.tokens)


def test_a_model_that_reads_no_pictures_gets_the_fallback_or_an_error():
    env = Camera()
    loop = looking(env=env, renderer=byte_renderer())
    with pytest.raises(TemplateError, match="reads only text"):
        take_turn(loop)
    env.call = lambda _: Illustrated(repr(picture()), [picture()], fallback="[not shown]")
    loop = looking(env=env, renderer=byte_renderer())
    take_turn(loop)
    assert "<tool_response>[not shown]<" in byte_renderer().text(loop.segment.tokens)


def test_a_picture_that_the_model_cannot_read_stops_the_run_and_is_no_zero():
    task = replace(VISUAL.generate(random.Random(0), 3), prompt="Crop.")
    episode = Episode(make_rollout(task), VISUAL, byte_renderer())
    call = Message("assistant", calls=(Call("crop", {"x": 25, "y": 25, "size": 4}),))
    _, turn = episode._agent_loop.format.sft_turn([call])
    with pytest.raises(TemplateError, match=r"vision\.enabled=true"):
        episode.accept(Completion(0, turn, [0.0] * len(turn), [1] * len(turn)))


def after_a_crop(**limits):
    """A rollout that has just been shown a crop."""
    renderer = picture_renderer()
    rollout = make_rollout(VISUAL.generate(random.Random(0), 3), **limits)
    episode = Episode(rollout, VISUAL, renderer)
    call = Message("assistant", calls=(Call("crop", {"x": 25, "y": 25, "size": 4}),))
    _, turn = episode._agent_loop.format.sft_turn([call])
    episode.accept(Completion(0, turn, [0.0] * len(turn), [1] * len(turn)))
    episode.close()
    return rollout


def go_on(rollout, tokens):
    episode = Episode(rollout, VISUAL, picture_renderer())
    engine = make_engine(policy_of(seeing_k3()))
    episode.accept(*complete(engine, replace(episode.request(0), max_tokens=tokens)))
    episode.close()
    return rollout


def test_a_paused_episode_resumes_exactly_from_its_file():
    def outcome(rollout):
        (segment,) = rollout.segments
        return list(map(int, segment.tokens)), segment.logprobs

    expected_tokens, expected_logprobs = outcome(go_on(after_a_crop(), 6))
    stored = dumps_with_pictures({"paused": [go_on(after_a_crop(), 2)]}, Rollout.to_dict)
    gc.collect()
    with pytest.raises(ValueError, match="not stored with it"):
        Rollout.from_dict(json.loads(stored)["paused"][0])
    state = loads_with_pictures(stored)
    rollout = Rollout.from_dict(state["paused"][0])
    del state
    gc.collect()
    assert len(rollout.task.pictures) == 1
    assert len(shown_pictures(rollout.segments[0].tokens)) == 2
    tokens, logprobs = outcome(go_on(rollout, 4))
    assert tokens == expected_tokens
    assert logprobs == pytest.approx(expected_logprobs, abs=1e-12)


def test_a_picture_that_overfills_the_context_is_never_read():
    length = len(after_a_crop().segments[0].tokens)
    rollout = after_a_crop(max_context=length - 7)
    assert rollout.stop is Stop.CAP
    (sample,) = rollout.training_samples()
    assert [span.rows for span in picture_spans(sample.inputs)] == [range(4)]


def test_trajectories_store_each_picture_once(tmp_path):
    write_trajectories(tmp_path, [after_a_crop() for _ in range(5)])
    gc.collect()
    assert len(json.loads((tmp_path / PICTURES).read_text())["pictures"]) == 2
    assert "iVBOR" not in (tmp_path / TRAJECTORIES).read_text()
    rollouts = read_trajectories(tmp_path)
    gc.collect()
    assert all(len(shown_pictures(rollout.segments[0].tokens)) == 2 for rollout in rollouts)
    assert rollouts == [after_a_crop()] * 5


def test_a_checkpoint_and_a_stored_batch_bring_their_pictures_back(tmp_path):
    with Checkpoints(CheckpointConfig(), tmp_path) as checkpoints:
        checkpoints.start_saving(1, {"paused": [after_a_crop()]}, lambda _: in_background(lambda: None))
    RolloutCache(tmp_path, 4, lambda _: [after_a_crop()]).generate([make_rollout()])
    gc.collect()
    begun = make_rollout(VISUAL.generate(random.Random(0), 3))
    (cached,) = RolloutCache(tmp_path, 4, lambda _: pytest.fail("it was sampled again")).generate([begun])
    assert len(shown_pictures(cached.segments[0].tokens)) == 2
    del begun, cached
    gc.collect()
    _, state = Checkpoints(CheckpointConfig(), tmp_path).latest()
    assert Rollout.from_dict(state["paused"][0]) == after_a_crop()


def test_a_record_for_people_names_each_picture_and_may_show_it():
    rollout = after_a_crop(max_tokens=1)
    fields = record(rollout, picture_renderer(), [0.0] * rollout.sampled, previews=True)
    assert fields["text"].count("[picture]") == len(fields["previews"]) == 2
    assert "".join(text for text, _ in fields["spans"]) == fields["text"]
    assert "previews" not in record(rollout, picture_renderer())


def test_an_outside_agent_that_swaps_a_picture_starts_a_new_segment():
    chat = picture_renderer().chat
    segments = []
    recorder = Recorder(chat, "Go.", segments)
    reply = Message("assistant", "A cat.")

    def exchange(*messages):
        context = recorder.render(messages, [])
        index = recorder.begin_turn(context)
        segments[index].add(chat.turn(reply), TokenKind.ANSWER)
        recorder.end_turn(context, index, reply)

    first, second = (Message("user", illustrated([picture(seed), "And this?"])) for seed in range(2))
    exchange(first)
    exchange(first, reply, second)
    exchange(second, reply, second)
    shown = [shown_pictures(segment.tokens) for segment in segments]
    assert shown == [[picture(0), picture(1)], [picture(1), picture(1)]]
