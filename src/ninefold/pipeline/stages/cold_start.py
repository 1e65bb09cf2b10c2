"""The stages that make the model from which RL starts: pretraining, a teacher's episodes, and SFT."""

import functools
from pathlib import Path

from ninefold.core import seeds
from ninefold.core.cursor import epochs
from ninefold.core.settings import not_none
from ninefold.pipeline.cache.fingerprint import section_entries, value_entries
from ninefold.pipeline.cache.fingerprint_parts import Fingerprints
from ninefold.pipeline.graph import Stage, StageJob
from ninefold.pipeline.plan import Plan
from ninefold.pipeline.stages.common import StageTraining
from ninefold.rl.algorithms.pretraining import PretrainingData
from ninefold.rl.algorithms.sft import (
    SFT,
    EpisodeStream,
    PrefetchedSftData,
    SftData,
    conversation_stream,
    demonstration_stream,
)
from ninefold.rl.algorithms.snapshots import SnapshotConfig
from ninefold.rl.algorithms.teacher_episodes import TeacherAgent, kept_episodes, teacher_rollouts
from ninefold.rl.inference.clients.types import LLMClient
from ninefold.rl.models.storage.store import ModelStore
from ninefold.rl.rollout.records import SAMPLES, read_trajectories, record, write_lines, write_trajectories
from ninefold.rl.rollout.types import scored
from ninefold.rl.training.rollout_cache import RolloutCache

_TEACHER_BATCH = 64
_TEACHER_SAMPLES = 8


def base_stage(plan: Plan, parts: Fingerprints) -> Stage:
    """The starting model, untrained, with its markers. It stands in for SFT in a run that has none."""

    def build(job: StageJob) -> None:
        job.backend.run(functools.partial(_save_starting_model, plan.models, job.model_folder))

    fingerprint = parts.stage("base") | parts.model(plan.base) | parts.adapters()
    if plan.lora:
        fingerprint |= value_entries({"seed": plan.config.seed})
    return Stage("base", [], fingerprint, build)


def pretrain_stage(plan: Plan, parts: Fingerprints) -> Stage:
    """Next-token training on `data.text` and on generated documents."""
    config = plan.config
    training = StageTraining(plan, config.pretrain.optim, config.pretrain.steps, [], SnapshotConfig())

    def build(job: StageJob) -> None:
        data = PretrainingData(config.pretrain, plan.data.text, plan.base.renderer, config.seed)
        training.run(job, None, data, lambda _: SFT())

    fingerprint = parts.stage("pretrain") | parts.policy() | parts.model(plan.base)
    fingerprint |= section_entries("pretrain", config.pretrain)
    if config.data.text:
        fingerprint |= parts.file("data.text", config.data.text)
    return Stage("pretrain", [], fingerprint, build, growth=training.growth(fingerprint))


def teacher_stage(plan: Plan, parts: Fingerprints, domain: str, client: LLMClient) -> Stage:
    """A teacher model's episodes in one domain, for SFT to imitate."""
    config = plan.config.teacher
    renderer = plan.base.renderer

    def build(job: StageJob) -> None:
        agent = TeacherAgent(config, client, renderer, plan.data.families, job.rollouts.review)
        cache = RolloutCache(job.folder, _TEACHER_BATCH, agent.generate)
        attempted = cache.generate(teacher_rollouts(config, plan.prompts, domain))
        kept = kept_episodes(domain, attempted)
        write_trajectories(job.folder, kept)
        shown = (kept or scored(attempted))[:_TEACHER_SAMPLES]
        write_lines(job.folder / SAMPLES, (record(rollout, renderer) for rollout in shown))

    # The episodes are stored in the student's tokens.
    fingerprint = parts.stage("teacher") | parts.chat("teacher", config, without=["batch"]) | parts.tokenizer
    fingerprint |= parts.episodes([domain], of_policy=False, judged=False)
    return Stage(f"teacher-{domain}", [], fingerprint, build, on_main_thread=True)


def sft_stage(plan: Plan, parts: Fingerprints) -> Stage:
    """The cold start: SFT on the user's conversations, the solvers' demonstrations and a teacher's episodes."""
    config = plan.config
    renderer = plan.base.renderer
    conversations = plan.data.conversations
    pretrained = [pretrain_stage(plan, parts)] if config.pretrains else []
    taught = [teacher_stage(plan, parts, domain, plan.teacher) for domain in plan.domains] if plan.teacher else []
    sft = config.sft
    training = StageTraining(plan, sft.optim, not_none(sft.steps), plan.prompts.cells, sft.snapshots)

    def build(job: StageJob) -> None:
        streams = [conversation_stream(list(conversations or ()), config.sft.file_batch, plan.prompts, renderer)]
        shown = [
            demonstration_stream(name, plan.prompts, renderer, plan.sft_context, training.steps, sft.repeats)
            for name in plan.domains
        ]
        streams += shown
        for number, teacher in enumerate(taught):
            episodes = [rollout.segments for rollout in read_trajectories(job.folder_of(teacher))]
            shuffled = epochs(episodes, seeds.stream(config.seed, "taught", number))
            streams.append(EpisodeStream(shuffled, config.teacher.batch))
        start = job.model_of(pretrained[0]) if pretrained else None
        data = SftData(streams)
        # On a CPU, a pretrained model's learner has more use for the actors' cores.
        if config.lag and not (plan.base.folder and plan.spec.device == "cpu"):
            # A user's tools may have effects, so they are not run for a demonstration that may go unused.
            envs = {name for name, family in plan.data.families.items() if not family.is_user_code}
            data = PrefetchedSftData(streams, shown, envs, job.rollouts, plan.sft_context)
        training.run(job, start, data, lambda _: SFT())

    fingerprint = parts.stage("sft") | parts.policy() | parts.model(plan.base) | parts.prompts
    fingerprint |= parts.training("sft") | parts.demonstrations() | value_entries({"max_context": plan.sft_context})
    if conversations:
        fingerprint |= parts.table("data.sft", conversations)
    if plan.teacher:
        fingerprint |= value_entries({"teacher.batch": config.teacher.batch})
    fingerprint |= parts.validation(config.sft.snapshots)
    growth = training.growth(fingerprint)
    return Stage("sft", taught + pretrained, fingerprint, build, on_main_thread=True, growth=growth)


def _save_starting_model(store: ModelStore, folder: Path) -> None:
    store.save(folder, store.lora.factors if store.lora else store.load(None))
