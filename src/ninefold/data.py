"""From the config to each domain's tasks, and to the cold start's conversations."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ninefold.config import Config
from ninefold.envs.agents.writing import Writing, can_be_shown
from ninefold.envs.catalog import families
from ninefold.envs.general.corpus import documents
from ninefold.envs.general.gym import Gym
from ninefold.envs.jsonl import read_rows, read_text
from ninefold.envs.sources import HELD_OUT_ONE_IN, Generated, Listed, Mixed, Source, split_of
from ninefold.envs.task_files import Families, read_tasks
from ninefold.envs.types import Family
from ninefold.errors import InputError
from ninefold.harnesses.conversations import Conversation, conversation_from_row
from ninefold.rl.chat.connect import identity
from ninefold.rl.disk import digest_files
from ninefold.rl.domain import Domain, PartConfig
from ninefold.rl.policy.scratch import SCRATCH
from ninefold.rl.stages import pretraining

_log = logging.getLogger(__name__)


class _Part(NamedTuple):
    source: Source
    sft_source: Source
    origin: str
    identity: list[Any]
    sft_identity: list[Any]


def read_conversations(config: Config) -> list[Conversation]:
    if config.data.sft is not None and not Path(config.data.sft).is_file():
        raise InputError(f"data.sft: there is no file {config.data.sft!r}")
    return [] if config.data.sft is None else read_rows(config.data.sft, conversation_from_row)


def read_plain_text(config: Config) -> str:
    """Empty if there is no `data.text`."""
    if (name := config.data.text) is None:
        return ""
    if config.model not in SCRATCH or config.lora.rank:
        raise InputError(f"data.text: is for {' or '.join(SCRATCH)}, without LoRA")
    if not config.pretrain.contexts or max(config.pretrain.contexts) > config.max_context:
        raise InputError(f"pretrain.contexts: needs one or more lengths, up to max_context={config.max_context}")
    if not Path(name).is_file():
        raise InputError(f"data.text: there is no file {name!r}")
    if Path(name).stat().st_size > pretraining.MAX_BYTES:
        raise InputError(f"data.text: {name} is over the limit of {pretraining.MAX_BYTES >> 20} MB")
    if not (text := read_text(Path(name))).strip():
        raise InputError(f"data.text: {name} is empty")
    return text


def read_domains(config: Config) -> dict[str, Domain]:
    known = families(config.sandbox, config.gym)
    return {name: _domain(config, name, known) for name in config.domains}


def _domain(config: Config, name: str, known: Families) -> Domain:
    own, key = config.domains[name], f"domains.{name}"
    if unknown := own.mix.keys() - known.keys():
        raise InputError(f"{key}.mix.{min(unknown)}: must be one of {', '.join(known)}")
    if (path := getattr(config.data, name, None)) is not None:
        kinds = {known[env].domain for env in own.mix or [own.env]}
        allowed = {env: family for env, family in known.items() if family.domain in kinds}
        parts, weights = [_listed(f"data.{name}", path, allowed, known)], [1.0]
    else:
        parts, weights = [], [part.weight for part in own.mix.values()] or [1.0]
        for env, part in (own.mix or {own.env: PartConfig()}).items():
            where = f"{key}.mix.{env}" if own.mix else key
            if part.file is not None:
                parts.append(_listed(f"{where}.file", part.file, {env: known[env]}, known))
            else:
                levels = own.levels if part.levels is None else part.levels
                shown = part.sft_levels if part.sft_levels is not None else part.levels or own.sft_levels
                parts.append(_generated(config, where, known[env], replace(part, levels=levels, sft_levels=shown)))
    sources, sft_sources, origins, identities, sft_identities = map(list, zip(*parts, strict=True))
    source, judge = Mixed(sources, weights), config.judge
    if Writing.name in source.families:
        identities.append([identity(judge), judge.max_tokens, judge.sigma, judge.opponents])
    sft_source = Mixed(sft_sources, weights)
    return Domain(name, own, source, sft_source, origins, [identities, weights], [sft_identities, weights])


def _generated(config: Config, key: str, family: Family, part: PartConfig) -> _Part:
    levels, sft_levels = part.levels or [], part.sft_levels or []
    for name, chosen in (("levels", levels), ("sft_levels", sft_levels)):
        if not chosen or max(chosen) > family.max_level:
            raise InputError(f"{key}.{name}: needs one or more levels from 1 to {family.max_level}")
    what: list[Any] = [family.name]
    if isinstance(family, Gym):
        family.check()
        what.append(config.gym)
    sources = Generated(family, levels), Generated(family, sft_levels)
    return _Part(*sources, f"{key}.levels", [*what, levels], [*what, sft_levels])


def _listed(key: str, path: str, allowed: Families, known: Families) -> _Part:
    if not Path(path).exists():
        raise InputError(f"{key}: there is no file {path!r}")
    tasks = read_tasks(path, known)
    for row, task in enumerate(tasks):
        if task.env not in allowed:
            raise InputError(f"{path}, row {row}: a {task.env} task, but {key} takes {', '.join(allowed)}")
    held_out = sum(split_of(task.key) == "held_out" for task in tasks)
    if held_out in (0, len(tasks)):
        raise InputError(f"{key}: {path} has too few rows to both train and hold out one in {HELD_OUT_ONE_IN}")
    repeats = len(tasks) - len({task.key for task in tasks})
    _log.info("%s: %d rows to train on, %d held out, %d repeats", key, len(tasks) - held_out, held_out, repeats)
    corpora = {task.data["corpus"] for task in tasks if "corpus" in task.data}
    files = [Path(path), *Path(path).rglob("*"), *(file for folder in corpora for file in documents(Path(folder)))]
    present, digest = {task.env: known[task.env] for task in tasks}, [digest_files(files)]
    return _Part(Listed(present, tasks), Listed(present, list(filter(can_be_shown, tasks))), path, digest, digest)
