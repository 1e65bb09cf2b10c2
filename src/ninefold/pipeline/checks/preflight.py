"""Everything that can be checked and prepared before Ray starts or a weight is loaded."""

import contextlib
import importlib.util
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from ninefold.core import seeds
from ninefold.core.cluster import Cluster
from ninefold.core.errors import InputError
from ninefold.core.settings import check_bounds, not_none
from ninefold.core.user_code.targets import user_code_errors
from ninefold.envs.coding.terminal import TerminalEnv
from ninefold.envs.general import gathering
from ninefold.harnesses.conversations import Conversation
from ninefold.harnesses.demonstrations import Demonstrator, Draft, draw_demonstration_specs
from ninefold.harnesses.harness import NATIVE
from ninefold.harnesses.loading import PLAIN
from ninefold.harnesses.rotation import Rotation
from ninefold.harnesses.tokens.renderer import Renderer
from ninefold.harnesses.tokens.scratch_tokenizer import byte_renderer, train_tokenizer
from ninefold.harnesses.tokens.segments import Segment
from ninefold.pipeline.checks import sizing
from ninefold.pipeline.checks.algorithms import check_tasks, load_algorithms
from ninefold.pipeline.checks.coverage import log_coverage
from ninefold.pipeline.checks.dry_run import DryRun
from ninefold.pipeline.checks.examples import Examples, affordable_count, examples_of
from ninefold.pipeline.checks.grid import given_experts, select_grid
from ninefold.pipeline.checks.match_cost import matched
from ninefold.pipeline.checks.model_support import policy_spec, within_cache
from ninefold.pipeline.checks.object_store import check_object_store
from ninefold.pipeline.checks.pictures import check_pictures, first_pictures, scratch_encoder
from ninefold.pipeline.checks.teacher import (
    open_local_teacher,
    open_served_teacher,
    wants_samples,
    with_context,
    with_top_k,
)
from ninefold.pipeline.config import Config
from ninefold.pipeline.datasets import RunData, Sources
from ninefold.pipeline.memory.fitting import with_cache, with_teachers
from ninefold.pipeline.memory.holdings import local_llms
from ninefold.pipeline.memory.model import model_sizes
from ninefold.pipeline.memory.plan import Setup, with_outside_teacher
from ninefold.pipeline.memory.workload import data_sizes
from ninefold.pipeline.plan import Plan
from ninefold.pipeline.run_folder import safeguards
from ninefold.rl.algorithms.judging.judge import Judge
from ninefold.rl.algorithms.pretraining import gathering_lines
from ninefold.rl.inference.clients.connect import connect
from ninefold.rl.inference.clients.types import ClientConfig, LLMClient
from ninefold.rl.inference.vllm.checks import check_servers
from ninefold.rl.models.lora import Lora
from ninefold.rl.models.policy import PolicySpec
from ninefold.rl.models.scratch import SCRATCH_MODELS, from_scratch
from ninefold.rl.models.storage.base import StartingModel, from_pretrained
from ninefold.rl.models.vision.config import VisionConfig
from ninefold.rl.models.vision.moonvit import MoonViTFormat
from ninefold.rl.rollout.domains import Domain
from ninefold.rl.training.nodes import Node, cluster_nodes, device_of, local_nodes
from ninefold.rl.training.placement import Placement, place

_log = logging.getLogger(__name__)
_TOKENIZER_DEMONSTRATIONS = 600
_TOKENIZER_CHARACTERS = 500_000
_UNLIMITED = 1 << 30


