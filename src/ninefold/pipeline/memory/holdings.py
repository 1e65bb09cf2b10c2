"""What one process holds in each phase of a stage, in bytes."""

import enum
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ninefold.core.settings import not_none
from ninefold.pipeline.config import Config
from ninefold.pipeline.memory.model import Counts, ModelSizes, model_sizes
from ninefold.pipeline.memory.workload import Batch, Episodes, StageWork
from ninefold.rl.inference.clients.local import LocalClient
from ninefold.rl.inference.clients.types import LLMClient
from ninefold.rl.inference.engines import cache_size
from ninefold.rl.models.hardware import PRECISIONS
from ninefold.rl.models.packing import most_nodes
from ninefold.rl.models.policy import PolicySpec
from ninefold.rl.training.optim.optimizers import OptimConfig

_FP32 = 4
_PLAIN_BATCH = 16
_KEPT_BY_TIER = {"fused": 1.0, "general": 1.5, "plain": 2.0}
"""What a layer keeps for its backward pass, against its matmuls' inputs and outputs. Unfused ops keep their own."""
_MB = 10**6
# Measured on Linux, as proportional set sizes.
_PYTHON_PROCESS = 480 * _MB
"""With PyTorch, transformers and a tokenizer."""
_RAY_SERVICES = 260 * _MB
_IDLE_RAY_WORKER = 42 * _MB
"""Ray keeps one ready for each core."""
# These three are allowances, and have not been measured.
_CUDA_CONTEXT = 1000 * _MB
"""With the libraries' workspaces, and the blocks that the allocator has split."""
_NCCL_BUFFERS = 1000 * _MB
_CUDA_LIBRARIES = 1500 * _MB
"""In the host's memory, for each process that uses a GPU."""


class Part(enum.StrEnum):
    """Something that takes memory, by the name that the plan prints."""

    MASTERS = "master weights"
    BASE = "LoRA's base weights"
    GRADIENTS = "gradients"
    OPTIMIZER = "optimiser state"
    WORKING_COPY = "working copy"
    TEACHERS = "teachers"
    GATHERED = "gathered layers"
    ACTIVATIONS = "activations"
    LOGITS = "logits"
    UPDATE = "the update's temporaries"
    ENGINE_WEIGHTS = "engines' weights"
    KV_CACHE = "KV cache"
    PUBLISHED = "published weights"
    CHECKPOINT = "a checkpoint being written"
    FILES = "a model being read or written"
    LOCAL_LLM = "judge and teacher.model"
    PROCESSES = "processes"


class Phase(enum.StrEnum):
    """A part of a stage in which the same things are held."""

    LOADING = "loading"
    SAMPLING = "sampling"
    SCORING = "scoring"
    """A forward pass with no gradient, for an evaluation's loss or KL."""
    LEARNING = "learning"
    UPDATING = "updating"
    SAVING = "saving"


def phases_of(stage: StageWork) -> list[Phase]:
    """Return the phases that a stage goes through."""
    if stage.optim:
        sampling = [Phase.SAMPLING] if stage.sampled.groups else []
        return [Phase.LOADING, *sampling, Phase.LEARNING, Phase.UPDATING, Phase.SAVING]
    if stage.sampled.groups:
        return [Phase.LOADING, Phase.SAMPLING, *([Phase.SCORING] if stage.kind == "eval" else [])]
    return [Phase.SAVING]


def is_sampling(stage: StageWork, phase: Phase) -> bool:
    """Tell whether the engines are at work."""
    return phase is Phase.SAMPLING or (stage.overlaps and phase in (Phase.LEARNING, Phase.UPDATING))


@dataclass
class Holding:
    """Bytes by part, on a process's device and in its host's memory. For a process on CPUs, they add up."""

    device: Counter[Part] = field(default_factory=Counter)
    host: Counter[Part] = field(default_factory=Counter)


def local_llms(clients: Iterable[LLMClient | None], on_gpu: bool) -> int:
    """Return the bytes of the weights and KV caches of the clients whose models run in the driver."""
    total = 0
    for client in clients:
        if isinstance(client, LocalClient):
            model = model_sizes(client.spec.config)
            itemsize = 2 if on_gpu else PRECISIONS[client.spec.precision].itemsize
            total += itemsize * (model.weights.total + client.cache_size.tokens * model.cached_width)
    return total


