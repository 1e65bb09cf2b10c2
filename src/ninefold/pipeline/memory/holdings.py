"""What one process holds in each phase of a stage, in bytes."""

import enum
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch

from ninefold.core.settings import not_none
from ninefold.pipeline.config import Config
from ninefold.pipeline.memory.forward_pass import FP32, ForwardPass
from ninefold.pipeline.memory.model import ModelSizes, model_sizes
from ninefold.pipeline.memory.workload import Batch, Episodes, StageWork
from ninefold.rl.inference.clients.local import LocalClient
from ninefold.rl.inference.clients.types import LLMClient
from ninefold.rl.inference.engines import cache_size
from ninefold.rl.inference.hf_engine import MAX_BATCH
from ninefold.rl.models.hardware import PRECISIONS
from ninefold.rl.models.packing import most_nodes
from ninefold.rl.models.policy import PolicySpec
from ninefold.rl.training.optim.optimizers import OptimConfig

_MUON_COPIES = 5
"""Of a weight in fp32, at the peak of its Newton-Schulz iteration."""
_EXCHANGED_COPIES = 4
"""Of the rows that go to the experts: sent, received, computed and returned."""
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
    """A forward pass with no gradient, for a teacher's scores or an evaluation's loss."""
    LEARNING = "learning"
    UPDATING = "updating"
    SAVING = "saving"


def phases_of(stage: StageWork) -> list[Phase]:
    """Return the phases that a stage goes through."""
    if not (stage.optim or stage.sampled.groups):
        return [Phase.SAVING]
    phases = [Phase.LOADING]
    if stage.sampled.groups:
        phases.append(Phase.SAMPLING)
    if stage.teachers or stage.uses_outside_teacher or stage.kind == "eval":
        phases.append(Phase.SCORING)
    return [*phases, Phase.LEARNING, Phase.UPDATING, Phase.SAVING] if stage.optim else phases


def is_sampling(stage: StageWork, phase: Phase) -> bool:
    """Tell whether the engines are at work."""
    return phase is Phase.SAMPLING or (stage.overlaps and phase not in (Phase.LOADING, Phase.SAVING))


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
            model = model_sizes(client.spec.config, quantize=False)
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