def prepare(config: Config, *, training: bool = True, nodes: Sequence[Node] | None = None) -> Plan:
    """Check a config, read its data, and work out the settings that it leaves unset.

    `nodes` describes the hardware, the driver's node first. Without it, this machine or the cluster is looked at.
    """
    check_bounds(config)
    config = sizing.with_first_sizes(select_grid(config))
    _check_settings(config)
    config.hardware.check(only_planning=nodes is not None)
    # Described machines have no weights to load and no servers to reach.
    offline = config.hardware.is_described
    if training:
        safeguards.check_inputs(Path(config.run_dir), asdict(config))
    placement = _placement(config, nodes or _find_nodes(config))
    algorithms = load_algorithms(config)

    # The tasks, and what they need: harnesses, a judge and a teacher.
    data = RunData(config, training=training)
    examples_by_domain = examples_of(data)
    examples = list(itertools.chain(*examples_by_domain.values()))
    with_tools = frozenset(each.family.name for each in examples if each.tools or each.family.brings_agent)
    envs = [each.family.name for each in examples]
    # A program brings its own tools, so its tasks must need no others.
    workspaces = {each.family.name for each in examples if each.tools == TerminalEnv.tools}
    own_agents = {each.family.name for each in examples if each.family.brings_agent}
    rotation = Rotation(config.harness, [each.tools for each in examples], workspaces, own_agents)
    rotation.check_programs(envs)
    uses_judge = any(each.family.uses_judge for each in examples)
    judge = Judge(_client(config.judge, "judge", placement, offline), config.judge) if uses_judge else None
    has_teacher = config.teacher.model or config.teacher.url
    teacher = _client(config.teacher, "teacher", placement, offline) if has_teacher else None

    # The model.
    with_pictures = first_pictures(data, examples)
    if config.model in SCRATCH_MODELS:
        base = _new_model(config, data, examples, rotation, scratch_encoder(config, with_pictures))
    else:
        markers = _needs_markers(config, rotation, bool(with_tools))
        arguments = config.chat_template_kwargs
        base = from_pretrained(
            config.model, markers=markers, template_arguments=arguments, weightless=offline, vision=config.vision
        )
        base = replace(base, off_ties=training and config.quant == "mxfp4")
        if _uses_native_tools(config, data, rotation, bool(with_tools)):
            base.renderer.chat.check_tools()
    check_pictures(config, base, with_pictures)
    if not config.harness.rotate:
        # Only now, so that a tokenizer from scratch knows the other harnesses' words, as a pretrained one would.
        rotation.fix(rotation.draw_for_all(seeds.stream(config.seed, "one harness"), envs))
    has_lora = config.lora.rank and not offline
    lora = Lora(config.lora, base, config.model, seeds.derive(config.seed, "lora")) if has_lora else None
    spec = policy_spec(replace(config, precision=placement.precision(config.precision)), base, placement.device)
    _check_learner(config, placement, spec)
    given = given_experts(config, base) if training and not offline else {}
    config = with_top_k(config, base)
    local_teacher = open_local_teacher(config, base, spec) if training else None
    samples_teacher = training and wants_samples(config, local_teacher, placement.learner_in_driver)

    # The lengths, from measuring the tasks.
    window = sizing.widest_context(config, base)
    model_context = sizing.model_context(base.config)
    if model_context and window > model_context:
        raise InputError(f"max_context: the model takes at most {model_context} tokens")
    measured = DryRun(config, base, rotation, window, training=training).check(data, examples_by_domain)
    # A user's turns take room as tools' results do.
    multi_turn = with_tools | {each.family.name for each in examples if each.family.has_user_turns}
    sft_context = sizing.sft_context(config, base, measured, multi_turn)
    config = sizing.with_lengths(config, base, measured, multi_turn)
    llm_bytes = local_llms([judge.client if judge else None, teacher], placement.driver.device.gpu is not None)
    sizes = data_sizes(config, measured, multi_turn, data.sources())
    memory = Setup(config, spec, placement, model_sizes(base.config, spec.quantize), sizes, llm_bytes)
    if local_teacher:
        local_teacher = with_context(local_teacher, not_none(config.max_context))
        memory = with_outside_teacher(memory, local_teacher.spec, samples_teacher)
    memory = memory if training else replace(memory, kinds={"eval"})
    config = with_cache(with_teachers(memory))
    # With no max_context, nothing would bound a micro-batch whose samples share a long prompt.
    spec = within_cache(config, replace(spec, max_context=config.max_context))
    check_object_store(config, spec, placement)
    if local_teacher and samples_teacher:
        local_teacher = replace(local_teacher, spec=within_cache(config, local_teacher.spec))
        check_object_store(config, local_teacher.spec, placement)
    served_teacher = open_served_teacher(config, base) if training else None
    if not offline:
        check_servers(config.rollout.vllm, spec, not_none(config.max_context), config.ranks_on_loopback)

    # The schedule, from the rows that are left.
    if training:
        conversations = sum(1 for _ in data.conversations or ())
        config = sizing.with_steps(config, data.sources(), conversations)
        config = matched(sizing.with_rates(config, base))
    domains = data.domains(config.domains, with_tools)
    if training:
        config = _without_idle_cold_start(config, data, domains)
        _check_stages(config, domains)
        check_tasks(config, data, domains)
        log_coverage(config, data, domains)
    if config.model not in SCRATCH_MODELS:
        caps = ", ".join(f"{domain.max_tokens} in {name}" for name, domain in config.domains.items())
        _log.info("max_context is %d, and max_tokens %s.", config.max_context, caps)
    memory = replace(memory, config=config, spec=spec)
    return Plan(
        config=config,
        data=data,
        domains=domains,
        rotation=rotation,
        base=base,
        spec=spec,
        judge=judge,
        teacher=teacher,
        placement=placement,
        lora=lora,
        given=given,
        sft_context=sft_context,
        memory=memory,
        algorithms=algorithms,
        outside_teacher=local_teacher or served_teacher,
        sampled_teacher=local_teacher if samples_teacher else None,
    )