def process_overhead(on_gpu: bool, is_rank: bool) -> Holding:
    """Return what a process takes before it holds any tensor."""
    own = Holding(host=Counter({Part.PROCESSES: _PYTHON_PROCESS}))
    if on_gpu:
        own.host[Part.PROCESSES] += _CUDA_LIBRARIES
        own.device[Part.PROCESSES] = _CUDA_CONTEXT + (_NCCL_BUFFERS if is_rank else 0)
    return own


def ray_overhead(cpus: float) -> int:
    """Return what Ray's own processes take on a node."""
    return _RAY_SERVICES + round(cpus * _IDLE_RAY_WORKER)


class ForwardPass:
    """The temporary memory of running a model on some tokens."""

    def __init__(self, spec: PolicySpec, model: ModelSizes) -> None:
        self._spec = spec
        self._model = model
        self._itemsize = PRECISIONS[spec.precision].itemsize
        factor = _KEPT_BY_TIER[spec.tier]
        self._layers = [round(factor * width * self._itemsize) for width in model.matmul_widths]

    def training(self, tokens: int) -> int:
        """Return the most activations that a forward and backward pass hold."""
        widest = max(self._layers)
        if self._spec.recompute:
            kept = len(self._layers) * self._model.hidden * self._itemsize + widest
        else:
            kept = sum(self._layers)
        return tokens * (kept + widest)

    def inference(self, tokens: int) -> int:
        """Return the most activations that a pass with no gradient holds."""
        return tokens * max(self._layers)

    def scored_logits(self, tokens: int) -> int:
        """Return the most that the LM head holds in a micro-batch, with its gradients."""
        every = tokens * self._model.vocabulary
        chunk = min(every, 1 << 25 if self._spec.device == "cpu" else 1 << 27)
        each = 2 * self._itemsize if self._spec.device == "cpu" else self._itemsize + 4 * _FP32
        # On the plain path, transformers returns every token's logits.
        whole = 3 * every * self._itemsize if self._spec.tier == "plain" else 0
        return whole + chunk * each + self._model.head * self._itemsize

    def sampled_logits(self, rows: int) -> int:
        """Return the most that drawing a token for each row holds."""
        return rows * self._model.vocabulary * 4 * _FP32


