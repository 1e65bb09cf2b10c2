"""Everything that can be checked and prepared before Ray starts or a weight is loaded."""

import contextlib
import itertools
import logging
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from ninefold import seeds
from ninefold.config import Config
from ninefold.envs.catalog import FAMILIES, families
from ninefold.envs.jsonl import read_rows
from ninefold.envs.sources import HELD_OUT_ONE_IN, Generated, Listed, split_of
from ninefold.envs.task_files import Families, read_tasks
from ninefold.envs.types import Family, Task, Tool, Unjudgeable
from ninefold.errors import InputError
from ninefold.harnesses.conversations import Conversation, conversation_from_row
from ninefold.harnesses.demonstrations import Demonstrator, Unfit
from ninefold.harnesses.harness import Harness, characters
from ninefold.harnesses.messages import Opening
from ninefold.harnesses.rotation import Rotation
from ninefold.harnesses.tokens.scratch_tokenizer import byte_codec, train_tokenizer
from ninefold.harnesses.tokens.segments import Segment
from ninefold.rl.domain import Domain, DomainConfig
from ninefold.rl.policy.base import SCRATCH, Base, from_pretrained, from_scratch
from ninefold.rl.policy.decoder import has_experts, why_not_covered
from ninefold.rl.policy.hardware import choose_device, choose_precision, keep_freed_memory
from ninefold.rl.policy.model import Policy, PolicySpec, check_supported
from ninefold.rl.rollout.cache import capacity
from ninefold.rl.rollout.cluster import check_cpus, local_cpus
from ninefold.rl.rollout.pool import Pool
from ninefold.rl.stages.store import digest_files
from ninefold.rl.stages.workbench import Workbench
from ninefold.rl.tracking import Tracker
from ninefold.settings import check_bounds

_log = logging.getLogger(__name__)
_TOKENIZER_DEMONSTRATIONS = 600
_GENERATED_TASKS_TO_MEASURE = 32
_SLOW_FACTOR = 100
_UNLIMITED = 1 << 30


@dataclass(frozen=True)
class Plan:
    config: Config
    domains: dict[str, Domain]
    conversations: list[Conversation]
    rotation: Rotation
    base: Base
    spec: PolicySpec

    @contextlib.contextmanager
    def workbench(self) -> Iterator[Workbench]:
        config, codec = self.config, self.base.codec
        keep_freed_memory()
        tracker = Tracker(config.wandb, Path(config.run_dir), codec, asdict(config))
        with contextlib.closing(Pool(config.rollout, config.ray, codec, families(config.sandbox))) as pool:
            yield Workbench(
                config.seed,
                Policy(self.spec),
                codec,
                pool,
                self.rotation,
                self.domains,
                config.efforts,
                config.max_context,
                config.probe,
                tracker,
            )


def prepare(config: Config) -> Plan:
    _check_settings(config)
    device = choose_device(config.device)
    known = families(config.sandbox)
    domains = {
        name: _domain(name, own, getattr(config.data, name, None), known) for name, own in config.domains.items()
    }
    conversations = [] if config.data.sft is None else read_rows(_file("sft", config.data.sft), conversation_from_row)
    rotation = Rotation(config.harness, [_tools(domain, _examples(domain)[-1]) for domain in domains.values()])
    if config.model == SCRATCH:
        words = {word for domain in domains.values() for word in domain.source.family.words}
        tokenizer = train_tokenizer(
            _corpus(config, domains, conversations, rotation), words, config.scratch.max_vocabulary
        )
        base = from_scratch(config.scratch, tokenizer, config.max_context, seeds.derive(config.seed, "weights"))
    else:
        base = from_pretrained(config.model)
    plan = Plan(config, domains, conversations, rotation, base, policy_spec(config, base, device))
    _check_lengths(plan)
    return plan


def policy_spec(config: Config, base: Base, device: str) -> PolicySpec:
    quantize = config.quant != "none"
    check_supported(base.config, quantize)
    if reason := why_not_covered(base.config):
        _log.warning(
            "%s trains on the plain path, which is several times slower. Of the fast one, %s.", config.model, reason
        )
    spec = PolicySpec(
        base.config,
        base.codec.vocabulary_size,
        quantize,
        choose_precision(config.precision, device),
        device,
        config.micro_batch_tokens,
        config.fast_path and not reason,
        config.share_prefixes,
    )
    if config.rollout.routing_replay and not (spec.fast_path and has_experts(base.config)):
        raise InputError("rollout.routing_replay: needs a model with experts, on the fast path")
    if spec.fast_path and (most := capacity(spec, config.rollout.cache_megabytes)) < config.max_context:
        raise InputError(f"rollout.cache_megabytes: holds {most} tokens, and max_context is {config.max_context}")
    return spec


def _check_settings(config: Config) -> None:
    check_bounds(config)
    for key in ("domains", "efforts", "model", "run_dir"):
        if not getattr(config, key):
            raise InputError(f"{key}: must not be empty")
    for name, domain in config.domains.items():
        if set(domain.experts) != set(config.efforts):
            raise InputError(f"domains.{name}.experts: needs exactly the efforts {', '.join(config.efforts)}")
        highest = FAMILIES[domain.env].max_level
        for key, levels in (("levels", domain.levels), ("sft_levels", domain.sft_levels)):
            if not levels or max(levels) > highest:
                raise InputError(f"domains.{name}.{key}: needs one or more levels from 1 to {highest}")
    for name, weight in config.mopd.domain_weights.items():
        if name not in config.domains or not 1 <= weight <= 1000:
            raise InputError(f"mopd.domain_weights.{name}: needs a domain in `domains`, and a weight from 1 to 1000")
    for name, path in asdict(config.data).items():
        if path is not None and name not in ("sft", *config.domains):
            raise InputError(f"data.{name}: there is no such domain in `domains`")
    if config.data.sft is None and not any(domain.sft_batch for domain in config.domains.values()):
        raise InputError("data.sft: every domain's sft_batch is 0, so the cold start needs a file")
    if config.ray.address is None:
        check_cpus(config.rollout.actors * config.rollout.cpus_per_actor, local_cpus())


