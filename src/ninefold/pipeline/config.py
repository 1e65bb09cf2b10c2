"""The root of the configuration. Each section's dataclass lives beside the code that reads it."""

from dataclasses import dataclass, field
from typing import Any

from ninefold.core.cluster import RayConfig, is_loopback
from ninefold.core.settings import setting
from ninefold.data.reading.reader import ReadConfig
from ninefold.distill.mopd import MopdConfig
from ninefold.distill.warmup import TrajectoriesConfig, WarmupConfig
from ninefold.envs.agents.relay import RelayConfig
from ninefold.envs.coding.repair import RepairConfig
from ninefold.envs.general import answer_format
from ninefold.envs.general.gym import GymConfig
from ninefold.envs.general.reasoning import ReasoningConfig
from ninefold.envs.general.research import ResearchConfig
from ninefold.envs.general.visual import VisualConfig
from ninefold.envs.sandboxes.shells import SandboxConfig
from ninefold.evaluation.evaluate import EvalConfig
from ninefold.evaluation.results import PriceConfig
from ninefold.harnesses.rotation import HarnessConfig
from ninefold.pipeline.memory.hardware import HardwareConfig
from ninefold.rl.algorithms.budgets import BudgetConfig
from ninefold.rl.algorithms.judging.judge import JudgeConfig
from ninefold.rl.algorithms.policy_gradient import JointConfig, RlConfig
from ninefold.rl.algorithms.pretraining import PretrainConfig
from ninefold.rl.algorithms.probe import ProbeConfig
from ninefold.rl.algorithms.sft import SftConfig
from ninefold.rl.algorithms.teacher_episodes import TeacherConfig
from ninefold.rl.models.hardware import PRECISIONS
from ninefold.rl.models.lora import LoraConfig
from ninefold.rl.models.scratch import SCRATCH_MODELS, ScratchConfig
from ninefold.rl.models.storage.export import ExportConfig
from ninefold.rl.models.vision.config import VisionConfig
from ninefold.rl.rollout.domains import DomainConfig
from ninefold.rl.rollout.worker import RolloutConfig
from ninefold.rl.training.checkpoints import CheckpointConfig
from ninefold.rl.training.learners.base import LearnerConfig
from ninefold.rl.training.placement import PlacementConfig
from ninefold.rl.training.rollout_log import RolloutLogConfig
from ninefold.rl.training.tracking import WandbConfig

STAGES = ("sft", "experts", "warmup", "mopd")
BASELINE_STAGES = ("joint", "average")
SNAPSHOT_STAGES = ("sft", "rl", "warmup", "mopd")
"""The sections that have `snapshots`."""
FILE_KEYS = ("general", "agents", "coding")
"""The domains whose files `data` can name."""


@dataclass
class GridConfig:
    """Which of `domains` and `efforts` a run has. It trains one expert for each pair."""

    domains: list[str] | None = None
    """The domains to train, in order. With null, all of them."""
    efforts: list[str] | None = None
    """The efforts to train, in order. With null, all of them."""


@dataclass
class DataConfig(ReadConfig):
    """Your data, and how its files are read. Each source is a file, a folder or a hub dataset."""

    sft: str | None = None
    """Conversations for the SFT cold start, in addition to the solvers' demonstrations. With null, there are none."""
    general: str | None = None
    """Tasks for the `general` domain. With null, its environment generates them."""
    agents: str | None = None
    """Tasks for the `agents` domain. With null, its environment generates them."""
    coding: str | None = None
    """Tasks for the `coding` domain. With null, its environment generates them."""
    text: str | None = None
    """Plain text for next-token training of a model from scratch, before SFT. With null, there is no such stage,
    unless `pretrain.gathering=1`."""
    bare_answers: bool | None = None
    """Whether the cold start imitates answers that have no working. With null, only a model from scratch does."""


