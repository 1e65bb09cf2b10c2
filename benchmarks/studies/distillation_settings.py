"""The settings in which distillation is compared with trajectories alone, and each method's candidates there."""

from typing import NamedTuple


class Setting(NamedTuple):
    """One comparison. Its texts are overrides of `tiny`."""

    title: str
    shared: str
    """For both methods. `{teachers}` is the teachers' run, and `{cold_start}` the student's first weights."""
    candidates: dict[str, list[str]]
    """For each method. They all cost about the same."""
    teachers: str = ""
    """For the teachers' run."""
    start: str = ""
    """For the run that makes the student's first weights, if the teachers' run does not."""


def _warmup(trajectories: int, steps: int, lr: float, keep: str, decay_share: float = 1.0) -> str:
    sizes = f"trajectories.per_expert={trajectories} trajectories.keep={keep} warmup.steps={steps}"
    return f"{sizes} warmup.optim.lr={lr} warmup.optim.decay_share={decay_share}"


def _distil(warmup: str, steps: int, prompts: int, lr: float) -> str:
    return f"{warmup} mopd.steps={steps} mopd.prompts={prompts} mopd.optim.lr={lr}"


def _methods(before: str, distillation: list[str], trajectories: list[str]) -> dict[str, list[str]]:
    """Add each method's stages to its candidates. The stages `before` end in a comma, if there are any."""
    return {
        "distillation": [f"stages=[{before}warmup,mopd] {candidate}" for candidate in distillation],
        "trajectories": [f"stages=[{before}warmup] {candidate}" for candidate in trajectories],
    }


_FROM_THE_EXPERTS = "reuse={teachers} probe.times=0"
_FROM_ONE_TEACHER = (
    "model={cold_start} mopd.teacher={teachers}/export grid.efforts=[max] warmup.optim.warmup_steps=1 probe.times=0 "
    "eval.side_tasks=null eval.frontier_samples=0 eval.teacher=false eval.greedy=false eval.loss_tasks=0"
)
_LONG_CHAINS = (
    "stages=[sft,experts] grid.domains=[general] grid.efforts=[max] sft.steps=1400 rl.budgets=false "
    "reasoning.length=16 domains.general.levels=[8,12,16,16] domains.general.sft_levels=[2,3,4,8,12,16] "
    "domains.general.max_tokens=64 domains.general.distill_weight=1 eval.frontier_samples=0 eval.side_tasks=null"
)

SETTINGS = {
    "nine_experts": Setting(
        "`tiny` as it is",
        _FROM_THE_EXPERTS,
        _methods(
            "sft,experts,",
            [_distil(_warmup(200, 200, 6e-3, "all", decay_share=0.5), 85, 48, 2e-3)],
            [_warmup(310, 310, lr, keep) for lr in (1.5e-3, 3e-3, 6e-3) for keep in ("all", "passed")],
        ),
    ),
    "few_trajectories": Setting(
        "a quarter of the tokens",
        _FROM_THE_EXPERTS,
        _methods(
            "sft,experts,",
            [_distil(_warmup(40, 40, lr, keep), 30, 48, 2e-3) for lr in (3e-3, 6e-3) for keep in ("all", "passed")],
            [_warmup(100, 73, lr, keep) for lr in (3e-3, 6e-3) for keep in ("all", "passed")],
        ),
    ),
    "one_effort": Setting(
        "one effort, and very few tokens",
        f"{_FROM_ONE_TEACHER} warmup.batch_per_expert=2",
        _methods(
            "",
            [_distil(_warmup(4, 3, 2e-3, "passed"), 22, 10, lr) for lr in (2e-3, 3.5e-3, 5e-3)],
            [_warmup(32, 32, lr, keep) for lr in (2e-3, 3.5e-3) for keep in ("all", "passed")],
        ),
    ),
    "long_episodes": Setting(
        "one effort, and chains of up to 16 steps",
        f"{_FROM_THE_EXPERTS} warmup.batch_per_expert=16 warmup.optim.warmup_steps=1",
        _methods(
            "sft,experts,",
            [_distil(_warmup(100, 20, 2e-3, "passed"), 48, 16, lr) for lr in (1e-3, 2e-3)],
            [_warmup(640, 80, lr, keep) for lr in (1e-3, 2e-3) for keep in ("all", "passed")],
        ),
        teachers=_LONG_CHAINS,
    ),
    "small_student": Setting(
        "one effort, and a new student of half the width",
        f"{_FROM_ONE_TEACHER} warmup.batch_per_expert=8",
        _methods(
            "",
            [
                _distil(_warmup(1000, 500, 6e-3, "passed"), 250, 32, 4e-3),
                _distil(_warmup(2000, 760, 6e-3, "passed"), 85, 32, 1e-3),
            ],
            [_warmup(2200, 880, 6e-3, keep) for keep in ("all", "passed")],
        ),
        start="scratch.width=32 scratch.heads=2 stages=[sft] sft.steps=1 eval.tasks=1 eval.frontier_samples=0",
    ),
}