def _file(key: str, path: str) -> Path:
    if not Path(path).is_file():
        raise InputError(f"data.{key}: there is no file {path!r}")
    return Path(path)


def _domain(name: str, config: DomainConfig, path: str | None, known: Families) -> Domain:
    family = known[config.env]
    if path is None:
        return Domain(name, config, Generated(family, config.levels), Generated(family, config.sft_levels))
    tasks = read_tasks(path if Path(path).is_dir() else _file(name, path), known)
    family = known[tasks[0].env] if known[tasks[0].env].domain == family.domain else family
    for row, task in enumerate(tasks):
        if task.env != family.name:
            raise InputError(f"{path}, row {row}: a {task.env} task, but data.{name} takes {family.name} tasks")
    held_out = sum(split_of(task.key) == "held_out" for task in tasks)
    if held_out in (0, len(tasks)):
        raise InputError(f"data.{name}: {path} has too few rows to both train and hold out one in {HELD_OUT_ONE_IN}")
    repeats = len(tasks) - len({task.key for task in tasks})
    _log.info("data.%s: %d rows to train on, %d held out, %d repeats", name, len(tasks) - held_out, held_out, repeats)
    digest = digest_files([Path(path), *Path(path).rglob("*")])
    return Domain(name, config, Listed(family, tasks), Listed(family, tasks), digest)


def _examples(domain: Domain) -> list[Task]:
    """Every row of a file, or a sample of the hardest generated tasks."""
    if isinstance(domain.source, Listed):
        return list(domain.source.tasks)
    rng, level = seeds.stream("examples"), max(*domain.config.levels, *domain.config.sft_levels)
    family = domain.source.family
    return [family.generate(rng, level) for _ in range(_affordable(_GENERATED_TASKS_TO_MEASURE, family))]


def _affordable(count: int, family: Family) -> int:
    return max(1, count // _SLOW_FACTOR) if family.slow else count


def _tools(domain: Domain, task: Task) -> tuple[Tool, ...]:
    with contextlib.closing(domain.source.family.open(task)) as env:
        return env.tools


def _corpus(
    config: Config, domains: dict[str, Domain], conversations: list[Conversation], rotation: Rotation
) -> Iterator[Segment]:
    efforts, rng = list(config.efforts.values()), seeds.stream(config.seed, "tokenizer")
    demonstrator = Demonstrator(byte_codec(), _UNLIMITED)
    for domain in domains.values():
        shown = demonstrator.stream(domain.sft_source, rotation, efforts, rng)
        yield from itertools.chain(
            *itertools.islice(shown, _affordable(_TOKENIZER_DEMONSTRATIONS, domain.source.family))
        )
    yield from (talk.segment(rotation.draw(rng), byte_codec(), rng.choice(efforts)) for talk in conversations)


def _check_lengths(plan: Plan) -> None:
    """No task or conversation is ever cut to fit, so what cannot fit is refused now."""
    config = plan.config
    if config.max_context > (most := getattr(plan.base.config, "max_position_embeddings", config.max_context)):
        raise InputError(f"max_context: the model takes at most {most} tokens")
    harnesses, effort = plan.rotation.examples(), max(config.efforts.values(), key=len)
    for harness in harnesses:
        limit = characters(harness.truncation.limit, config.max_context)
        if long := [skill.name for skill in harness.skills.library if len(skill.body) > limit]:
            _log.warning(
                "Harness %s cuts results at %d characters, and the skill %s is longer.", harness.name, limit, long[0]
            )
    for (row, conversation), harness in itertools.product(enumerate(plan.conversations), harnesses):
        if (length := len(conversation.segment(harness, plan.base.codec, effort).tokens)) > config.max_context:
            raise InputError(
                f"{config.data.sft}, row {row}: needs {length} tokens, and max_context is {config.max_context}"
            )
    demonstrator = Demonstrator(plan.base.codec, config.max_context)

    def prompt_length(harness: Harness) -> int:
        return len(plan.base.codec.opening(Opening(f"{harness.prompt}\n\n{harness.instructions.text}", "")))

    for name, domain in plan.domains.items():
        tasks = _examples(domain)
        # With no tools, harnesses differ only in the length of their prompts.
        telling = harnesses if _tools(domain, tasks[0]) else [max(harnesses, key=prompt_length)]
        trials = list(itertools.product(enumerate(tasks), telling))
        if domain.source.family.slow:
            # Each task and each harness once, rather than every pair.
            pairs = zip(itertools.cycle(enumerate(tasks)), itertools.cycle(telling))
            trials = list(itertools.islice(pairs, max(len(tasks), len(telling))))
        for (row, task), harness in trials:
            try:
                demonstrator.demonstrate(domain.source.family, task, harness, effort, 1.0)
            except (Unfit, Unjudgeable) as error:
                where = f"{getattr(config.data, name)}, row {row}" if domain.file_digest else f"domains.{name}.levels"
                raise InputError(f"{where}: {error} (harness {harness.name})") from error
