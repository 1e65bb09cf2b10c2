"""`experiment=distill`: a teacher of another size or architecture, in a folder or at a server."""

import math

import pytest
import torch
from fake_vllm import FakeVllm
from transformers import AutoModelForCausalLM, AutoTokenizer

import ninefold
from ninefold.distill.mopd import Distillation, MopdConfig
from ninefold.distill.teachers import teacher_scores
from ninefold.pipeline.checks.preflight import prepare
from ninefold.rl import mx
from ninefold.rl.algorithms.losses import LossConfig
from ninefold.rl.algorithms.objective import Objective
from ninefold.rl.models.packing import TrainingSample
from ninefold.rl.models.storage.export import export
from ninefold.rl.training.learners.local import LocalBackend, LocalLearner
from ninefold.rl.training.optim.optimizers import OptimConfig
from support.episodes import finished_rollout
from support.files import read_jsonl, write_jsonl
from support.models import fixed_policy, model_config, random_weights
from support.pretrained import pretrained
from support.runs import compose

ROWS = [{"question": f"What is {n} + 1?", "answer": n + 1} for n in range(30)]
SAMPLES = [TrainingSample([5, 6, 7, 8, 9], [2, 4]), TrainingSample([5, 6, 7, 1], [2, 3])]


@pytest.fixture
def words(tmp_path):
    words = [pretrained(tmp_path / "student"), f"data.general={write_jsonl(tmp_path / 'q.jsonl', ROWS)}"]
    words += [f"run_dir={tmp_path / 'run'}", "domains.general.max_tokens=12", "max_context=512", "precision=fp32"]
    return [*words, f"mopd.teacher={tmp_path / 'teacher'}", "wandb.mode=disabled"]


def save_teacher(folder, family, **sizes):
    """It has the student's tokenizer, and a head with rows of padding."""
    tokenizer = AutoTokenizer.from_pretrained(folder.with_name("student"))
    config = model_config(family, len(tokenizer) + 6, hidden_size=96, max_position_embeddings=1024, **sizes)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model.eval()


def scores_by(words, *more):
    plan = prepare(compose(*words, *more, experiment="distill"))
    student = LocalBackend(plan.models).load(None, plan.spec)
    return teacher_scores(student, plan.outside_teacher, SAMPLES, top_k=3), student, plan


@pytest.mark.parametrize("family", ["qwen3_moe", "mistral", "gemma2"])
def test_a_teacher_on_any_tier_scores_as_transformers_does_whatever_the_students_quantisation(words, tmp_path, family):
    model = save_teacher(tmp_path / "teacher", family)
    scores, student, plan = scores_by(words, "quant=mxfp4", "lora.rank=2")
    kl = 0
    for sample, own in zip(SAMPLES, scores, strict=True):
        logits = model(torch.tensor([sample.tokens])).logits[0, [position - 1 for position in sample.trained], :-6]
        expected = logits.detach().log_softmax(-1)
        targets = [sample.tokens[position] for position in sample.trained]
        torch.testing.assert_close(own.logprobs, expected[[0, 1], targets], rtol=0, atol=1e-4)
        torch.testing.assert_close(own.top_ids, expected.topk(3).indices)
        (ours,) = student.scores([sample], top_k=expected.shape[1])
        kl += (ours.top_logprobs.exp() * (ours.top_logprobs - expected.gather(1, ours.top_ids))).sum().item()
    assert student.kl(SAMPLES, plan.outside_teacher) == pytest.approx(kl / 4, rel=0.02)


def test_a_packed_export_teaches_with_its_own_rounding(words, tmp_path):
    model = save_teacher(tmp_path / "whole", "llama")
    export(tmp_path / "whole", tmp_path / "teacher", quantized=True, packed=True, dtype=torch.float32)
    _, student, plan = scores_by(words)
    assert (plan.spec.quantize, plan.outside_teacher.spec.quantize) == (False, True)
    name = "model.layers.0.mlp.up_proj.weight"
    rounded = mx.fake_quantize(model.state_dict()[name], "mxfp4")
    assert torch.equal(student._teacher(plan.outside_teacher).parameters[name], rounded)