class LearnerMemory:
    """What a run's learner holds. `learners/local.py` and `learners/shards.py` list the same things."""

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
        self._master_size = max(self._itemsize, FP32)
        self._weights = model.weights.total
        self._lora = config.lora.rank
        self._adapter = self._lora * model.adapter.total

    def holding(self, stage: StageWork, phase: Phase, rank: int = 0) -> Holding:
        """Return what the learner holds in the driver, or on one of its ranks."""
        own = Holding()
        own.host[Part.FILES] = self._files(stage, phase, rank)
        own.host[Part.BASE] = self._base if self._lora and not self._sharded else 0
        if stage.optim:
            self._add_training_state(own, stage.optim, phase, rank)
        elif stage.sampled.groups:
            own.device[Part.WORKING_COPY] = self._weights * self._itemsize // self._ranks
        if phase is not Phase.LOADING:
            own.device[Part.TEACHERS] = self._teachers(stage)
        own.device += self._temporaries(stage, phase)
        return own

    @property
    def _base(self) -> int:
        """The bytes of LoRA's base weights, which stay in bf16 if they were stored so."""
        return self._weights * (2 if self._spec.config.dtype == torch.bfloat16 else FP32)

    def _add_training_state(self, own: Holding, optim: OptimConfig, phase: Phase, rank: int) -> None:
        trained = self._model.adapter if self._lora else self._model.weights
        moments = 2 * trained.total - (trained.in_layers if optim.kind == "muon" else 0)
        # Every rank has a whole adapter, and a share of anything else.
        size = self._master_size * self._lora if self._lora else self._master_size / self._ranks
        masters = round(trained.total * size)
        own.device[Part.MASTERS] = masters
        own.device[Part.WORKING_COPY] = self._trained_working_copy()
        if self._lora and (self._on_gpu or self._sharded):
            own.device[Part.BASE] = self._base // self._ranks
        if phase is Phase.LOADING:
            return
        own.device[Part.OPTIMIZER] = round(moments * size)
        if phase in (Phase.LEARNING, Phase.UPDATING) or self._keeps_freed_memory:
            own.device[Part.GRADIENTS] = masters
        if self._on_gpu and phase is not Phase.SAVING and not (self._lora and rank):
            own.host[Part.CHECKPOINT] = masters + own.device[Part.OPTIMIZER]

    def _trained_working_copy(self) -> int:
        """Return the bytes of a learner's working copy, beyond what it shares with the masters."""
        if self._sharded and not self._lora:
            return self._model.quantized * self._master_size // self._ranks if self._spec.quantize else 0
        is_masters = self._itemsize == self._master_size and not (self._lora or self._spec.quantize)
        return 0 if is_masters else self._weights * self._itemsize // self._ranks

    def _teachers(self, stage: StageWork) -> int:
        """Return the bytes of the teachers' working copies, and with LoRA of every teacher's adapter."""
        # A rank has its own experts' factors, and of any other weight's, one side whole.
        in_experts = self._lora * self._model.adapter_in_experts
        whole_on_each = (self._adapter - in_experts) / 2
        adapter = whole_on_each + (self._adapter - whole_on_each) / self._ranks
        working_copy = self._weights * self._itemsize / self._ranks
        return round(stage.resident_teachers * working_copy + stage.teachers * adapter * FP32)

    @property
    def _keeps_freed_memory(self) -> bool:
        """Whether the process stays at its peak until the stage ends, as the driver does on a CPU."""
        return not (self._on_gpu or self._sharded)

    def _temporaries(self, stage: StageWork, phase: Phase) -> Counter[Part]:
        if stage.optim and self._keeps_freed_memory and phase is not Phase.LOADING:
            return max(self._micro_batch(stage, Phase.LEARNING), self._update(stage.optim), key=Counter.total)
        if stage.optim and phase is Phase.UPDATING:
            return self._update(stage.optim)
        return self._micro_batch(stage, phase) if phase in (Phase.LEARNING, Phase.SCORING) else Counter()

    def _micro_batch(self, stage: StageWork, phase: Phase) -> Counter[Part]:
        """Return what the largest micro-batch takes."""
        episodes = stage.episodes or self._episodes
        batch = stage.trained if stage.optim else stage.sampled
        shares = self._spec.share_prefixes and self._spec.tier != "plain"
        most = self._spec.micro_batch_tokens
        if shares and most_nodes(most, episodes.longest_prompt, shares) > most_nodes(most, 0, shares):
            # Samples that share a long prompt stay in one micro-batch.
            most = most_nodes(most, not_none(self._config.max_context), shares)
        tokens = max(min(most, math.ceil(batch.tokens(episodes, shares) / self._ranks)), episodes.longest)
        learns = phase is Phase.LEARNING
        with_kl = stage.kind == "eval" and (stage.teachers > 0 or stage.uses_outside_teacher)
        in_place = self._spec.adds_gradients_in_place and not self._lora
        activations, logits = self._pass.training(tokens, in_place) if learns else self._pass.scoring(tokens, with_kl)
        if stage.needs_distributions:
            logits += self._pass.scoring(tokens, with_kl=True).logits
        parts = Counter({Part.ACTIVATIONS: activations, Part.LOGITS: logits})
        if self._sharded:
            outside = self._model.weights.outside_layers
            home_experts = self._model.layer_experts // self._config.learner.expert_parallel
            layer = self._model.largest_layer - self._model.layer_experts + home_experts
            # One layer is fetched while another runs.
            parts[Part.GATHERED] = (outside + 2 * layer) * self._itemsize
            if learns and not self._lora:
                parts[Part.GATHERED] += (outside + layer) * self._master_size + layer * self._itemsize
            if self._config.learner.expert_parallel > 1:
                parts[Part.ACTIVATIONS] += _EXCHANGED_COPIES * tokens * self._model.routed_width * self._itemsize
                parts[Part.GATHERED] += round(self._expert_copies(learns) * home_experts * self._itemsize)
        if learns and self._itemsize < self._master_size:
            parts[Part.GATHERED if self._sharded else Part.ACTIVATIONS] += self._adapter * self._itemsize
        return parts

    def _expert_copies(self, learns: bool) -> float:
        """Return the most copies of hot experts that a rank holds, in units of one layer's home experts."""
        if not self._config.learner.copy_experts:
            return 0
        size = self._config.learner.expert_parallel
        # Each copy that it lends either uses up one of its experts or fills another rank.
        lent = 1 + (size - 2) / (self._model.experts / size)
        if not learns:
            return lent + 1
        # They have gradients too, and a backward pass needs each layer's borrowed ones.
        return 2 * (lent + 1) + (0 if self._spec.recompute else len(self._model.matmul_widths) - 1)

    def _update(self, optim: OptimConfig) -> Counter[Part]:
        """Return what is made for one weight at a time: Muon's update, or the merged and rounded weight."""
        largest = self._model.largest_in_layers
        if self._lora:
            merged = max(2 * largest if self._spec.quantize else largest, self._model.head)
            return Counter({Part.UPDATE: merged * self._master_size // self._ranks})
        if optim.kind != "muon":
            return Counter({Part.UPDATE: self._spec.quantize * largest * self._master_size // self._ranks})
        # A rank updates a matrix whole, but only its own experts.
        whole = max(self._model.largest_matrix, largest // self._ranks)
        return Counter({Part.UPDATE: _MUON_COPIES * whole * self._master_size})

    def _files(self, stage: StageWork, phase: Phase, rank: int) -> int:
        """Return the host memory of a model on its way from or to the disk."""
        whole = self._weights * FP32
        rereads_teachers = stage.resident_teachers < stage.teachers and not self._lora
        if phase is Phase.LOADING or (phase is Phase.SCORING and rereads_teachers):
            return whole // self._ranks
        if phase is not Phase.SAVING or rank:
            return 0
        if stage.optim:
            return (self._adapter * FP32 or whole) if self._on_gpu or self._sharded else 0
        if stage.kind == "export":
            return whole + self._weights * self._itemsize
        if stage.kind == "average":
            return 2 * whole
        return 0 if self._lora else whole


def outside_teacher_holding(spec: PolicySpec, model: ModelSizes, shards: int, phase: Phase) -> Holding:
    """Return what a learner holds of `mopd.teacher`, which it reads when it first scores."""
    weights = model.weights.total // shards
    own = Holding(Counter({Part.TEACHERS: weights * PRECISIONS[spec.precision].itemsize}))
    if phase is Phase.SCORING:
        own.host[Part.FILES] = weights * FP32
        own.device[Part.ACTIVATIONS] = ForwardPass(spec, model).scoring(spec.micro_batch_tokens, False).activations
    return own


def engine_holding(config: Config, spec: PolicySpec, model: ModelSizes, episodes: Episodes, sampled: Batch) -> Holding:
    """Return what one built-in engine holds while it samples its share of a batch. At other times it holds nothing."""
    batch = sampled.share(config.rollout.actors)
    itemsize = PRECISIONS[spec.precision].itemsize
    on_gpu = spec.device != "cpu"
    rows = min(batch.groups * batch.samples, spec.micro_batch_tokens)
    if spec.tier == "plain":
        rows = min(rows, MAX_BATCH)
        in_a_pass = rows * episodes.longest
        cache = in_a_pass * model.cached_width * itemsize
    else:
        in_a_pass = min(spec.micro_batch_tokens, batch.groups * episodes.longest)
        cache = round(not_none(config.rollout.cache_megabytes) * 2**20)
        if not on_gpu:
            # The system gives a CPU's cache its pages only as they are written.
            cache = min(cache, batch.tokens(episodes, spec.share_prefixes) * token_bytes(spec))
    activations, logits = ForwardPass(spec, model).sampling(in_a_pass, rows)
    parts = Counter({Part.KV_CACHE: cache, Part.ACTIVATIONS: activations, Part.LOGITS: logits})
    # A CPU runs on the published weights where they lie.
    parts[Part.ENGINE_WEIGHTS] = model.weights.total * itemsize if on_gpu else 0
    return Holding(parts)


def token_bytes(spec: PolicySpec) -> int:
    """Return the bytes of KV cache for each token. For a hybrid, they include its share of the states."""
    megabytes = 1 << 20
    return megabytes * 2**20 // cache_size(spec, megabytes).tokens