def _new_model(
    config: Config, data: RunData, examples: list[Examples], rotation: Rotation, vision: VisionConfig | None
) -> StartingModel:
    """Build a model of random weights, with a tokenizer trained on the run's own text."""
    words = {word for each in examples for word in each.family.words}
    lines = data.text[:_TOKENIZER_CHARACTERS].splitlines(keepends=True)
    if config.pretrain.gathering:
        words.update(gathering.NAMES)
        lines += gathering_lines()
    sources = data.sources().values()
    pictures = MoonViTFormat(vision.patch) if vision else None
    has_user_code = config.envs or config.harness.modules
    with user_code_errors("envs") if has_user_code else contextlib.nullcontext():
        corpus = list(_tokenizer_corpus(config, sources, data.conversations or (), rotation, byte_renderer(pictures)))
    tokenizer = train_tokenizer(corpus, words, config.scratch.max_vocabulary, lines, pictures)
    seed = seeds.derive(config.seed, "weights")
    return from_scratch(config.model, config.scratch, tokenizer, not_none(config.max_context), seed, vision)


def _needs_markers(config: Config, rotation: Rotation, with_tools: bool) -> bool:
    """Whether a run adds tokens to the model. RL in the model's own format leaves its vocabulary alone."""
    has_given = any(expert.model for domain in config.domains.values() for expert in domain.experts.values())
    if "sft" in config.stages or has_given:
        return True
    if all(harness.format == NATIVE for harness in rotation.examples()):
        return False
    return with_tools or config.harness.train not in ([PLAIN], [NATIVE])


def _uses_native_tools(config: Config, data: RunData, rotation: Rotation, with_tools: bool) -> bool:
    """Whether any tool call will be written in the model's own syntax."""
    formats = {harness.format for harness in rotation.examples()} | set(config.harness.sampler.formats)
    return NATIVE in formats and (with_tools or any(each.tools for each in data.conversations or ()))


def _has_cold_start(config: Config, domains: dict[str, Domain]) -> bool:
    """Whether there is anything to imitate."""
    sources = [domain.sft_source for domain in domains.values() if domain.config.sft_batch]
    shown = any(next(source.draw(seeds.stream(), "train"), None) for source in sources)
    return bool(shown or config.data.sft or config.teacher.model)


def _without_idle_cold_start(config: Config, data: RunData, domains: dict[str, Domain]) -> Config:
    """Drop the `sft` stage of a pretrained model whose data has only bare answers, so that it goes straight to RL."""
    later = [stage for stage in config.stages if stage != "sft"]
    if later == config.stages or not later or config.model in SCRATCH_MODELS or _has_cold_start(config, domains):
        return config
    for domain in domains.values():
        task = next(domain.source.draw(seeds.stream(), "train"))
        if not data.withholds(data.families[task.env], task):
            return config
    _log.info("There is no cold start, since no task has a worked solution. data.bare_answers=true would make one.")
    return replace(config, stages=later)


def _check_stages(config: Config, domains: dict[str, Domain]) -> None:
    """Refuse a list of stages in which one lacks its input, or which leaves the cold start's data unused."""
    if "sft" in config.stages and not _has_cold_start(config, domains):
        raise InputError(
            "data.sft: no domain has a solver and an sft_batch, so the cold start needs a file, a teacher or "
            "data.bare_answers=true; or leave sft out of `stages`"
        )
    if "sft" not in config.stages:
        if config.data.sft or config.pretrains or config.teacher.model:
            raise InputError(
                "stages: needs sft, since data.sft, data.text, pretrain.gathering and `teacher` are for the cold start"
            )
        if any(Path(config.run_dir).glob("stages/sft-*/stage.json")):
            _log.warning("`stages` leaves out sft, so this starts from `model`. To go on from the cold start, list it.")
    has_teachers = "experts" in config.stages or config.mopd.teacher
    if not has_teachers and {"average", "warmup", "mopd"} & set(config.stages):
        for name, domain in config.domains.items():
            for effort, expert in domain.experts.items():
                if expert.model is None:
                    key = f"domains.{name}.experts.{effort}.model"
                    raise InputError(f"{key}: is needed, unless `stages` has experts or mopd.teacher is set")


