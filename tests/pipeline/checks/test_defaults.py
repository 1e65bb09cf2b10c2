"""What a user's own model and file get, with nothing else set."""

import logging
from dataclasses import replace
from types import SimpleNamespace

import pytest

from ninefold.cli import composing
from ninefold.core import seeds
from ninefold.core.errors import InputError
from ninefold.envs.general.answer_format import DEFAULT_INSTRUCTION, final_reply, with_answer_format
from ninefold.envs.types import Task
from ninefold.harnesses.conversations import conversation_from_row
from ninefold.harnesses.demonstrations import Demonstrator, Draft, draw_demonstration_specs
from ninefold.harnesses.tokens.renderer import Renderer
from ninefold.pipeline.checks import sizing
from ninefold.pipeline.checks.preflight import prepare
from ninefold.pipeline.config import Config, EvaluateConfig
from ninefold.rl.rollout.prompts import Prompt
from support.episodes import HERMES
from support.files import write_jsonl
from support.models import model_config
from support.pretrained import pretrained
from support.runs import compose, renderer

GENERAL = "grid.domains=[general]"


def questions(path, count=60, steps=0):
    working = "Add one to it.\n" * steps
    rows = [{"question": f"What is {n} + 1?", "answer": f"{working}#### {n + 1}"} for n in range(count)]
    return f"data.general={write_jsonl(path / 'q.jsonl', rows)}"


def planned(*words):
    return prepare(composing.compose("recipe", Config, words))


def trained_texts(plan, count=40):
    """What the cold start trains, for each of some demonstrations."""
    source, own = plan.domains["general"].sft_source, plan.base.renderer
    briefs = draw_demonstration_specs(source, plan.rotation, ["Go."], seeds.stream("test"))
    episodes = Demonstrator(own, 4096).stream(source, map(Draft, briefs))
    pairs = zip(range(count), episodes, strict=False)
    return [own.text([segment.tokens[place] for place in segment.sampled]) for _, (segment,) in pairs]


@pytest.mark.parametrize(
    ("schema", "words", "name", "quant"),
    [
        (Config, [], "tiny", "mxfp4"),
        (Config, ["model=k3_mini"], "tiny", "mxfp4"),
        (Config, ["model=some/model"], "full", "mxfp4"),
        (Config, ["seed=1", "model='my model (2)'", "data.general=q.csv"], "full", "mxfp4"),
        (Config, ["model=some/model", "experiment=small"], "small", "mxfp4"),
        (EvaluateConfig, ["model=some/model", "tasks=q.csv"], "rl", "none"),
        (EvaluateConfig, ["model=some/model", "data.general=q.csv"], "rl", "none"),
        (EvaluateConfig, ["model=some/model", "experiment=small"], "small", "none"),
        (EvaluateConfig, ["model=some/model", "quant=mxfp4"], "full", "mxfp4"),
    ],
)
def test_a_pretrained_model_never_gets_the_toys_settings(schema, words, name, quant):
    config = composing.compose("recipe", schema, words)
    assert (config.name, config.quant) == (name, quant)
    assert (config.domains["general"].max_reply_tokens is None) == (name != "tiny")


def test_the_toys_own_export_keeps_them(tmp_path):
    renderer().tokenizer.save_pretrained(tmp_path)
    assert composing.compose("recipe", EvaluateConfig, [f"model={tmp_path}"]).name == "tiny"


@pytest.mark.parametrize("experiment", ["rl", "full", "small"])
def test_limits_follow_the_data(tmp_path, experiment):
    words = [f"experiment={experiment}", pretrained(tmp_path / "model"), GENERAL]
    short, long = (planned(*words, questions(tmp_path, 40, steps)).config for steps in (1, 60))
    assert short.domains["general"].caps("reasoning") == (1024, None)
    # A solution is 60 steps of 15 bytes, and its answer.
    assert long.domains["general"].caps("reasoning") == (2048, None)
    assert 2048 < long.max_context <= 4096


