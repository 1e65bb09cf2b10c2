import json
import random

import pytest

from ninefold.envs.agents.scenarios.checks import MAX_MESSAGES
from ninefold.envs.agents.scenarios.family import DEPARTMENTS
from ninefold.envs.catalog import FAMILIES
from ninefold.envs.types import Call
from ninefold.harnesses.demonstrations import Demonstrator
from ninefold.harnesses.harness import ContextPolicy, Harness
from ninefold.harnesses.tokens.scratch_tokenizer import byte_renderer
from ninefold.rl.inference.engine import Completion
from ninefold.rl.rollout.episode import Episode
from ninefold.rl.rollout.types import Rollout
from support.episodes import make_rollout
from support.tasks import make_task, solved, verdict


def story(env, words):
    """A level 3 task whose first request has these words."""
    tasks = (make_task(env, 3, seed) for seed in range(100))
    return next(
        t for t in tasks if words in t.data["events"][0]["arrives"][-1][1]["text"] and len(t.data["events"]) > 1
    )


def by_other_means(env, call):
    """Mail where the solver would chat, and chat where it would mail. Values are set wrongly first."""
    arguments, world = call.arguments, env.world
    if call.name == "mail_send":
        (person,) = arguments.get("to") or [world.get("mail", arguments["reply_to"])["from"]]
        return env.call(Call("chat_post", {"place": person, "text": arguments["text"]}))
    if call.name in ("chat_post", "chat_reply"):
        person = arguments.get("place") or world.get("message", arguments["id"])["from"]
        draft = env.call(Call("mail_draft", {"to": [person], "text": f"Hello. {arguments['text']}"}))
        return env.call(Call("mail_send_draft", json.loads(draft)))
    if call.name == "mail_send_draft":
        draft = world.get("draft", arguments["id"])
        return env.call(Call("mail_send", {"to": draft["to"], "text": draft["text"]}))
    if call.name == "courses_grade":
        env.call(Call(call.name, {**arguments, "points": 0}))
    env.call(Call("mail_label", {"id": "m2", "add": ["seen"]}))
    env.call(Call("mail_label", {"id": "m2", "remove": ["seen"]}))
    return env.call(call)


@pytest.mark.parametrize("name", DEPARTMENTS)
def test_another_route_earns_everything_and_deleting_unrelated_mail_costs(name, thorough):
    for seed in range(100 if thorough else 10):
        task = make_task(name, 1 + seed % 5, seed)
        env = solved(task, route=by_other_means)
        assert verdict(task, env).score == 1
        env.call(Call("mail_delete", {"id": "m2"}))
        assert verdict(task, env).score == pytest.approx(0.8)
        assert verdict(task, env).reason.endswith("collateral changes: m2")


@pytest.mark.parametrize(("route", "kind"), [(None, "message"), (by_other_means, "mail")])
def test_an_answer_comes_back_by_the_way_that_it_was_asked_for(route, kind):
    world = solved(story("finance", "no amount"), route=route).world
    (answer,) = [record for record in world.every(kind) if record["text"].startswith("The receipt says")]
    (question,) = [record for record in world.every(kind) if record["text"].endswith("receipt say?")]
    assert (answer["thread"], answer.get("place")) == (question["thread"], question.get("place"))


def test_a_neglected_request_brings_a_complaint_in_place_of_its_sequel():
    task = story("finance", "no amount")
    env = FAMILIES["finance"].open(task)
    *_, news, end = (json.loads(env.call(Call("clock_wait"))) for _ in range(3))
    assert (env.world.get("mail", news["id"])["subject"], end["new"]) == ("No answer", None)
    # Doing both now, even by a lucky guess, is too late for one and uncalled for by the other.
    for duty in (duty for event in task.data["events"] for duty in event["duties"]):
        if duty["do"] == "tell":
            env.call(Call("chat_post", {"place": duty["person"], "text": " ".join(duty["says"])}))
        else:
            env.call(Call("wiki_update", {"id": duty["id"], "values": duty["values"]}))
    assert verdict(task, env).reason.startswith("0 of 2 events done")


@pytest.mark.parametrize("hedge", [" Or approved, or declined.", " Or 99 days."])
def test_a_hedged_message_fails_its_event(hedge):
    task = story("hr", "days off")
    assert verdict(task, solved(task, route=rewording(lambda text: text + hedge))).score == 0


def rewording(change):
    def route(env, call):
        text = call.arguments.get("text")
        return env.call(Call(call.name, {**call.arguments, "text": change(text)}) if text else call)

    return route


def test_a_denied_word_is_not_said():
    task = story("hr", "days off")
    assert verdict(task, solved(task, route=rewording(lambda text: f"Not {text}"))).score == 0
    assert verdict(task, solved(task, route=rewording(lambda text: f"{text} It's not been declined."))).score == 1


