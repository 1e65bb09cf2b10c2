"""Deciding whether a run's model reads pictures, and refusing the settings that cannot go with that."""

from collections.abc import Iterable

from PIL import Image

from ninefold.core.errors import InputError
from ninefold.data.pictures.picture import picture_from_image
from ninefold.pipeline.checks.examples import Examples
from ninefold.pipeline.config import Config
from ninefold.pipeline.datasets import RunData
from ninefold.rl.models.k3.configuration import K3MiniConfig
from ninefold.rl.models.storage.base import StartingModel
from ninefold.rl.models.vision.config import VisionConfig
from ninefold.rl.models.vision.pretrained import LANGUAGE_MODELS

_MODELS = f"Pictures need {K3MiniConfig.model_type}, or a pretrained model of the type {' or '.join(LANGUAGE_MODELS)}"
_SIZES_TO_COMPARE = ((40, 30), (700, 1500))


def first_pictures(data: RunData, examples: Iterable[Examples]) -> str | None:
    """Return the first place in a run's prompts that has a picture, as a message names it, or None."""
    for table in data.tables:
        for row, task in table.numbered():
            if task.pictures:
                return f"{table.source}, row {row}"
    for row, conversation in data.conversations.numbered() if data.conversations else ():
        if conversation.pictures:
            return f"data.sft, row {row}"
    for each in examples:
        if any(task.pictures for task in each.tasks):
            return f"a {each.family.name} task"
    return None


def scratch_encoder(config: Config, with_pictures: str | None) -> VisionConfig | None:
    """Return the encoder's sizes for a model from scratch, or None if it is to have no encoder."""
    vision = config.vision
    wanted = bool(with_pictures) if vision.enabled is None else vision.enabled
    if wanted and config.model != K3MiniConfig.model_type:
        raise _no_encoder(config, with_pictures)
    if with_pictures and not wanted:
        raise _no_encoder(config, with_pictures)
    if vision.processor:
        raise InputError("vision.processor: is for a pretrained model")
    return vision if wanted else None


def check_pictures(config: Config, base: StartingModel, with_pictures: str | None) -> None:
    """Refuse pictures that the model cannot read, and an encoder beside anything that would lose its pictures."""
    if not base.renderer.pictures:
        if with_pictures or config.vision.enabled:
            raise _no_encoder(config, with_pictures)
        return
    text_only = {
        "rollout.vllm.urls": config.rollout.vllm.urls,
        "mopd.vllm.url": config.mopd.vllm.url,
        "teacher.model": config.teacher.model or config.teacher.url,
    }
    for key in filter(text_only.get, text_only):
        raise InputError(f"{key}: cannot be sent pictures. If the run has none, set vision.enabled=false")
    if config.lora.rank and config.vision.frozen is False:
        raise InputError("vision.frozen: LoRA leaves the encoder as it is")


def is_encoder_frozen(config: Config, base: StartingModel) -> bool:
    """Work out `vision.frozen`."""
    if config.vision.frozen is None:
        return bool(base.folder or config.lora.rank)
    return config.vision.frozen


def vision_for_teacher(config: Config, student: StartingModel) -> VisionConfig:
    """Return the settings under which a teacher or a given expert reads pictures as the student does."""
    return config.vision if student.renderer.pictures else VisionConfig(enabled=False)


def check_same_pictures(key: str, teacher: StartingModel, student: StartingModel) -> None:
    """Refuse a teacher that would give a picture other tokens than the student does."""
    own = student.renderer.pictures
    other = teacher.renderer.pictures
    if own is None:
        return
    if other is None:
        raise InputError(
            f"{key}: reads no pictures, and the student does. If the run has none, set vision.enabled=false"
        )
    pictures = [picture_from_image(Image.new("RGB", size)) for size in _SIZES_TO_COMPARE]
    if any(own.expansion(picture) != other.expansion(picture) for picture in pictures):
        raise InputError(f"{key}: cuts a picture into other tokens than the student does")


def _no_encoder(config: Config, with_pictures: str | None) -> InputError:
    if config.vision.enabled is False:
        return InputError(f"vision.enabled: is false, and {with_pictures} has a picture")
    cause = f"{with_pictures} has a picture" if with_pictures else "vision.enabled is true"
    return InputError(
        f"model: {config.model} reads only text, and {cause}. {_MODELS}. data.ignore_columns can leave a column out"
    )
