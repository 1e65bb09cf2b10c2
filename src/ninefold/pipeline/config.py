"""The root of the configuration. Each section's dataclass lives beside the code that reads it."""

from dataclasses import dataclass, field
from typing import Any

from ninefold.core.cluster import RayConfig
from ninefold.core.settings import setting
from ninefold.data.reading.rows import ReadConfig
from ninefold.distill.mopd import MopdConfig
from ninefold.distill.warmup import TrajectoriesConfig, WarmupConfig
from ninefold.envs.agents.relay import RelayConfig
from ninefold.envs.coding.repair import RepairConfig
from ninefold.envs.general import answer_format
from ninefold.envs.general.gym import GymConfig
from ninefold.envs.sandboxes.shells import SandboxConfig
from ninefold.evaluation.evaluate import EvalConfig
from ninefold.evaluation.results import PriceConfig
from ninefold.harnesses.rotation import HarnessConfig
from ninefold.rl.algorithms.budgets import BudgetConfig
from ninefold.rl.algorithms.judging.judge import JudgeConfig
from ninefold.rl.algorithms.policy_gradient import JointConfig, RlConfig
from ninefold.rl.algorithms.pretraining import PretrainConfig
from ninefold.rl.algorithms.sft import SftConfig
from ninefold.rl.algorithms.teacher_episodes import TeacherConfig
from ninefold.rl.algorithms.workbench import ProbeConfig
from ninefold.rl.models.export import ExportConfig
from ninefold.rl.models.hardware import PRECISIONS
from ninefold.rl.models.lora import LoraConfig
from ninefold.rl.models.scratch import SCRATCH, ScratchConfig
from ninefold.rl.rollout.domains import DomainConfig
from ninefold.rl.rollout.worker import RolloutConfig
from ninefold.rl.training.checkpoints import CheckpointConfig
from ninefold.rl.training.learners.base import LearnerConfig
from ninefold.rl.training.placement import PlacementConfig
from ninefold.rl.training.tracking import WandbConfig

STAGES = ("sft", "experts", "warmup", "mopd")
BASELINE_STAGES = ("joint", "average")
FILE_KEYS = ("general", "agents", "coding")
"""The domains whose files `data` can name."""


@dataclass
class GridConfig:
    """Which of `domains` and `efforts` a run has, and in what order. By default, all."""

    domains: list[str] | None = None
    efforts: list[str] | None = None


@dataclass
class DataConfig(ReadConfig):
    """A domain's file replaces its generated tasks; `sft` adds to the demonstrations."""

    sft: str | None = None
    general: str | None = None
    agents: str | None = None
    coding: str | None = None
    text: str | None = None
    """Plain text, which a model from scratch learns to continue before anything else."""
    bare_answers: bool | None = None
    """Whether the cold start imitates answers that have no working. By default, only a model from scratch does."""


@dataclass
class Config:
    name: str = "run"
    run_dir: str = "runs/${name}-${seed}"
    seed: int = 0
    model: str = SCRATCH[0]
    quant: str = setting("mxfp4", among=("mxfp4", "after", "none"))
    """`after` trains without quantisation, and evaluates and exports with it."""
    device: str = setting("auto", among=("auto", "cpu", "cuda"))
    precision: str = setting("auto", among=("auto", *PRECISIONS))
    max_context: int | None = setting(None, least=16)
    """With null, it follows the model and the data."""
    micro_batch_tokens: int = setting(4096, least=16)
    fast_path: bool = True
    share_prefixes: bool = True
    resident_teachers: int = setting(1, least=1)
    answer_format: str = answer_format.DEFAULT
    """The line that ends a question's prompt, unless the question asks for a format itself."""
    efforts: dict[str, str] = field(default_factory=dict)
    domains: dict[str, DomainConfig] = field(default_factory=dict)
    grid: GridConfig = field(default_factory=GridConfig)
    stages: list[str] = setting(list(STAGES), among=STAGES + BASELINE_STAGES)
    reuse: str | None = None
    """Another run's folder. Its finished stages are copied where their settings and inputs are the same."""
    match_cost: bool = False
    """Lengthen the last stage that trains, until this run spends as many tokens as the one in `reuse`."""
    envs: dict[str, Any] = field(default_factory=dict)
    """A user's environments, verifiers and reward functions, each with a `_target_`."""
    data: DataConfig = field(default_factory=DataConfig)
    scratch: ScratchConfig = field(default_factory=ScratchConfig)
    harness: HarnessConfig = field(default_factory=HarnessConfig)
    sandbox: SandboxConfig = field(default_factory=SandboxConfig)
    gym: GymConfig = field(default_factory=GymConfig)
    relay: RelayConfig = field(default_factory=RelayConfig)
    repair: RepairConfig = field(default_factory=RepairConfig)
    judge: JudgeConfig = field(default_factory=JudgeConfig)
    teacher: TeacherConfig = field(default_factory=TeacherConfig)
    pretrain: PretrainConfig = field(default_factory=PretrainConfig)
    sft: SftConfig = field(default_factory=SftConfig)
    budget: BudgetConfig = field(default_factory=BudgetConfig)
    rl: RlConfig = field(default_factory=RlConfig)
    joint: JointConfig = field(default_factory=JointConfig)
    trajectories: TrajectoriesConfig = field(default_factory=TrajectoriesConfig)
    warmup: WarmupConfig = field(default_factory=WarmupConfig)
    mopd: MopdConfig = field(default_factory=MopdConfig)
    probe: ProbeConfig = field(default_factory=ProbeConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    price: PriceConfig = field(default_factory=PriceConfig)
    export: ExportConfig = field(default_factory=ExportConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    learner: LearnerConfig = field(default_factory=LearnerConfig)
    lora: LoraConfig = field(default_factory=LoraConfig)
    placement: PlacementConfig = field(default_factory=PlacementConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    ray: RayConfig = field(default_factory=RayConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)


@dataclass
class CheckConfig(Config):
    file: str | None = None
    save_base: str | None = None
    """A new folder for the starting model, with its markers, to start vLLM on."""


@dataclass
class EvaluateConfig(Config):
    """The keys of `ninefold eval`."""

    tasks: str | None = None
    """A file, of which every row is scored. Without it, the experiment's held-out tasks are."""
    env: str | None = None
    """One of `envs`, to read and grade the file."""
    out: str | None = None
    """The folder for results.json and replies.jsonl. With `tasks`, runs/eval-MODEL-FILE by default."""
    temperature: float | None = setting(None, least=0)
    """By default 0 for a file with one sample of each row, and otherwise 1."""
    max_tokens: int | None = setting(None, least=1)
    """The cap on a reply to one of `tasks`."""
