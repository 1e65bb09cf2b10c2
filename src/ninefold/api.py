"""The commands, for Python. Overrides are written as on the command line, and bad input raises InputError."""

import contextlib
import json
import logging
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ninefold.cli.commands.check_file import FileConfig, read_file
from ninefold.cli.composing import compose
from ninefold.core.errors import RunError, ServiceLost
from ninefold.core.redacted_output import redacted_errors, redacted_logs
from ninefold.evaluation.results import ResultRow

# The pipeline loads torch, which `read` does not need, so each function imports it for itself.
if TYPE_CHECKING:
    from ninefold.pipeline.plan import Plan

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def _public_errors() -> Iterator[None]:
    """Keep secrets out of logs and errors, and report a lost service as a run that has to stop."""
    try:
        with redacted_errors(), redacted_logs():
            yield
    except ServiceLost as error:
        raise RunError(str(error)) from error


@_public_errors()
def run(*overrides: str, config_dir: str | Path | None = None) -> list[ResultRow]:
    """Run the recipe, or resume it. Returns the rows of `results.json`, or with `stop_after_expert` those so far."""
    from ninefold.pipeline import runner
    from ninefold.pipeline.review import StoppedForReview

    try:
        return runner.run(_plan(overrides, config_dir))
    except StoppedForReview as stop:
        _log.warning("%s", stop)
        return stop.rows


@_public_errors()
def evaluate(*overrides: str, config_dir: str | Path | None = None) -> list[ResultRow]:
    """Score `model=` on every row of `tasks=`, or on an experiment's held-out tasks."""
    from ninefold.pipeline.config import EvaluateConfig
    from ninefold.pipeline.evaluate_model import evaluate_model

    return evaluate_model(compose("recipe", EvaluateConfig, overrides, config_dir))


@_public_errors()
def check(*overrides: str, config_dir: str | Path | None = None) -> None:
    """Validate the config, the data and your environments, and train nothing."""
    from ninefold.cli.commands.check import outlook_of
    from ninefold.pipeline.config import Config

    outlook_of(compose("recipe", Config, overrides, config_dir))


@_public_errors()
def read(source: str | Path, *overrides: str) -> list[dict[str, Any]]:
    """Return the tasks or conversations in a file, as `ninefold check file=` prints them."""
    config = compose("plain", FileConfig, overrides)
    items = read_file(str(source), config.data, config.sandbox)
    # Through JSON, so that tuples come out as the lists that the command prints.
    return [json.loads(json.dumps(asdict(item))) for item in items]


def _plan(overrides: tuple[str, ...], config_dir: str | Path | None) -> "Plan":
    from ninefold.pipeline.checks.preflight import prepare
    from ninefold.pipeline.config import Config

    return prepare(compose("recipe", Config, overrides, config_dir))