def _check_settings(config: Config) -> None:
    for key in ("stages", "model", "run_dir"):
        if not getattr(config, key):
            raise InputError(f"{key}: must not be empty")
    if config.ray.nodes > 1 and config.ray.address is None:
        raise InputError("ray.nodes: a private Ray has one node; set ray.address to join a cluster")
    if config.chat_template_kwargs and config.model in SCRATCH_MODELS:
        raise InputError("chat_template_kwargs: the template of a model from scratch has no settings")
    urls = config.rollout.vllm.urls
    if urls:
        if not config.rollout.actors == len(urls) == len(set(urls)):
            raise InputError(
                f"rollout.actors: each needs a server of its own in rollout.vllm.urls, which has {len(urls)}"
            )
        if config.rollout.routing_replay:
            raise InputError("rollout.routing_replay: needs the built-in engine")
    if config.lora.rank and not importlib.util.find_spec("peft"):
        raise InputError("lora.rank: needs peft; install it with `pip install '.[lora]'`")


def _find_nodes(config: Config) -> list[Node]:
    """Look at this machine, or ask the cluster at `ray.address` what it has."""
    if config.ray.address is None:
        return local_nodes(config.device)
    with Cluster(config.ray) as cluster:
        return cluster_nodes(cluster, config.device)


def _placement(config: Config, nodes: Sequence[Node]) -> Placement:
    """Choose the device, and share the nodes out."""
    device = device_of(nodes, config.device)
    wanted = replace(config.placement, chains=min(config.placement.chains, len(config.domains)))
    if config.stop_after_expert:
        wanted = replace(wanted, chains=1)
    local_llm = any(client.model and not client.url for client in (config.judge, config.teacher))
    placement = place(wanted, config.rollout, config.learner, nodes, device, local_llm=local_llm)
    if placement.chains < wanted.chains:
        _log.warning("There is room for only %d of placement.chains=%d at once.", placement.chains, wanted.chains)
    return placement


def _client(config: ClientConfig, key: str, placement: Placement, offline: bool) -> LLMClient:
    """Return the client of a judge or a teacher. One with no URL runs in the driver, which may have no GPU."""
    on_cpu = placement.driver.device.gpu is None
    client = connect(config, f"{key}.", "cpu" if on_cpu else "auto", offline=offline)
    if on_cpu and placement.device == "cuda" and not config.url:
        _log.warning("%s.model runs on the driver's CPUs, as it has no GPU. Serve it, and set %s.url.", key, key)
    return client


def _check_learner(config: Config, placement: Placement, spec: PolicySpec) -> None:
    """Refuse a lone learner that has to leave the driver, if its model cannot run on a rank."""
    if config.learner.ranks > 1 or placement.learner_in_driver:
        return
    if spec.tier != "fused":
        raise InputError(
            "learner.ranks: with 1, this model learns in the driver, which has no GPU of its own. Start the command on "
            "a node with a GPU, and with placement.mode=separate hide that GPU from Ray"
        )
    _log.info("The driver has no GPU of its own, so the learner runs on one of the cluster's.")


def _tokenizer_corpus(
    config: Config,
    sources: Iterable[Sources],
    conversations: Iterable[Conversation],
    rotation: Rotation,
    renderer: Renderer,
) -> Iterator[Segment]:
    """Yield some demonstrations of each domain, and some conversations, to train a tokenizer on."""
    efforts = list(config.efforts.values())
    rng = seeds.stream(config.seed, "tokenizer")
    demonstrator = Demonstrator(renderer, _UNLIMITED, recorded=True)
    for tasks, shown in sources:
        episodes = demonstrator.stream(shown, map(Draft, draw_demonstration_specs(shown, rotation, efforts, rng)))
        slow = any(family.slow for family in tasks.families.values())
        yield from itertools.chain(*itertools.islice(episodes, affordable_count(_TOKENIZER_DEMONSTRATIONS, slow)))
    for conversation in itertools.islice(conversations, _TOKENIZER_DEMONSTRATIONS):
        yield conversation.segment(rotation.draw(rng), renderer, rng.choice(efforts))