def test_a_served_teacher_scores_as_a_local_one(words, tmp_path):
    pretrained(tmp_path / "teacher", hidden_size=96)
    local, *_ = scores_by(words)
    with FakeVllm(tmp_path / "teacher") as server:
        served = ["mopd.teacher=served", f"mopd.vllm.url={server.url}/v1"]
        scores, student, plan = scores_by(words, *served)
        for theirs, ours in zip(scores, local, strict=True):
            torch.testing.assert_close(theirs._replace(entropies=ours.entropies), ours, rtol=0, atol=1e-4)
        assert set(server.routes) == {"/v1/models", "/detokenize", "/v1/completions"}
        for more, complaint in [
            ("mopd.teacher=other", "has only served"),
            ("mopd.top_k=21", "mopd.vllm.url: .*max allowed"),
            ("mopd.temperature=0.5", "mopd.temperature: must be 1"),
            ("max_context=2048", "the teacher's server takes 2047"),
            ("stages=[warmup]", "it is at a server"),
            (pretrained(tmp_path / "other", thinks=True), "vocabulary of served differs"),
        ]:
            with pytest.raises(ninefold.InputError, match=complaint):
                scores_by(words, *served, more)
        server.shutdown()
    with pytest.raises(ninefold.ServiceLost):
        teacher_scores(student, plan.outside_teacher, SAMPLES)


def test_top_k_is_the_reverse_kl_with_the_other_tokens_as_one_outcome():
    student = fixed_policy([math.log(p) for p in (0.1, 0.2, 0.3, 0.4)])
    teacher = fixed_policy([math.log(p) for p in (0.5, 0.3, 0.15, 0.05)])
    head = student.network.logits
    student.network.logits = lambda features: head(features) + 0 * features[:, :1]
    learner = LocalLearner(student, random_weights(student.spec.config), OptimConfig(), 1, teachers={"t": teacher})
    algorithm = Distillation(MopdConfig(top_k=2), Objective(LossConfig(), learner), {("general", "max"): "t"})
    batch = algorithm.build_batch([finished_rollout()], 0)
    expected = 0.1 * math.log(0.1 / 0.5) + 0.2 * math.log(0.2 / 0.3) + 0.7 * math.log(0.7 / 0.2)
    assert learner.step(batch.samples, algorithm.loss)["loss"] == pytest.approx(expected)


def test_a_file_of_prompts_and_a_teacher_are_enough_to_lower_the_held_out_kl(words, tmp_path, local_actors):
    save_teacher(tmp_path / "teacher", "qwen3")
    write_jsonl(tmp_path / "q.jsonl", [ROWS[0], *({"question": row["question"]} for row in ROWS[1:])])
    more = ["mopd.steps=12", "mopd.top_k=200", "mopd.optim.lr=1e-2", "stages=[warmup,mopd]", "warmup.steps=1"]
    rows = {row["model"]: row for row in ninefold.run(*words, *more, "trajectories.per_expert=2", "mopd.prompts=2")}
    assert list(rows) == ["base", "teacher", "warmup", "student", "export"]
    assert rows["student"]["kl"] < 0.67 * rows["base"]["kl"]
    (path,) = tmp_path.glob("run/stages/mopd-*/rollouts/step-000012.jsonl")
    reasons = {each["reason"].rpartition(": ")[2] for group in read_jsonl(path) for each in group["rollouts"]}
    assert reasons == {"there is no answer to grade it by"}


@pytest.mark.parametrize(
    ("more", "complaint"),
    [
        ("mopd.teacher=absent", "mopd.teacher: 'absent' is neither"),
        ("stages=[experts,mopd]", "mopd.teacher: .*no experts"),
        ("max_context=2048", "mopd.teacher takes at most 1024"),
        ("mopd.loss.kind=gspo", "mopd.top_k: is a loss of its own"),
        ("mopd.r_max=1", "mopd.r_max: .* set mopd.top_k=0"),
        ("model={other}", "mopd.teacher: its vocabulary differs"),
    ],
)
def test_a_teacher_that_cannot_score_the_student_is_refused(words, tmp_path, more, complaint):
    save_teacher(tmp_path / "teacher", "llama")
    pretrained(tmp_path / "other", thinks=True)
    with pytest.raises(ninefold.InputError, match=complaint):
        ninefold.check(*words, more.format(other=tmp_path / "other"))
