"""`ninefold prune`: free disk space in a run folder, and print what was freed."""

from ninefold.cli.launch import launch
from ninefold.pipeline.run_folder.pruning import PruneConfig, prune


def main(words: list[str]) -> None:
    """Run the command."""
    launch("plain", PruneConfig, _prune, words)


def _prune(config: PruneConfig) -> None:
    print(*prune(config), sep="\n")
