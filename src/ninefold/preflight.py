"""Everything that can be checked and prepared before Ray starts or a weight is loaded."""

import contextlib
import importlib.util
import itertools
import logging
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import NamedTuple

from ninefold import seeds
from ninefold.config import Config
from ninefold.data import read_conversations, read_domains, read_plain_text
from ninefold.envs.agents.writing import Writing
from ninefold.envs.sources import Generated, Listed
from ninefold.envs.types import Family, Task, Tool, Unjudgeable
from ninefold.errors import InputError
from ninefold.harnesses.conversations import Conversation
from ninefold.harnesses.demonstrations import Demonstrator, Unfit, draw_briefs
from ninefold.harnesses.harness import Harness, characters
from ninefold.harnesses.messages import Opening
from ninefold.harnesses.rotation import Rotation
from ninefold.harnesses.tokens.scratch_tokenizer import byte_codec, train_tokenizer
from ninefold.harnesses.tokens.segments import Segment
from ninefold.plan import Plan
from ninefold.rl.chat.connect import connect
from ninefold.rl.cluster import Claim, Cluster, local_cpus
from ninefold.rl.domain import Domain
from ninefold.rl.judging.judge import Judge
from ninefold.rl.placement import Placement, gpus_for_ray, place
from ninefold.rl.policy.base import Base, from_pretrained
from ninefold.rl.policy.decoder import has_experts, is_hybrid, why_not_covered
from ninefold.rl.policy.hardware import choose_device, choose_precision
from ninefold.rl.policy.lora import Lora
from ninefold.rl.policy.model import PolicySpec, check_supported
from ninefold.rl.policy.scratch import SCRATCH, from_scratch
from ninefold.rl.rollout.cache import capacity
from ninefold.rl.rollout.hybrid_cache import hybrid_capacity
from ninefold.rl.stages.pretraining import pieces
from ninefold.rl.vllm.client import Server
from ninefold.settings import check_bounds

_log = logging.getLogger(__name__)
_TOKENIZER_DEMONSTRATIONS = 600
_TOKENIZER_CHARACTERS = 500_000
_GENERATED_TASKS_TO_MEASURE = 32
_SLOW_FACTOR = 100
_UNLIMITED = 1 << 30


class _Examples(NamedTuple):
    family: Family
    tasks: list[tuple[str, Task]]
    """Each with the key, or the file and row, that it comes from."""


def prepare(config: Config) -> Plan:
    _check_settings(config)
    device = choose_device(config.device)
    placement = _placement(config, device)
    domains, conversations, text = read_domains(config), read_conversations(config), read_plain_text(config)
    examples = {name: _examples(domain) for name, domain in domains.items()}
    every = list(itertools.chain(*examples.values()))
    rotation = Rotation(config.harness, [_tools(family, tasks[-1][1]) for family, tasks in every])
    judged = any(family.name == Writing.name for family, _ in every)
    judge = Judge(connect(config.judge, "judge.", device), config.judge) if judged else None
    teacher = connect(config.teacher, "teacher.", device) if config.teacher.model or config.teacher.url else None
    if config.model in SCRATCH:
        words, lines = {word for family, _ in every for word in family.words}, text[:_TOKENIZER_CHARACTERS]
        corpus = _corpus(config, domains, conversations, rotation)
        tokenizer = train_tokenizer(corpus, words, config.scratch.max_vocabulary, lines.splitlines(keepends=True))
        seed = seeds.derive(config.seed, "weights")
        base = from_scratch(config.model, config.scratch, tokenizer, config.max_context, seed)
    else:
        base = from_pretrained(config.model)
    for url in config.rollout.vllm.urls:
        Server(url, config.rollout.timeout).check(config.max_context, base.codec.vocabulary_size)
    lora = Lora(config.lora, base, config.model, seeds.derive(config.seed, "lora")) if config.lora.rank else None
    plan = Plan(
        config,
        domains,
        conversations,
        rotation,
        base,
        policy_spec(config, base, device),
        judge,
        teacher,
        placement,
        lora,
        text,
    )
    _check_lengths(plan, examples)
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
        config.learner.recompute,
    )
    needs = {"learner.ranks": config.learner.ranks > 1, "learner.recompute": config.learner.recompute}
    for stage in ("sft", "rl", "warmup", "mopd", *["pretrain"] * bool(config.data.text)):
        optim = getattr(config, stage).optim
        # A model with no biases to balance loses nothing by the setting.
        own = {"qk_clip": bool(optim.qk_clip), "balance": optim.balance and is_hybrid(base.config)}
        if config.lora.rank and (key := next((key for key in own if own[key]), None)):
            raise InputError(f"{stage}.optim.{key}: changes the base weights, which LoRA keeps fixed")
        needs |= {f"{stage}.optim.{key}": wanted for key, wanted in own.items()}
    for key, wanted in needs.items():
        if wanted and not spec.fast_path:
            raise InputError(f"{key}: needs a model on the fast path")
    if config.rollout.routing_replay and not (spec.fast_path and has_experts(base.config)):
        raise InputError("rollout.routing_replay: needs a model with experts, on the fast path")
    if spec.fast_path:
        megabytes = config.rollout.cache_megabytes
        most, states = hybrid_capacity(spec, megabytes) if is_hybrid(base.config) else (capacity(spec, megabytes), 1)
        if not states:
            raise InputError("rollout.cache_megabytes: half of it must hold at least one KDA state")
        if most < config.max_context:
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
    for name, weight in config.mopd.domain_weights.items():
        if name not in config.domains or not 1 <= weight <= 1000:
            raise InputError(f"mopd.domain_weights.{name}: needs a domain in `domains`, and a weight from 1 to 1000")
    for name, path in asdict(config.data).items():
        if path is not None and name not in ("sft", "text", *config.domains):
            raise InputError(f"data.{name}: there is no such domain in `domains`")
    if not (config.data.sft or config.teacher.model or any(domain.sft_batch for domain in config.domains.values())):
        raise InputError("data.sft: every domain's sft_batch is 0, so the cold start needs a file or a teacher")
    if urls := config.rollout.vllm.urls:
        if not config.rollout.actors == len(urls) == len(set(urls)):
            raise InputError(
                f"rollout.actors: each needs a server of its own in rollout.vllm.urls, which has {len(urls)}"
            )
        if config.rollout.routing_replay:
            raise InputError("rollout.routing_replay: needs the built-in engine")
    if config.lora.rank and not importlib.util.find_spec("peft"):
        raise InputError("lora.rank: needs peft; install it with `pip install '.[lora]'`")


