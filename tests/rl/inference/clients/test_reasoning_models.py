import json

import pytest
from fake_endpoint import reasoning_model

from ninefold.core.errors import ServiceLost
from ninefold.harnesses.messages import END_THINK, THINK
from ninefold.rl.algorithms.judging.judge import Judge, JudgeConfig
from ninefold.rl.inference.clients.connect import connect
from ninefold.rl.inference.clients.types import ChatRequest, ClientConfig, parse_reply

CASE = ("Write a poem.", ("Roses.", "Violets."))
DRAFT = "A first guess is A: 1, B: 5."


def judge_at(endpoint, **settings):
    config = JudgeConfig("big", endpoint.url, **settings)
    return Judge(connect(config, "judge."), config)


def verdict(request):
    if "response_format" in request:
        return json.dumps({"reply": "A: 4, B: 2"})
    return "A: 4, B: 2" if len(request["messages"]) > 2 else "Be clear."


@pytest.mark.parametrize("structured", [True, False])
@pytest.mark.parametrize("style", ["hidden", "own field", "tags", "no opening tag"])
def test_a_reasoning_model_judges_with_the_default_settings(endpoint, style, structured):
    endpoint.reply = reasoning_model(verdict, style, DRAFT)
    assert judge_at(endpoint, structured=structured).score([CASE]) == [(4, 2)]
    assert endpoint.requests[-1]["messages"][2]["content"] == "Be clear."
    assert sum("temperature" in request for request in endpoint.requests) == 1


@pytest.mark.parametrize(
    "unusable",
    [
        {"content": DRAFT, "finish_reason": "length"},
        {"content": DRAFT, "finish_reason": "content_filter"},
        {"content": DRAFT, "refusal": "I cannot help with that."},
        {"content": None, "reasoning_content": DRAFT},
        f"<think>{DRAFT}",
        f"{DRAFT}</think>",
        f"<think>It says </think>. {DRAFT}</think> ",
        (400, "This model's maximum context length is 4096 tokens."),
    ],
)
def test_thinking_a_refusal_or_a_cut_off_reply_is_no_verdict(endpoint, unusable):
    judge = judge_at(endpoint)

    def reply(request):
        recording_for_roses = len(request["messages"]) > 2 and "Roses" in request["messages"][1]["content"]
        return unusable if recording_for_roses else verdict(request)

    endpoint.reply = reply
    assert judge.score([CASE, ("Write.", ("One.", "Two."))]) == [None, (4, 2)]


def test_an_outage_between_the_rubric_and_the_scores_is_no_verdict_either(endpoint):
    endpoint.reply = verdict
    judge = judge_at(endpoint, retries=0)
    endpoint.down_from = len(endpoint.requests) + 2
    with pytest.raises(ServiceLost):
        judge.score([CASE])


def test_a_small_window_is_given_whole_to_the_thinking(endpoint):
    model = reasoning_model(verdict, "tags", DRAFT)
    endpoint.reply = lambda request: 400 if request.get("max_completion_tokens", 0) > 4096 else model(request)
    assert judge_at(endpoint).score([CASE]) == [(4, 2)]


def test_an_error_that_quotes_a_text_about_temperature_changes_no_later_request(endpoint):
    chat = connect(ClientConfig("big", endpoint.url), "")
    endpoint.reply = lambda request: (400, "Flagged: temperature") if "hot" in str(request["messages"]) else "Fine."
    assert [chat.answer([ChatRequest("", ((text,),), 8)]) for text in ("hot", "mild")] == [[None], [("Fine.",)]]
    assert endpoint.requests[-1]["temperature"] == 0


def test_thinking_with_no_opening_tag_is_taught_as_thinking():
    assert parse_reply("Hm.</think>Four.") == (THINK, "Hm.", END_THINK, "Four.")


def test_credentials_in_the_url_reach_the_endpoint(endpoint):
    connect(ClientConfig("big", endpoint.url.replace("//", "//me:pw1@") + "?api-key=k1"), "")
    (request,) = endpoint.requests
    assert (request["path"], request["key"]) == ("/v1/chat/completions?api-key=k1", "Basic bWU6cHcx")
