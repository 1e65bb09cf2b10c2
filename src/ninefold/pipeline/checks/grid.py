"""The domains and efforts that a run has."""

import logging
import re
from dataclasses import replace

from ninefold.core.errors import InputError
from ninefold.envs.catalog import FAMILIES
from ninefold.envs.custom.family import check_used
from ninefold.pipeline.config import FILE_KEYS, Config
from ninefold.rl.models.base import StartingModel, from_pretrained
from ninefold.rl.models.policy import meta_model, saved_tensors
from ninefold.rl.rollout.domains import ExpertConfig

_log = logging.getLogger(__name__)


def narrowed(config: Config) -> Config:
    """The config with only the cells that `grid` chooses, and an expert for each."""
    used = {env for domain in config.domains.values() for env in domain.mix or [domain.env]}
    check_used(config.envs.keys() - FAMILIES.keys(), used, f"domains.{next(iter(config.domains), 'NAME')}.env")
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
        if unknown := config.domains[name].experts.keys() - config.efforts.keys():
            raise InputError(f"domains.{name}.experts.{min(unknown)}: is not in `efforts`; grid.efforts leaves one out")
    cells = {name: {effort: _expert(config, name, effort) for effort in efforts} for name in domains}
    return replace(
        config,
        domains={name: replace(config.domains[name], experts=experts) for name, experts in cells.items()},
        efforts={effort: config.efforts[effort] for effort in efforts},
    )


def given_experts(config: Config, student: StartingModel) -> dict[tuple[str, str], StartingModel]:
    """Those that name a `model`. They run in the student's place, so they must have its shape and its tokens."""
    given: dict[tuple[str, str], StartingModel] = {}
    for name, domain in config.domains.items():
        for effort, expert in domain.experts.items():
            key = f"domains.{name}.experts.{effort}.model"
            if expert.model is None:
                if config.lora.rank and "experts" in config.stages and any(cell[0] == name for cell in given):
                    raise InputError(f"{key}: is needed, since LoRA cannot go on from a given expert")
                continue
            try:
                given[name, effort] = own = from_pretrained(expert.model)
            except InputError as error:
                raise InputError(f"{key}: {str(error).removeprefix('model: ')}") from error
            if own.renderer.tokenizer.get_vocab() != student.renderer.tokenizer.get_vocab():
                raise InputError(f"{key}: its vocabulary differs from that of model={config.model}")
            if own.renderer.end_of_turn != student.renderer.end_of_turn:
                # It would take the student's way of ending a turn for a mistake, and teach it never to stop.
                theirs, ours = (base.renderer.text([base.renderer.end_of_turn]) for base in (own, student))
                raise InputError(f"{key}: its turns end in {theirs}, and those of model={config.model} in {ours}")
            if _shape(own) != _shape(student):
                raise InputError(f"{key}: its architecture differs from that of model={config.model}")
    return given


def _shape(base: StartingModel) -> list[object]:
    sizes = {name: weight.shape for name, weight in saved_tensors(meta_model(base.config)).items()}
    return [
        sizes,
        *(getattr(base.config, key, None) for key in ("model_type", "num_attention_heads", "rope_parameters")),
    ]


def _chosen(config: Config, key: str) -> list[str]:
    every, chosen = getattr(config, key), getattr(config.grid, key)
    names = list(every if chosen is None else chosen)
    if not names or len(set(names)) < len(names) or not set(names) <= set(every):
        raise InputError(f"grid.{key}: needs one or more of {', '.join(every) or f'`{key}`'}, each once")
    # Names go into the names of folders, with a hyphen between them.
    if odd := [name for name in names if not re.fullmatch(r"\w{1,40}", name)]:
        raise InputError(f"{key}.{odd[0]}: a name must be up to 40 letters, digits and underscores")
    return names


def _has_tasks(config: Config, name: str) -> bool:
    domain = config.domains[name]
    given = getattr(config.data, name) if name in FILE_KEYS else None
    return bool(domain.mix) or any(source is not None for source in (given, domain.env, domain.file, domain.held_out))


def _expert(config: Config, domain: str, effort: str) -> ExpertConfig:
    if own := config.domains[domain].experts.get(effort):
        return own
    for name, other in config.domains.items():
        if effort in other.experts:
            _log.info("domains.%s.experts.%s is not set, so it has the schedule of %s's", domain, effort, name)
            return replace(other.experts[effort], model=None)
    raise InputError(f"domains.{domain}.experts.{effort}: needs `steps` and `tau`")