def _placement(config: Config, device: str) -> Placement:
    nodes = [Claim(local_cpus(), len(gpus_for_ray(config.placement, device)))]
    if config.ray.address is not None:
        with Cluster(config.ray) as cluster:
            nodes = cluster.nodes()
    wanted = replace(config.placement, chains=min(config.placement.chains, len(config.domains)))
    placement = place(wanted, config.rollout, config.learner, nodes, device == "cuda")
    if placement.chains < wanted.chains:
        _log.warning("There is room for only %d of placement.chains=%d at once.", placement.chains, wanted.chains)
    return placement


def _examples(domain: Domain) -> list[_Examples]:
    """Every row of a file, or a sample of the hardest generated tasks."""
    found = []
    for origin, own, shown in zip(domain.origins, domain.source.sources, domain.sft_source.sources, strict=True):
        if isinstance(own, Generated) and isinstance(shown, Generated):
            rng, level, family = seeds.stream("examples"), max(*own.levels, *shown.levels), own.family
            tasks = [family.generate(rng, level) for _ in range(_affordable(_GENERATED_TASKS_TO_MEASURE, family.slow))]
            found.append(_Examples(family, [(origin, task) for task in tasks]))
        elif isinstance(own, Listed):
            for name, family in own.families.items():
                rows = [(f"{origin}, row {row}", task) for row, task in enumerate(own.tasks) if task.env == name]
                found.append(_Examples(family, rows))
    return found


def _affordable(count: int, slow: bool) -> int:
    return max(1, count // _SLOW_FACTOR) if slow else count


def _tools(family: Family, task: Task) -> tuple[Tool, ...]:
    with contextlib.closing(family.open(task)) as env:
        return env.tools


def _corpus(
    config: Config, domains: dict[str, Domain], conversations: list[Conversation], rotation: Rotation
) -> Iterator[Segment]:
    efforts, rng = list(config.efforts.values()), seeds.stream(config.seed, "tokenizer")
    demonstrator = Demonstrator(byte_codec(), _UNLIMITED)
    for domain in domains.values():
        shown = demonstrator.stream(domain.sft_source, draw_briefs(domain.sft_source, rotation, efforts, rng))
        slow = any(family.slow for family in domain.source.families.values())
        yield from itertools.chain(*itertools.islice(shown, _affordable(_TOKENIZER_DEMONSTRATIONS, slow)))
    yield from (talk.segment(rotation.draw(rng), byte_codec(), rng.choice(efforts)) for talk in conversations)


def _check_lengths(plan: Plan, examples: dict[str, list[_Examples]]) -> None:
    """No task or conversation is ever cut to fit, so what cannot fit is refused now."""
    config = plan.config
    if config.max_context > (most := getattr(plan.base.config, "max_position_embeddings", config.max_context)):
        raise InputError(f"max_context: the model takes at most {most} tokens")
    if plan.text:
        longest, counts = max(config.pretrain.contexts), map(len, map(plan.base.codec.plain, pieces(plan.text)))
        if not any(total >= longest for total in itertools.accumulate(counts)):
            raise InputError(f"data.text: {config.data.text} is shorter than a context of {longest} tokens")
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
        for family, tasks in examples[name]:
            tools, reply_cap = _tools(family, tasks[0][1]), domain.config.caps(family.name)[1]
            # With no tools, harnesses differ only in the length of their prompts.
            telling = harnesses if tools else [max(harnesses, key=prompt_length)]
            trials = list(itertools.product(tasks, telling))
            if family.slow:
                # Each task and each harness once, rather than every pair.
                pairs = zip(itertools.cycle(tasks), itertools.cycle(telling))
                trials = list(itertools.islice(pairs, max(len(tasks), len(telling))))
            for (where, task), harness in trials:
                try:
                    segments = demonstrator.demonstrate(family, task, harness, effort, 1.0)
                except (Unfit, Unjudgeable) as error:
                    raise InputError(f"{where}: {error} (harness {harness.name})") from error
                if tools and reply_cap and (spent := sum(len(segment.sampled) for segment in segments)) > reply_cap:
                    raise InputError(
                        f"domains.{name}.max_reply_tokens: is {reply_cap}, and calls count towards it. "
                        f"Solving a {family.name} task takes {spent}"
                    )