class Holdings:
    """What a run's learners and engines hold, with episodes of some lengths."""

    def __init__(self, config: Config, spec: PolicySpec, model: ModelSizes, episodes: Episodes, sharded: bool) -> None:
        """`sharded` says that the learner is on ranks, and not in the driver."""
        self._config = config
        self._spec = spec
        self._model = model
        self._episodes = episodes
        self._sharded = sharded
        self._ranks = config.learner.ranks
        self._on_gpu = spec.device != "cpu"
        self._pass = ForwardPass(spec, model)
        self._itemsize = PRECISIONS[spec.precision].itemsize
        self._master_size = max(self._itemsize, _FP32)
        self._weights = model.weights.total
        rank = config.lora.rank
        adapter = Counts(rank * model.adapter.in_layers, rank * model.adapter.outside_layers)
        self._trained = adapter if rank else model.weights

    @property
    def working_copy(self) -> int:
        """The bytes of one whole model in the compute dtype."""
        return self._weights * self._itemsize

    def learner(self, stage: StageWork, phase: Phase, rank: int = 0) -> Holding:
        """Return what a learner holds in the driver, or one of its ranks."""
        own = Holding()
        if self._config.lora.rank and not self._sharded:
            # They are read once, and kept in bf16.
            own.host[Part.BASE] = 2 * self._weights
        own.host[Part.FILES] = self._files(stage, phase, rank)
        if not (stage.optim or stage.sampled.groups):
            return own

        own.device[Part.WORKING_COPY] = self.working_copy // self._ranks
        own.device[Part.TEACHERS] = stage.teachers * self.working_copy // self._ranks
        if stage.optim:
            self._add_training_state(own, stage.optim, phase)
        if phase in (Phase.LEARNING, Phase.SCORING):
            self._add_micro_batch(own, stage, phase)
        return own

    def _add_training_state(self, own: Holding, optim: OptimConfig, phase: Phase) -> None:
        masters = self._trained.total * self._master_size // self._ranks
        with_muon = self._trained.in_layers if optim.kind == "muon" else 0
        moments = (2 * self._trained.total - with_muon) * self._master_size // self._ranks
        own.device[Part.MASTERS] = masters
        if self._config.lora.rank and self._sharded:
            own.device[Part.BASE] = self._weights * self._master_size // self._ranks
        elif not (self._config.lora.rank or self._spec.quantize) and self._itemsize == self._master_size:
            # The masters are the working copy.
            own.device[Part.WORKING_COPY] = 0
        if phase is Phase.LOADING:
            return
        own.device[Part.OPTIMIZER] = moments
        if phase in (Phase.LEARNING, Phase.UPDATING) or not self._on_gpu:
            own.device[Part.GRADIENTS] = masters
        if phase is Phase.UPDATING:
            own.device[Part.UPDATE] = 4 * self._model.largest_in_layers * self._master_size
        own.host[Part.CHECKPOINT] = masters + moments if self._on_gpu else 0

    def _add_micro_batch(self, own: Holding, stage: StageWork, phase: Phase) -> None:
        episodes = stage.episodes or self._episodes
        batch = stage.trained if phase is Phase.LEARNING else stage.sampled
        shares = self._spec.share_prefixes and self._spec.tier != "plain"
        in_step = math.ceil(batch.tokens(episodes, shares) / self._ranks)
        most = self._spec.micro_batch_tokens
        if shares and most_nodes(most, episodes.longest_prompt, shares) > most_nodes(most, 0, shares):
            # Samples that share a long prompt stay in one micro-batch.
            most = most_nodes(most, not_none(self._config.max_context), shares)
        tokens = max(min(most, in_step), episodes.longest)
        activations = self._pass.training if phase is Phase.LEARNING else self._pass.inference
        own.device[Part.ACTIVATIONS] = activations(tokens)
        own.device[Part.LOGITS] = self._pass.scored_logits(tokens)
        if self._sharded:
            # What is outside the layers stays gathered, beside one layer and the next. Gradients are reduced in fp32.
            gathered = self._model.weights.outside_layers + 2 * self._model.largest_layer
            with_gradients = self._itemsize + self._master_size if phase is Phase.LEARNING else 0
            own.device[Part.GATHERED] = gathered * (self._itemsize + with_gradients)

    def _files(self, stage: StageWork, phase: Phase, rank: int) -> int:
        """Return the host memory of a model on its way from or to the disk."""
        whole = self._weights * _FP32
        if phase is Phase.LOADING:
            return whole // self._ranks
        if phase is not Phase.SAVING or rank:
            return 0
        if stage.optim:
            return self._trained.total * _FP32 if self._on_gpu or self._sharded else 0
        if stage.kind == "export":
            return whole + self.working_copy
        if stage.kind == "average":
            return 2 * whole
        return 0 if self._config.lora.rank else whole

    def actor(self, stage: StageWork, phase: Phase, earlier: Sequence[StageWork]) -> Holding:
        """Return what a rollout actor holds, after the `earlier` stages."""
        own = Holding()
        if self._config.rollout.vllm.urls:
            return own
        if not self._on_gpu:
            # It runs on the published weights in place, and stays at the largest size that it has had.
            sampled = [*earlier, stage] if phase is not Phase.LOADING else earlier
            own.device = max((self._engine(each.sampled) for each in sampled), key=Counter.total, default=Counter())
        elif is_sampling(stage, phase):
            own.device = self._engine(stage.sampled)
            own.device[Part.ENGINE_WEIGHTS] = self.working_copy
        return own

    def _engine(self, sampled: Batch) -> Counter[Part]:
        """Return an engine's cache and temporaries."""
        spec = self._spec
        batch = sampled.share(self._config.rollout.actors)
        rollouts = batch.groups * batch.samples
        if not rollouts:
            return Counter()
        megabytes = not_none(self._config.rollout.cache_megabytes)
        if spec.tier == "plain":
            rollouts = min(rollouts, _PLAIN_BATCH)
            prefill = rollouts * self._episodes.prompt
            cache = rollouts * self._episodes.longest * self._model.cached_width * self._itemsize
        else:
            prefill = min(spec.micro_batch_tokens, batch.groups * self._episodes.longest)
            cache = round(megabytes * 2**20)
            if not self._on_gpu:
                # The system gives a CPU's cache its pages only as they are written.
                cache = min(cache, batch.tokens(self._episodes, spec.share_prefixes) * token_bytes(spec))
        rows = min(rollouts, spec.micro_batch_tokens)
        return Counter(
            {
                Part.KV_CACHE: cache,
                Part.ACTIVATIONS: self._pass.inference(prefill + rows),
                Part.LOGITS: self._pass.sampled_logits(rows),
            }
        )


def token_bytes(spec: PolicySpec) -> int:
    """Return the bytes of KV cache for each token. For a hybrid, they include its share of the states."""
    megabytes = 1 << 20
    return megabytes * 2**20 // cache_size(spec, megabytes).tokens
