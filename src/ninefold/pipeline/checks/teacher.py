"""Opening `mopd.teacher`, and checking that it can score the student's tokens."""

import logging
from dataclasses import replace

from ninefold.core.errors import InputError
from ninefold.core.settings import not_none
from ninefold.distill.served_teacher import ServedTeacher
from ninefold.pipeline.checks import sizing
from ninefold.pipeline.checks.pictures import check_same_pictures, vision_for_teacher
from ninefold.pipeline.config import Config
from ninefold.rl.inference.vllm.client import VllmConfig, clients_for
from ninefold.rl.models.policy import PolicySpec, check_supported
from ninefold.rl.models.storage.base import StartingModel, from_pretrained
from ninefold.rl.models.storage.declarations import QUANTIZATION, declares_weights_only
from ninefold.rl.models.storage.store import OutsideModel

_KEY = "mopd.teacher"
_LOCAL_TOP_K = 256
_SERVED_TOP_K = 20
_log = logging.getLogger(__name__)


def with_top_k(config: Config, student: StartingModel) -> Config:
    """Return the config with `mopd.top_k` worked out."""
    mopd = config.mopd
    most = student.renderer.vocabulary_size - 1
    if mopd.top_k is None:
        return replace(config, mopd=replace(mopd, top_k=min(most, _SERVED_TOP_K if mopd.vllm.url else _LOCAL_TOP_K)))
    if mopd.top_k > most:
        raise InputError(f"mopd.top_k: must be below the vocabulary's size, which is {most + 1}")
    return config


def open_local_teacher(config: Config, student: StartingModel, spec: PolicySpec) -> OutsideModel | None:
    """Return the teacher that runs beside the student, if there is one. It is quantised if it was trained so."""
    _check_settings(config)
    name = config.mopd.teacher
    if name is None or config.mopd.vllm.url:
        return None
    try:
        teacher = from_pretrained(
            name,
            markers=bool(student.new_markers),
            weightless=config.hardware.is_described,
            vision=vision_for_teacher(config, student),
        )
        quantize = hasattr(teacher.config, QUANTIZATION)
        check_supported(teacher.config, quantize)
    except InputError as error:
        advice = ". A vLLM server may run it: set mopd.vllm.url" if "quantised by" in str(error) else ""
        raise InputError(f"{_KEY}: {str(error).removeprefix('model: ')}{advice}") from error
    check_same_tokens(_KEY, teacher, student, config.model)
    own = replace(
        spec,
        config=teacher.config,
        quantize=quantize,
        weights_only=declares_weights_only(teacher.config),
        fast_path=config.fast_path,
        recompute=False,
    )
    own = replace(own, fast_path=own.tier != "plain")
    return OutsideModel(not_none(teacher.folder).absolute(), own, teacher.load)


def with_context(teacher: OutsideModel, max_context: int) -> OutsideModel:
    """Return the teacher for a run with this context, which it must be able to read."""
    longest = sizing.model_context(teacher.spec.config)
    if longest and longest < max_context:
        raise InputError(f"max_context: is {max_context}, and {_KEY} takes at most {longest} tokens")
    return replace(teacher, spec=replace(teacher.spec, max_context=max_context))


def open_served_teacher(config: Config, student: StartingModel) -> ServedTeacher | None:
    """Return the teacher at `mopd.vllm.url`, if there is one, after trying it."""
    server = config.mopd.vllm
    if not server.url:
        return None
    url = server.url.rstrip("/").removesuffix("/v1")
    (client,) = clients_for(VllmConfig([url], server.key_variable), config.rollout.timeout, "mopd.vllm")
    teacher = ServedTeacher(client, not_none(config.mopd.teacher), student.renderer.vocabulary_size, server.concurrency)
    if not config.hardware.is_described:
        teacher.check(student.renderer, not_none(config.max_context), not_none(config.mopd.top_k))
    return teacher


def wants_samples(config: Config, teacher: OutsideModel | None, learner_in_driver: bool) -> bool:
    """Tell whether the run's engines will sample from its teacher. Refuses a warm-up on one that they cannot."""
    if config.mopd.teacher is None or not (config.eval.teacher or "warmup" in config.stages):
        return False
    if teacher is None:
        obstacle = "it is at a server"
    elif config.rollout.vllm.urls:
        obstacle = "the servers in rollout.vllm.urls have the student"
    elif not learner_in_driver and teacher.spec.tier != "fused":
        obstacle = "the learner's ranks cannot shard it"
    else:
        return True
    if "warmup" in config.stages:
        raise InputError(f"stages: warmup needs samples of {_KEY}, and none can be drawn, since {obstacle}")
    _log.info("The teacher's own score is not measured, since %s. `ninefold eval` can measure it.", obstacle)
    return False


def check_same_tokens(key: str, teacher: StartingModel, student: StartingModel, student_name: str) -> None:
    """Refuse a teacher to which one of the student's ids means something else, or which ends a turn otherwise."""
    if not student.renderer.tokenizer.get_vocab().items() <= teacher.renderer.tokenizer.get_vocab().items():
        raise InputError(f"{key}: its vocabulary differs from that of model={student_name}")
    check_same_pictures(key, teacher, student)
    if teacher.renderer.end_of_turn != student.renderer.end_of_turn:
        # It would take the student's way of ending a turn for a mistake, and teach it never to stop.
        its_end = teacher.renderer.text([teacher.renderer.end_of_turn])
        students_end = student.renderer.text([student.renderer.end_of_turn])
        raise InputError(f"{key}: its turns end in {its_end}, and those of model={student_name} in {students_end}")


def _check_settings(config: Config) -> None:
    mopd = config.mopd
    if mopd.teacher is None:
        if mopd.vllm.url:
            raise InputError(f"{_KEY}: name the model that the server at mopd.vllm.url has")
        return
    stages = set(config.stages)
    has_given = any(expert.model for domain in config.domains.values() for expert in domain.experts.values())
    if has_given or stages & {"experts", "average"} or not stages & {"warmup", "mopd"}:
        raise InputError(
            f"{_KEY}: takes the experts' place, so `stages` needs mopd and no experts; try experiment=distill"
        )
    if mopd.vllm.url and not mopd.vllm.url.startswith(("http://", "https://")):
        raise InputError("mopd.vllm.url: must start with http:// or https://")
    if mopd.vllm.url and mopd.temperature != 1:
        raise InputError("mopd.temperature: must be 1 with mopd.vllm.url, since vLLM scores a prompt at no other")
