import json
import re
from dataclasses import replace

import pytest

from ninefold.core.disk import FileDigests
from ninefold.core.errors import RunError, ServiceLost
from ninefold.envs.catalog import FAMILIES
from ninefold.harnesses.demonstrations import EXTRA_TOOLS, Demonstrator
from ninefold.harnesses.harness import ContextPolicy, Harness, Subagents
from ninefold.harnesses.tokens.scratch_tokenizer import byte_renderer
from ninefold.harnesses.tokens.transcript import Transcriber
from ninefold.pipeline.cache.fingerprint_parts import Fingerprints
from ninefold.pipeline.checks.preflight import prepare
from ninefold.pipeline.graph import StageJob
from ninefold.pipeline.stages.cold_start import teacher_stage
from ninefold.pipeline.workers import cluster_for, open_workers
from ninefold.rl.rollout.records import read_trajectories
from support.files import write_jsonl
from support.pretrained import pretrained
from support.runs import compose
from support.tasks import make_task


def taught(plan, domain, folder, episodes):
    """Build the teacher's stage in a folder, and return the episodes that it kept."""
    plan = replace(plan, config=replace(plan.config, teacher=replace(plan.config.teacher, episodes=episodes)))
    stage = teacher_stage(plan, Fingerprints(plan, FileDigests(folder / "digests.json")), domain, plan.teacher)
    folder.mkdir(exist_ok=True)
    with open_workers(plan, cluster_for(plan)) as workers:
        stage.build(StageJob(stage.name, folder, {}, *workers))
    return read_trajectories(folder)


def test_every_context_reads_back_as_its_conversation_through_compaction_and_a_sub_agent():
    context = ContextPolicy(0.4, "head_summary_tail", 0.6)
    harness, renderer = Harness("deep", "Work.", context=context, subagents=Subagents(1)), Transcriber(byte_renderer())
    segments = Demonstrator(renderer, 8000).demonstrate(
        FAMILIES["hr"], make_task("hr", 4), harness, "Go.", 1.0, EXTRA_TOOLS
    )
    assert len(segments) > 3
    for segment in segments:
        system, (task, *turns) = renderer.conversation(segment)
        again = [(renderer.observation if n % 2 else renderer.turn)(turn) for n, turn in enumerate(turns)]
        assert system.startswith("Work.")
        assert task[0].startswith("You assist")
        assert segment.tokens[-sum(map(len, again)) :] == [token for part in again for token in part]


@pytest.mark.parametrize("harness", ["sampled", "native"])
def test_what_the_verifier_passes_is_kept_in_the_students_tokens(harness, endpoint, tmp_path, caplog):
    """The teacher does the one-call errand in Hermes' format, when it is about paying."""

    def teach(request):
        *_, task = (message["content"] for message in request["messages"][:2])
        if len(request["messages"]) > 2 or "to paid" not in task:
            return "Done."
        arguments = {"id": task.split("row ")[1].split(",")[0], "values": {"status": "paid"}}
        call = json.dumps({"name": "wiki_update", "arguments": arguments})
        return {"content": f"<tool_call>\n{call}\n</tool_call>", "reasoning_content": "One call."}

    words = ["~domains.general", "~domains.coding", "domains.agents.env=finance", "domains.agents.max_tokens=300"]
    words += ["harness.sampler.dialects=1", "harness.sampler.formats=[hermes]", "max_context=2048"]
    plan = prepare(compose(*words, f"harness.train=[{harness}]", "teacher.model=big", f"teacher.url={endpoint.url}"))
    endpoint.reply = teach
    kept = taught(plan, "agents", tmp_path / "whole", 12)
    asked = [r["messages"][1]["content"] for r in endpoint.requests[1:] if len(r["messages"]) == 2]
    assert 0 < len(kept) == sum("to paid" in task for task in asked) < 12
    assert "wiki_update" in endpoint.requests[-1]["messages"][0]["content"]
    (segment,) = kept[0].segments
    trained = plan.base.renderer.text([segment.tokens[position] for position in segment.sampled])
    assert trained.startswith("<think>One call.</think><tool_call>")
    assert trained.endswith("</tool_call><|end|>Done.<|end|>")

    domain = plan.domains["agents"]
    capped = replace(plan, domains={"agents": replace(domain, config=replace(domain.config, max_tokens=9))})
    assert taught(capped, "agents", tmp_path / "capped", 12) == []
    endpoint.reply = lambda request: {"content": "No.", "refusal": "No."}
    with pytest.raises(RunError, match="did not answer"):
        taught(plan, "agents", tmp_path / "refused", 12)


def test_a_teacher_that_does_not_think_never_teaches_a_reasoning_model_to_stop(endpoint, tmp_path):
    rows = [{"question": f"What is {n} - {n}?", "answer": 0} for n in range(20)]
    words = [pretrained(tmp_path / "model", thinks=True), "grid.domains=[general]"]
    words += [f"data.general={write_jsonl(tmp_path / 'q.jsonl', rows)}"]
    plan = prepare(compose(*words, "teacher.model=big", f"teacher.url={endpoint.url}", experiment="full"))
    endpoint.reply = lambda request: "Answer: 0"
    (rollout,) = taught(plan, "general", tmp_path / "stage", 1)
    (segment,) = rollout.segments
    assert plan.base.renderer.text(segment.tokens).endswith("<think></think>Answer: 0</s>")
    assert plan.base.renderer.text([segment.tokens[place] for place in segment.sampled]) == "Answer: 0</s>"


@pytest.fixture
def teach(endpoint, tmp_path):
    """Runs the teacher's stage in a folder, on questions whose answer is 0, and gives the text of what was kept."""
    rows = [{"question": f"What is {n} - {n}?", "answer": 0} for n in range(200)]
    words = [pretrained(tmp_path / "model", thinks=True), "grid.domains=[general]", "teacher.retries=0"]
    words += [f"data.general={write_jsonl(tmp_path / 'q.jsonl', rows)}"]
    plan = prepare(compose(*words, "teacher.model=big", f"teacher.url={endpoint.url}", experiment="full"))

    def run(name, episodes):
        kept = taught(plan, "general", tmp_path / name, episodes)
        return [plan.base.renderer.text(rollout.segments[0].tokens) for rollout in kept]

    return run


@pytest.mark.parametrize("flaw", [{"finish_reason": "length"}, {"finish_reason": "content_filter"}, {"refusal": "No."}])
def test_a_cut_off_or_refused_turn_is_no_demonstration_though_it_would_pass(endpoint, teach, flaw):
    def reply(request):
        even = re.search(r"[02468]\?", request["messages"][-1]["content"])
        return {"content": "Answer: 0"} | (flaw if even else {})

    endpoint.reply = reply
    kept = teach("stage", 12)
    assert 0 < len(kept) < 12
    assert all(re.search(r"[13579]\?", text) for text in kept)


def test_after_an_outage_the_teacher_goes_on_from_its_last_batch(endpoint, teach, tmp_path):
    endpoint.reply = lambda request: "Hm.</think>Answer: 0"
    whole = teach("whole", 128)
    assert len(whole) == 128
    endpoint.down_from = len(endpoint.requests) + 80
    with pytest.raises(ServiceLost):
        teach("stopped", 128)
    assert [path.name for path in (tmp_path / "stopped").iterdir()] == ["checkpoints"]
    endpoint.down_from = None
    endpoint.requests.clear()
    assert (teach("stopped", 128), len(endpoint.requests)) == (whole, 64)
