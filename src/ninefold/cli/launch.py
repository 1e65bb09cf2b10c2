"""Running a command under Hydra, with its flags and sweeps, and turning errors into exit statuses."""

import argparse
import contextlib
import io
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig

from ninefold.cli.composing import as_object, register
from ninefold.cli.composing.errors import input_errors
from ninefold.cli.composing.overrides import key_of
from ninefold.cli.composing.secrets import remember_secrets
from ninefold.core.errors import InputError, RunError, ServiceLost
from ninefold.core.interrupts import Interrupted
from ninefold.core.redacted_output import redacted_errors
from ninefold.core.redaction import redacted, redacted_yaml
from ninefold.core.user_code.targets import add_import_path

# Hydra writes a sweep's whole config here, secrets and all, and has no setting to stop it.
_SWEEP_RECORD = "multirun.yaml"


def launch(root: str, schema: type, action: Callable[[Any], None], words: list[str]) -> None:
    """Compose a `schema` from configs/`root`.yaml and the command line's `words`, and call `action` with it.

    With `--multirun` it is called once for each job. With `--cfg` or `--info` the config is printed instead.
    """
    # Otherwise Hydra prints the error its own way and exits with 1.
    os.environ["HYDRA_FULL_ERROR"] = "1"
    entry_point = hydra.main(config_path="pkg://ninefold.configs", config_name=root, version_base="1.3")

    @exit_on_error()  # Hydra would add a line of its own to an error that passed through it.
    @input_errors(root, schema, words)
    def job(composed: DictConfig) -> None:
        hydra_config = HydraConfig.get()
        if hydra_config.mode is RunMode.MULTIRUN:
            Path(hydra_config.sweep.dir, _SWEEP_RECORD).unlink(missing_ok=True)
        config = as_object(schema, composed)
        for source in hydra_config.runtime.config_sources:
            if source.schema == "file":
                add_import_path(source.path)
        action(config)

    with input_errors(root, schema, words):
        sys.argv[1:] = register(root, schema, words)
        flags, overrides = _hydra_flags()
        if flags.cfg or flags.info or flags.help or flags.hydra_help:
            _print_listing(entry_point, overrides)
            return
        try:
            entry_point(job)()
        finally:
            if flags.multirun:
                # The sweep may have failed before its first job.
                Path("runs", _SWEEP_RECORD).unlink(missing_ok=True)


def sweep_subfolder() -> str | None:
    """In a job of `--multirun`, a folder name made of the swept values that `run_dir` does not already tell apart."""
    hydra_config = HydraConfig.get()
    if hydra_config.mode is not RunMode.MULTIRUN:
        return None
    words = [word for word in sys.argv[1:] if "=" in word and not word.startswith("-")]
    given = OverridesParser.create().parse_overrides(words)
    swept = {override.key_or_group for override in given if override.is_sweep_override()} - {"run_dir"}
    if all(override.key_or_group != "run_dir" for override in given):
        swept -= {"seed", "name"}
    chosen = [word for word in hydra_config.overrides.task if key_of(word) in swept]
    # A secret cannot name a folder, so the job's number does.
    names = [word if redacted(word) == word else f"job-{hydra_config.job.num}" for word in chosen]
    return re.sub(r"[^\w.,-]", "-", "_".join(names))


@contextlib.contextmanager
def exit_on_error() -> Iterator[None]:
    """Exit with 2 for bad input and with 1 for a run that has to stop, each with one line and no traceback."""
    try:
        with redacted_errors():
            yield
    except InputError as error:
        exit_with_message(str(error))
    except BrokenPipeError:
        # The reader, such as `head`, has what it wanted.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (RunError, ServiceLost) as error:
        exit_with_message(f"{str(error).rstrip('.')}. The same command goes on from what was saved.", status=1)
    except Interrupted as interruption:
        sys.exit(interruption.status)
    except KeyboardInterrupt:
        sys.exit(130)


def exit_with_message(message: str, status: int = 2) -> NoReturn:
    """Print an error on one line, and exit."""
    print("ninefold: error:", *message.split(), file=sys.stderr)
    sys.exit(status)


def _hydra_flags() -> tuple[argparse.Namespace, list[str]]:
    """The flags that change what Hydra does with the config, and the rest of the command line."""
    parser = argparse.ArgumentParser("ninefold", add_help=False)
    for names in (("--help", "-h"), ("--hydra-help",), ("--resolve",), ("--multirun", "-m")):
        parser.add_argument(*names, action="store_true")
    for names in (("--cfg", "-c"), ("--package", "-p"), ("--info", "-i")):
        parser.add_argument(*names, nargs="?", const="all")
    # Declared so that `-cd` is not read as `-c d`.
    parser.add_argument("--config-dir", "-cd")
    flags, rest = parser.parse_known_args(sys.argv[1:])
    if flags.config_dir:
        rest += ["--config-dir", flags.config_dir]
    return flags, rest


def _print_listing(entry_point: Callable[..., Any], overrides: list[str]) -> None:
    """Print what Hydra would for `--cfg job` and the like, but no secret. The config is composed first to find them."""
    words = sys.argv[1:]
    sys.argv[1:] = overrides
    with contextlib.suppress(HydraException):
        entry_point(remember_secrets)()
    sys.argv[1:] = words
    listing = io.StringIO()
    try:
        with contextlib.redirect_stdout(listing):
            entry_point(remember_secrets)()
    finally:
        print(redacted_yaml(listing.getvalue()), end="")
