"""Post-training by the Kimi K3 recipe: nine RL experts merged into one quantised student."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

if not (Path(__file__).parent / "rl").is_dir():
    raise ImportError(
        "src/ninefold/rl is not a folder: this checkout has no symbolic links. "
        "Clone again with `git clone -c core.symlinks=true` (on Windows, use WSL)."
    )

# Loaded when first used, so that importing one part of Ninefold does not import them all.
_PUBLIC = {
    "api": ("run", "evaluate", "check", "read"),
    "envs.env": ("Env",),
    "envs.custom.mcp": ("McpEnv",),
    "envs.tools": ("tool",),
    "envs.types": ("Answer", "Call", "ToolError", "Verdict"),
    "core.errors": ("InputError", "RunError", "ServiceLost"),
    "harnesses.modules": ("HarnessModule",),
    "rl.algorithms.advantages": ("Trajectory",),
    "rl.algorithms.sequence_losses": ("ScoredSequence",),
    "rl.inference.clients.simulated_user": ("SimulatedUser",),
}
__all__ = [
    "Answer",
    "Call",
    "Env",
    "HarnessModule",
    "InputError",
    "McpEnv",
    "RunError",
    "ScoredSequence",
    "ServiceLost",
    "SimulatedUser",
    "ToolError",
    "Trajectory",
    "Verdict",
    "check",
    "evaluate",
    "read",
    "run",
    "tool",
]

if TYPE_CHECKING:
    from ninefold.api import check, evaluate, read, run
    from ninefold.core.errors import InputError, RunError, ServiceLost
    from ninefold.envs.custom.mcp import McpEnv
    from ninefold.envs.env import Env
    from ninefold.envs.tools import tool
    from ninefold.envs.types import Answer, Call, ToolError, Verdict
    from ninefold.harnesses.modules import HarnessModule
    from ninefold.rl.algorithms.advantages import Trajectory
    from ninefold.rl.algorithms.sequence_losses import ScoredSequence
    from ninefold.rl.inference.clients.simulated_user import SimulatedUser
else:

    def __getattr__(name: str) -> Any:
        for module, names in _PUBLIC.items():
            if name in names:
                return getattr(importlib.import_module(f"ninefold.{module}"), name)
        raise AttributeError(f"module 'ninefold' has no attribute {name!r}")