def test_limits_follow_the_model(tmp_path):
    data = questions(tmp_path)
    thinker = planned("experiment=rl", pretrained(tmp_path / "a", thinks=True), data).config
    narrow = planned("experiment=rl", pretrained(tmp_path / "b", context=512), data).config
    assert 8192 == thinker.domains["general"].max_tokens < thinker.max_context <= 16384
    assert (narrow.domains["general"].max_tokens, narrow.max_context) == (512, 512)


def test_a_larger_model_takes_a_lower_rate_unless_one_is_set():
    sizes = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "num_key_value_heads": 4}
    large, small = (SimpleNamespace(config=model_config("llama", 32000, **own)) for own in (sizes, {}))
    config = compose("model=some/model", "sft.optim.lr=0.5", experiment="full")
    assert sizing.with_rates(config, small).rl.optim.lr == 2e-5
    assert sizing.with_rates(config, large).rl.optim.lr == pytest.approx(1e-6, rel=0.2)
    assert sizing.with_rates(config, large).sft.optim.lr == 0.5


@pytest.mark.parametrize(("key", "cap"), [("max_tokens", 100), ("max_reply_tokens", 9)])
def test_a_limit_that_would_cut_the_datas_own_answers_is_refused(tmp_path, key, cap):
    rows = [{"question": f"What is {n} + 0?", "answer": "Keep it.\n#### 1"} for n in range(80)]
    rows[70]["answer"] = "Keep it.\n" * 20 + "#### 100"
    words = [pretrained(tmp_path / "model"), f"data.general={write_jsonl(tmp_path / 'q.jsonl', rows)}", GENERAL]
    with pytest.raises(InputError, match=rf"domains\.general\.{key}: is {cap}, .* 1 of the 80 rows .*\(row 70\)"):
        planned(*words, f"domains.general.{key}={cap}")


