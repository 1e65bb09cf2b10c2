"""The commands, for Python. Overrides are written as on the command line, and bad input raises InputError."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ninefold.composing import compose
from ninefold.errors import RunError, ServiceLost
from ninefold.listing import FileConfig, read_file
from ninefold.redacted_output import redacted_errors, redacted_logs
from ninefold.results import ResultRow


@contextlib.contextmanager
def _public_errors() -> Iterator[None]:
    try:
        with redacted_errors(), redacted_logs():
            yield
    except ServiceLost as error:
        raise RunError(str(error)) from error


@_public_errors()
def run(*overrides: str, config_dir: str | Path | None = None) -> list[ResultRow]:
    """Run the recipe, or go on with it. Returns the rows of `results.json`."""
    from ninefold import pipeline

    return pipeline.run(_plan(overrides, config_dir))


@_public_errors()
def evaluate(*overrides: str, config_dir: str | Path | None = None) -> list[ResultRow]:
    """Score `model=` on every row of `tasks=`, or on an experiment's held-out tasks."""
    from ninefold.config import EvaluateConfig
    from ninefold.eval_command import evaluate_model

    return evaluate_model(compose("recipe", EvaluateConfig, overrides, config_dir))


@_public_errors()
def check(*overrides: str, config_dir: str | Path | None = None) -> None:
    """Validate the config, the data and your environments, and train nothing."""
    from ninefold import pipeline

    pipeline.check(_plan(overrides, config_dir))


@_public_errors()
def read(source: str | Path, *overrides: str) -> list[dict[str, Any]]:
    """The tasks or conversations in a file, as `ninefold check file=` prints them."""
    config = compose("plain", FileConfig, overrides)
    return [json.loads(json.dumps(asdict(item))) for item in read_file(str(source), config.data, config.sandbox)]


def _plan(overrides: tuple[str, ...], config_dir: str | Path | None) -> Any:
    from ninefold.config import Config
    from ninefold.preflight import prepare

    return prepare(compose("recipe", Config, overrides, config_dir))
