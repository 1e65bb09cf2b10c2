"""Post-training by the Kimi K3 recipe: nine RL experts merged into one quantised student."""

from pathlib import Path

if not (Path(__file__).parent / "rl").is_dir():
    raise ImportError(
        "src/ninefold/rl is not a folder: this checkout has no symbolic links. "
        "Clone again with `git clone -c core.symlinks=true` (on Windows, use WSL)."
    )