def test_sizes_follow_the_file_and_the_run_says_what_it_will_use(tmp_path, caplog):
    with caplog.at_level(logging.INFO):
        plan = planned(pretrained(tmp_path / "model"), questions(tmp_path, 200, steps=1), GENERAL, "rl.prompts=4")
    (listed,) = plan.domains["general"].source.sources
    rows, config = len(listed.train), plan.config
    steps = [expert.steps for expert in config.domains["general"].experts.values()]
    assert steps == [-(-rows // 4), -(-rows // 8), -(-rows // 8)]
    assert (config.sft.steps, config.trajectories.per_expert) == (-(-rows // 4), rows)
    assert f"RL draws {rows} of {rows} (100%), 2.0 times over" in caplog.text
    caplog.clear()
    with caplog.at_level(logging.INFO):
        planned("experiment=rl", f"model={tmp_path / 'model'}", questions(tmp_path, 200), "rl.steps=5")
    assert f"RL draws 40 of {rows} ({40 / rows:.0%})" in caplog.text


def test_a_repeated_held_out_row_is_said_to_be_scored_once(tmp_path, caplog):
    rows = [{"question": f"What is {n} + 1?", "answer": n + 1} for n in range(30)]
    file = write_jsonl(tmp_path / "q.jsonl", rows * 2)
    with caplog.at_level(logging.INFO):
        plan = planned("experiment=rl", pretrained(tmp_path / "model"), f"data.general={file}")
    held_out = len(plan.domains["general"].source.sources[0].held_out)
    assert f"Evaluation scores {held_out // 2} of {held_out} (50%)" in caplog.text


def test_plain_rl_needs_a_file_and_takes_its_domain_from_it(tmp_path):
    model = pretrained(tmp_path / "model")
    with pytest.raises(InputError, match=r"data\.general: name a file"):
        planned("experiment=rl", model)
    assert list(planned("experiment=rl", model, "domains.coding.env=repair").domains) == ["coding"]


def test_the_cold_start_thinks_through_every_worked_solution_whole(tmp_path):
    plan = planned(pretrained(tmp_path / "model"), questions(tmp_path, steps=3), GENERAL)
    thinking = {text.partition("Answer: ")[0] for text in trained_texts(plan)}
    assert thinking == {"<think>Add one to it.\nAdd one to it.\nAdd one to it.</think>"}


def test_a_bare_answer_is_imitated_only_when_asked(tmp_path):
    words = [pretrained(tmp_path / "model"), questions(tmp_path), GENERAL]
    plan = planned(*words)
    assert (trained_texts(plan), plan.config.stages) == ([], ["experts", "warmup", "mopd"])
    texts = trained_texts(planned(*words, "data.bare_answers=true"))
    assert {text.partition(" ")[0] for text in texts} == {"Answer:"}


def test_a_reasoning_model_is_never_trained_to_leave_its_thinking_empty(tmp_path):
    plan = planned(pretrained(tmp_path / "model", thinks=True), GENERAL)
    texts = trained_texts(plan)
    assert {text[:7] for text in texts} == {"<think>", "Answer:"}
    assert not any("<think></think>" in text for text in texts)
    own = plan.base.renderer
    segment = conversation_from_row({"prompt": "Hello.", "completion": "Hi."}).segment(HERMES, own, "")
    assert own.text(segment.tokens).endswith("<think></think>Hi.</s>")
    assert own.text([segment.tokens[place] for place in segment.sampled]) == "Hi.</s>"


@pytest.mark.parametrize("env", ["word_problem", "research", "gym", "file"])
def test_a_question_states_the_answer_format(tmp_path, env):
    tasks = questions(tmp_path) if env == "file" else f"domains.general.env={env}"
    words = ["experiment=rl", pretrained(tmp_path / "model"), tasks]
    for setting, last in (([], DEFAULT_INSTRUCTION), (["answer_format=Say it."], "Say it.")):
        source = planned(*words, *setting).domains["general"].source
        assert next(source.draw(seeds.stream(), "held_out")).prompt.splitlines()[-1] == last


@pytest.mark.parametrize(
    ("prompt", "reply"),
    [
        ("Put it in \\boxed{}.", "\\boxed{4}"),
        ('Give it after "####".', "#### 4"),
        ("Use <answer> tags.", "<answer>4</answer>"),
        ("#### Question\nFill 3 + \\boxed{\\phantom{0}} = 7.", "Answer: 4"),
    ],
)
def test_a_question_that_asks_for_a_format_is_answered_in_it_and_told_no_other(prompt, reply):
    task = with_answer_format(Task("reasoning", "key", prompt, {}), DEFAULT_INSTRUCTION)
    assert (final_reply(task, "4"), task.prompt == prompt) == (reply, reply != "Answer: 4")


def test_the_budget_counts_the_calls_of_a_general_task_that_has_tools():
    words = [f"+domains.general.mix.{env}.weight=1" for env in ("reasoning", "research")]
    plan = prepare(compose(GENERAL, *words, "domains.general.max_reply_tokens=null", "max_context=2048"))
    task = plan.prompts.tasks("general", "train", 1)[0]
    prompts = [Prompt(("general", "max"), replace(task, env=env), HERMES) for env in ("reasoning", "research")]
    limits = [plan.prompts.rollout(prompt, 0, 0).limits for prompt in prompts]
    assert [own.spent(thinking=2, sampled=30) for own in limits] == [2, 30]


def test_plain_rl_keeps_a_row_whose_solution_alone_is_too_long(tmp_path):
    plan = planned("experiment=rl", pretrained(tmp_path / "model", context=512), questions(tmp_path, 40, steps=60))
    (listed,) = plan.domains["general"].source.sources
    assert len(listed.train) + len(listed.held_out) == 40


@pytest.mark.parametrize(
    ("cue", "reply", "visible"),
    [("", "<think>Hm.</think> 1", "1"), ("<think>", "Hm.</think>1", "1"), ("<think>", "It may be 1.", "")],
)
def test_thinking_that_is_written_as_text_reaches_no_verifier(tmp_path, cue, reply, visible):
    tokenizer = planned("experiment=rl", pretrained(tmp_path / "model"), questions(tmp_path)).base.renderer.tokenizer
    tokenizer.chat_template += cue
    own = Renderer(tokenizer)
    assert (own.visible(reply), own.thinks) == (visible, bool(cue))
