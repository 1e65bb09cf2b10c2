"""`ninefold run`: train, and print the table of scores."""

import logging
from pathlib import Path

from ninefold.cli import printing
from ninefold.cli.launch import launch, sweep_subfolder
from ninefold.pipeline import runner
from ninefold.pipeline.checks.preflight import prepare
from ninefold.pipeline.config import Config
from ninefold.pipeline.review import StoppedForReview

_log = logging.getLogger(__name__)


def main(words: list[str]) -> None:
    """Run the command."""
    launch("recipe", Config, _run_job, words)


def _run_job(config: Config) -> None:
    subfolder = sweep_subfolder()
    if subfolder is None:
        run(config)
        return
    # No two jobs of a sweep may share a run folder, but they do share stages.
    sweep = Path(config.run_dir)
    config.run_dir = str(sweep / subfolder)
    run(config, sweep)


def run(config: Config, sweep: Path | None = None) -> None:
    """Build the stages that are not cached here or by another run in `sweep`, and print the scores."""
    try:
        rows = runner.run(prepare(config), sweep)
    except StoppedForReview as stop:
        print(printing.grid(stop.rows), stop, sep="\n")
        return
    where = "export" if Path(config.run_dir, "export").exists() else "experts"
    _log.info("What was trained is in %s/%s, with results.json and report.html beside it", config.run_dir, where)
    print(printing.grid(rows))