@dataclass
class Config:
    """The keys of `ninefold run`."""

    name: str = "run"
    """The experiment's name, which goes into the default `run_dir`."""
    run_dir: str = "runs/${name}-${seed}"
    """The folder that holds all that the run saves. A run resumes from what it finds there."""
    seed: int = 0
    """The seed of every random choice: weights, tasks, harnesses and sampling."""
    model: str = SCRATCH_MODELS[0]
    """The model to start from: a folder, a hub name, or `tiny_moe` or `k3_mini` for random weights sized by
    `scratch`."""
    quant: str = setting("mxfp4", choices=("mxfp4", "after", "none"))
    """`mxfp4` is quantisation-aware training (QAT). `after` trains without quantisation, and evaluates and exports
    with it. `none` never quantises."""
    quant_activations: str | None = setting(None, choices=("mxfp8", "none"))
    """What the inputs of quantised matmuls are rounded to. With null it is `mxfp8`, but `none` where vLLM samples,
    which does not round them, and for a `model` that was trained with `none`."""
    device: str = setting("auto", choices=("auto", "cpu", "cuda"))
    """Where the model runs. `auto` takes CUDA if this machine, or a node of the cluster at `ray.address`, has a
    GPU."""
    precision: str = setting("auto", choices=("auto", *PRECISIONS))
    """The dtype of matmuls. `auto` takes bf16 if the hardware is fast at it, and otherwise fp32."""
    max_context: int | None = setting(None, at_least=16)
    """The most tokens in one context. Rows that need more are left out of training, never cut. With null, it follows
    the model and the data."""
    micro_batch_tokens: int = setting(4096, at_least=16)
    """Tokens in one forward pass of the learner. It changes memory use, and not the gradient. A group whose prompt is
    more than half of this may take `max_context` more, so that its prompt is computed once."""
    fast_path: bool = True
    """Whether to use Ninefold's engine and packed forward pass where the model allows. With false, transformers' own
    forward pass runs, several times more slowly."""
    share_prefixes: bool = True
    """Whether the engine and the learner compute a prefix once for all the sequences that share it."""
    resident_teachers: int | None = setting(None, at_least=1)
    """How many teachers stay in memory during distillation. The others are loaded when they are needed. With null,
    all stay if the learner has several ranks, no LoRA and room for them, and otherwise one. Adapters always stay."""
    answer_format: str = answer_format.DEFAULT_INSTRUCTION
    """The line added to each question, unless the question asks for a format itself. With `""`, none is added."""
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    """Variables for the model's chat template, as in `+chat_template_kwargs.enable_thinking=false`. They become the
    export's defaults."""
    efforts: dict[str, str] = field(default_factory=dict)
    """Each reasoning effort's system message by name, from the highest effort down."""
    domains: dict[str, DomainConfig] = field(default_factory=dict)
    """The domains by name. Each has its own tasks, its own token limits and an expert for each effort."""
    grid: GridConfig = field(default_factory=GridConfig)
    stages: list[str] = setting(list(STAGES), choices=STAGES + BASELINE_STAGES)
    """The stages to run: the SFT cold start, the RL experts, the student's warm-up and on-policy distillation.
    `joint` (one RL run on everything) and `average` (of the experts' weights) are baselines."""
    stop_after_expert: bool = False
    """Whether the run stops after each expert that it trains, to show its score against tokens and suggest the next
    tau. The same command goes on."""
    reuse: str | None = None
    """Another run's folder, or a folder of runs, whose finished stages are copied where their settings and inputs are
    the same. With null, none are."""
    match_cost: bool = False
    """Whether to lengthen the last stage that trains, until this run spends as many tokens as the one in `reuse`."""
    envs: dict[str, Any] = field(default_factory=dict)
    """Your own environments, verifiers and reward functions by name. Each has a `_target_`, or names `verifiers`."""
    data: DataConfig = field(default_factory=DataConfig)
    scratch: ScratchConfig = field(default_factory=ScratchConfig)
    """The sizes of a model with random weights: `model=tiny_moe` or `model=k3_mini`."""
    vision: VisionConfig = field(default_factory=VisionConfig)
    """The encoder of pictures."""
    harness: HarnessConfig = field(default_factory=HarnessConfig)
    """The harnesses (system prompt, tool names and call format) to train under, and those held out."""
    sandbox: SandboxConfig = field(default_factory=SandboxConfig)
    """Where model-written code and shell commands run."""
    gym: GymConfig = field(default_factory=GymConfig)
    """The `gym` environment, whose tasks come from reasoning-gym."""
    reasoning: ReasoningConfig = field(default_factory=ReasoningConfig)
    """The `reasoning` environment's generated chains of arithmetic."""
    research: ResearchConfig = field(default_factory=ResearchConfig)
    """The `research` environment's generated questions."""
    visual: VisualConfig = field(default_factory=VisualConfig)
    """The `visual` environment, of generated charts and scenes."""
    relay: RelayConfig = field(default_factory=RelayConfig)
    """The `relay` environment, of generated tool-use tasks."""
    repair: RepairConfig = field(default_factory=RepairConfig)
    """The `repair` environment, of generated bug-fixing tasks."""
    judge: JudgeConfig = field(default_factory=JudgeConfig)
    """The LLM judge, which scores tasks that have no verifier."""
    teacher: TeacherConfig = field(default_factory=TeacherConfig)
    """A model that acts out episodes for the SFT cold start. Distillation's is `mopd.teacher`."""
    pretrain: PretrainConfig = field(default_factory=PretrainConfig)
    """Next-token training on `data.text` and generated documents, before SFT."""
    sft: SftConfig = field(default_factory=SftConfig)
    """The SFT cold start, from which the experts and the student begin."""
    budget: BudgetConfig = field(default_factory=BudgetConfig)
    """How each problem's token budget is measured, before RL."""
    rl: RlConfig = field(default_factory=RlConfig)
    """RL training of the experts."""
    joint: JointConfig = field(default_factory=JointConfig)
    """The baseline that trains one model by RL on every domain and effort."""
    trajectories: TrajectoriesConfig = field(default_factory=TrajectoriesConfig)
    """Sampling the experts' trajectories, for the student's warm-up."""
    warmup: WarmupConfig = field(default_factory=WarmupConfig)
    """The student's warm-up: SFT on the experts' trajectories."""
    mopd: MopdConfig = field(default_factory=MopdConfig)
    """On-policy distillation into the student, of the experts or of another teacher."""
    probe: ProbeConfig = field(default_factory=ProbeConfig)
    """Held-out tasks that are scored during each training stage."""
    rollout_log: RolloutLogConfig = field(default_factory=RolloutLogConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    """The final evaluation of each model, on held-out tasks."""
    price: PriceConfig = field(default_factory=PriceConfig)
    """Token prices, for the cost of a task in the results."""
    export: ExportConfig = field(default_factory=ExportConfig)
    """The exported model."""
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    """The rollout actors, which sample episodes, and their inference engine."""
    learner: LearnerConfig = field(default_factory=LearnerConfig)
    """The learner, which takes the gradient steps, and how it is sharded."""
    lora: LoraConfig = field(default_factory=LoraConfig)
    """LoRA adapters, trained in place of the full weights."""
    placement: PlacementConfig = field(default_factory=PlacementConfig)
    """How the rollout actors and the learner share the CPUs and GPUs."""
    hardware: HardwareConfig = field(default_factory=HardwareConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    """The checkpoints from which a stopped run resumes."""
    ray: RayConfig = field(default_factory=RayConfig)
    """The Ray cluster that the actors run on."""
    wandb: WandbConfig = field(default_factory=WandbConfig)
    """Logging to Weights & Biases."""

    @property
    def lag(self) -> int:
        """`placement.lag`, worked out if it is null."""
        if self.placement.lag is not None:
            return self.placement.lag
        return int(self.placement.mode == "separate" or bool(self.rollout.vllm.urls))

    @property
    def pretrains(self) -> bool:
        """Whether next-token training comes before the cold start."""
        return bool(self.data.text or self.pretrain.gathering)

    @property
    def has_validation(self) -> bool:
        """Whether some training tasks are set aside, to choose among snapshots."""
        return any(getattr(self, stage).snapshots.best for stage in SNAPSHOT_STAGES)

    @property
    def ranks_on_loopback(self) -> bool:
        """Whether the learner is on ranks whose collectives cannot leave this machine."""
        return self.learner.ranks > 1 and (self.ray.address is None or is_loopback(self.ray.address))


@dataclass
class CheckConfig(Config):
    """The keys of `ninefold check`."""

    file: str | None = None
    """A file whose tasks or conversations are printed as JSON Lines. With null, the run is checked instead."""
    save_base: str | None = None
    """A new folder for the starting model, with its marker tokens, to start vLLM on. With null, nothing is written."""


@dataclass
class EvaluateConfig(Config):
    """The keys of `ninefold eval`."""

    tasks: str | None = None
    """A file, of which every row is scored. With null, the experiment's held-out tasks are."""
    env: str | None = None
    """The entry of `envs` that grades `tasks`, or a `verifiers` one with its own. With null, a row's columns decide."""
    out: str | None = None
    """The folder for results.json and replies.jsonl. With null it is runs/eval-MODEL-FILE, or none without `tasks`."""
    temperature: float | None = setting(None, at_least=0)
    """The sampling temperature. With null, 0 for `tasks` with one sample of each row, and otherwise 1."""
    max_tokens: int | None = setting(None, at_least=1)
    """The most tokens in a reply to one of `tasks`. With null, it follows the model and the file."""
