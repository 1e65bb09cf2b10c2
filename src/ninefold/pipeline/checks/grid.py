"""The domains and efforts that a run has."""

import logging
import re
from dataclasses import replace

from ninefold.core.errors import InputError
from ninefold.envs.catalog import FAMILIES
from ninefold.envs.custom.family import check_envs_used
from ninefold.pipeline.checks.pictures import vision_for_teacher
from ninefold.pipeline.checks.teacher import check_same_tokens
from ninefold.pipeline.config import FILE_KEYS, Config
from ninefold.rl.models.policy import meta_model, saved_tensors
from ninefold.rl.models.storage.base import StartingModel, from_pretrained
from ninefold.rl.rollout.domains import ExpertConfig

_log = logging.getLogger(__name__)


def select_grid(config: Config) -> Config:
    """Return the config with only the cells that `grid` chooses, and an expert for each."""
    used = {env for domain in config.domains.values() for env in domain.mix or [domain.env]}
    check_envs_used(config.envs.keys() - FAMILIES.keys(), used, f"domains.{next(iter(config.domains), 'NAME')}.env")
    efforts = _chosen(config, "efforts")
    domains = [name for name in _chosen(config, "domains") if _has_tasks(config, name)]
    if not domains:
        name = _chosen(config, "domains")[0]
        key = f"data.{name}" if name in FILE_KEYS else f"domains.{name}.file"
        raise InputError(f"{key}: name a file of tasks, or an environment with domains.{name}.env")
    for name in FILE_KEYS:
        if getattr(config.data, name) is not None and name not in domains:
            raise InputError(f"data.{name}: there is no such domain in this run")
    for name in domains:
        unknown = config.domains[name].experts.keys() - config.efforts.keys()
        if unknown:
            raise InputError(f"domains.{name}.experts.{min(unknown)}: is not in `efforts`; grid.efforts leaves one out")
    cells = {name: {effort: _expert(config, name, effort) for effort in efforts} for name in domains}
    return replace(
        config,
        domains={name: replace(config.domains[name], experts=experts) for name, experts in cells.items()},
        efforts={effort: config.efforts[effort] for effort in efforts},
    )


def given_experts(config: Config, student: StartingModel) -> dict[tuple[str, str], StartingModel]:
    """Open the experts that name a `model`, by domain and effort. The next effort's may be trained from one."""
    given: dict[tuple[str, str], StartingModel] = {}
    for name, domain in config.domains.items():
        for effort, expert in domain.experts.items():
            key = f"domains.{name}.experts.{effort}.model"
            if expert.model is None:
                earlier = [cell for cell in given if cell[0] == name]
                if earlier and "experts" in config.stages:
                    if config.lora.rank:
                        raise InputError(f"{key}: is needed, since LoRA cannot go on from a given expert")
                    given[earlier[-1]] = replace(given[earlier[-1]], off_ties=config.quant == "mxfp4")
                continue
            try:
                given[name, effort] = from_pretrained(expert.model, vision=vision_for_teacher(config, student))
            except InputError as error:
                raise InputError(f"{key}: {str(error).removeprefix('model: ')}") from error
            _check_like_student(key, given[name, effort], student, config.model)
    return given


def _check_like_student(key: str, expert: StartingModel, student: StartingModel, student_name: str) -> None:
    """A given expert runs in the student's place, so it must have the student's tokens and architecture."""
    check_same_tokens(key, expert, student, student_name)
    if _architecture(expert) != _architecture(student):
        raise InputError(f"{key}: its architecture differs from that of model={student_name}; mopd.teacher's may")


def _architecture(base: StartingModel) -> list[object]:
    """Return the shapes of a model's weights, and the settings that shapes do not show."""
    shapes = {name: weight.shape for name, weight in saved_tensors(meta_model(base.config)).items()}
    settings = [getattr(base.config, key, None) for key in ("model_type", "num_attention_heads", "rope_parameters")]
    return [shapes, *settings]


def _chosen(config: Config, key: str) -> list[str]:
    """Return the names that `grid` chooses among `key`, which is "domains" or "efforts"."""
    every = getattr(config, key)
    chosen = getattr(config.grid, key)
    names = list(every if chosen is None else chosen)
    if not names or len(set(names)) < len(names) or not set(names) <= set(every):
        raise InputError(f"grid.{key}: needs one or more of {', '.join(every) or f'`{key}`'}, each once")
    # Names go into the names of folders, with a hyphen between them.
    for name in names:
        if not re.fullmatch(r"\w{1,40}", name):
            raise InputError(f"{key}.{name}: a name must be up to 40 letters, digits and underscores")
    return names


def _has_tasks(config: Config, name: str) -> bool:
    domain = config.domains[name]
    given = getattr(config.data, name) if name in FILE_KEYS else None
    return bool(domain.mix) or any(source is not None for source in (given, domain.env, domain.file, domain.held_out))


def _expert(config: Config, domain: str, effort: str) -> ExpertConfig:
    """Return a cell's schedule: its own, or else that of the first domain with one for this effort."""
    if effort in config.domains[domain].experts:
        return config.domains[domain].experts[effort]
    for name, other in config.domains.items():
        if effort in other.experts:
            _log.info("domains.%s.experts.%s is not set, so it has the schedule of %s's", domain, effort, name)
            return replace(other.experts[effort], model=None)
    raise InputError(f"domains.{domain}.experts.{effort}: needs `steps` and `tau`")