def test_none_stands_for_zero():
    tasks = (make_task("hr", 3, seed) for seed in range(100))
    task = next(t for t in tasks if ["0"] in (duty.get("says") for duty in t.data["events"][0]["duties"]))
    assert verdict(task, solved(task, route=rewording(lambda text: text.replace("0 got", "None got")))).score == 1


def test_a_mail_may_copy_in_whoever_asked_and_carry_the_answer_in_its_subject():
    task = story("legal", "Ask our contact")
    counsel = task.data["events"][0]["sender"]

    def courteous(env, call):
        if call.name == "mail_send":
            return env.call(
                Call(call.name, {"to": [*call.arguments["to"], counsel], "subject": "Notice?", "text": "?"})
            )
        if call.name == "wiki_create":
            env.call(Call("chat_post", {"place": counsel, "text": "They have answered."}))
        return env.call(call)

    assert verdict(task, solved(task, route=courteous)).score == 1


def test_a_draft_may_be_written_again_and_a_flood_of_messages_costs():
    def revising(env, call):
        if call.name == "mail_draft":
            env.call(Call(call.name, {**call.arguments, "text": "We give you 999 days."}))
        if call.name == "mail_send_draft" and "999" in env.world.get("draft", call.arguments["id"])["text"]:
            return "{}"
        return env.call(call)

    task = story("legal", "We are leaving")
    env = solved(task, route=revising)
    assert verdict(task, env).score == 1
    for _ in range(MAX_MESSAGES + 1):
        env.call(Call("chat_post", {"place": task.data["events"][0]["sender"], "text": "Done."}))
    assert verdict(task, env).score == pytest.approx(0.8)


def test_no_reconciliation_is_passed_by_marking_all_alike():
    events = (event for seed in range(60) for event in make_task("finance", 2, seed).data["events"])
    marks = [{d["values"]["status"] for d in e["duties"][:-1]} for e in events if "Reconcile" in str(e["arrives"])]
    assert set(map(len, marks)) == {2}


def test_each_event_has_its_own_share():
    task = make_task("legal", 4)
    env = solved(task, route=lambda env, call: "{}" if call.name == "wiki_create" else env.call(call))
    assert verdict(task, env).score == 1 - 1 / len(task.data["events"])


def test_changing_another_column_of_the_right_row_is_collateral():
    def meddling(env, call):
        return env.call(Call(call.name, {**call.arguments, "values": call.arguments["values"] | {"amount": 1}}))

    task = make_task("finance", 1)
    assert verdict(task, solved(task, route=meddling)).score == pytest.approx(0.8)


@pytest.mark.parametrize(("level", "least_events", "least_calls", "compactions"), [(5, 9, 100, 1), (6, 36, 1000, 10)])
def test_five_days_pass_under_compaction_and_pauses_change_nothing(
    level, least_events, least_calls, compactions, thorough
):
    if level == 6 and not thorough:
        pytest.skip("it makes 1,000 calls; run it with --thorough")
    task, renderer, window, rng = make_task("finance", level), byte_renderer(), 16_000, random.Random(0)
    harness = Harness("long", "Work.", context=ContextPolicy(compaction="head_summary_tail"))
    shown = Demonstrator(renderer, window).demonstrate(FAMILIES["finance"], task, harness, "Go.", 1.0)
    tokens = [segment.tokens[position] for segment in shown for position in segment.sampled]
    ends = [position + 1 for position, token in enumerate(tokens) if token == renderer.end_of_turn]

    def played(pauses):
        rollout = make_rollout(task, harness, max_tokens=10**9, max_context=window)
        episode, start = Episode(rollout, FAMILIES["finance"], renderer), 0
        for end in sorted({*ends, *pauses}):
            episode.accept(Completion(0, tokens[start:end], [0.0] * (end - start), [1] * (end - start)))
            start = end
            if end in pauses:
                episode.close()
                rollout = Rollout.from_dict(json.loads(json.dumps(rollout.to_dict())))
                episode = Episode(rollout, FAMILIES["finance"], renderer)
        episode.close()
        return rollout

    whole = played(())
    assert played(rng.sample(range(1, len(tokens)), 6)) == whole
    events, state = task.data["events"], whole.state
    assert (whole.score, {event["day"] for event in events}) == (1, {1, 2, 3, 4, 5})
    assert len(events) >= least_events
    assert state.turns - state.compactions > least_calls
    assert state.compactions > compactions
    assert all(f'"name": "{app}_' in renderer.text(tokens) for app in ("mail", "wiki", "chat", "courses"))
