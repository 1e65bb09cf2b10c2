"""The command line."""

import argparse
import contextlib
import io
import json
import logging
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

from ninefold.cli.composing import as_object, input_errors, register, remember_secrets
from ninefold.core.errors import InputError, RunError, ServiceLost
from ninefold.core.interrupts import Interrupted
from ninefold.core.redacted_output import redacted_errors, redacted_logs
from ninefold.core.redaction import redacted, redacted_listing
from ninefold.core.user_code.targets import search_in

USAGE = {
    "run": "experiment=NAME run_dir=DIR seed=N\n      Run the recipe. The same command resumes it.",
    "eval": "model=DIR_OR_HUB_ID tasks=FILE out=DIR [temperature=T]\n      Score a model on every row of a file.",
    "score": "tasks=FILE responses=FILE\n      Grade ready-made responses with the training verifiers.",
    "check": "[file=FILE] [save_base=DIR]\n      Validate config, data and resources; or print what a file holds.",
    "show": "run_dir=DIR | harness=NAME\n      Print a run's sample trajectories, or what a harness presents.",
    "report": "run_dir=DIR [compare=[DIR,...]]\n      Write a run's report.html, with other runs beside it.",
    "prune": "run_dir=DIR\n      Free the disk space that a run can safely lose.",
    "synthesize": "corpus=DIR model=ID out=FILE\n      Write new tasks from documents. The same command resumes.",
}
# Hydra writes a sweep's whole config here, secrets and all, and has no setting to stop it.
_SWEEP_RECORD = "multirun.yaml"
_ABOUT_A_FILE = re.compile(
    r"file|sandbox\..*|data\.(columns.*|encoding|decimal_mark|skip_bad_rows|ignore_columns|first_choice|answer_lists)"
)


def main() -> None:
    name = sys.argv.pop(1) if len(sys.argv) > 1 else "--help"
    if name in ("-h", "--help"):
        print("usage: ninefold COMMAND [key=value ...]\n", *(f"  {n} {text}" for n, text in USAGE.items()), sep="\n")
        print("\n`ninefold COMMAND --help` lists a command's keys.")
        return
    if name not in USAGE:
        _refuse(f"{name!r} is not a command; choose from {', '.join(USAGE)}")
    _set_up_logging()
    with _plain_errors(), redacted_logs():
        _launch(name, *_command(name))


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        with redacted_errors(), input_errors():
            yield
    except InputError as error:
        _refuse(str(error))
    except BrokenPipeError:
        # The reader, such as `head`, has what it wanted.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (RunError, ServiceLost) as error:
        _refuse(f"{str(error).rstrip('.')}. The same command goes on from what was saved.", status=1)
    except Interrupted as interruption:
        sys.exit(interruption.status)
    except KeyboardInterrupt:
        sys.exit(130)


def _command(name: str) -> tuple[str, type, Callable[[Any], None]]:
    """The root YAML file, the schema and the action. Imports wait until now, since torch takes seconds to load."""
    if name == "score":
        from ninefold.cli.score import ScoreConfig, score_responses

        return "plain", ScoreConfig, lambda config: print(*map(json.dumps, score_responses(config)), sep="\n")
    if name == "show":
        from ninefold.cli.show import ShowConfig, show

        return "plain", ShowConfig, lambda config: print(*show(config), sep="\n")
    if name == "report":
        from ninefold.evaluation.report.page import ReportConfig, write_report

        return "plain", ReportConfig, lambda config: print(write_report(config))
    if name == "prune":
        from ninefold.pipeline.run_folder.pruning import PruneConfig, prune

        return "plain", PruneConfig, lambda config: print(*prune(config), sep="\n")
    if name == "synthesize":
        from ninefold.synthesis.command import SynthesizeConfig, synthesize

        return "plain", SynthesizeConfig, lambda config: print(json.dumps(synthesize(config)))
    keys = [word.lstrip("+").partition("=")[0] for word in sys.argv[1:]]
    if name == "check" and "file" in keys and all(_ABOUT_A_FILE.fullmatch(key) for key in keys):
        from ninefold.cli.check_file import FileConfig, print_file

        return "plain", FileConfig, print_file
    from ninefold.cli import commands
    from ninefold.pipeline.config import CheckConfig, Config, EvaluateConfig

    if name == "check":
        return "recipe", CheckConfig, commands.check
    if name == "eval":
        return "recipe", EvaluateConfig, commands.evaluate
    return "recipe", Config, commands.run


def _launch(name: str, root: str, schema: type, action: Callable[[Any], None]) -> None:
    sys.argv[1:] = register(root, schema, sys.argv[1:], f"usage: ninefold {name} {USAGE[name]}")
    # Otherwise Hydra prints the error its own way and exits with 1.
    os.environ["HYDRA_FULL_ERROR"] = "1"
    entry_point = hydra.main(config_path="pkg://ninefold.configs", config_name=root, version_base="1.3")

    @_plain_errors()  # Hydra would add a line of its own to an error that passed through it.
    def job(composed: DictConfig) -> None:
        if HydraConfig.get().mode is RunMode.MULTIRUN:
            Path(HydraConfig.get().sweep.dir, _SWEEP_RECORD).unlink(missing_ok=True)
        config = as_object(schema, composed)
        for source in HydraConfig.get().runtime.config_sources:
            if source.schema == "file":
                search_in(source.path)
        if name == "run" and HydraConfig.get().mode is RunMode.MULTIRUN:
            config.run_dir = str(Path(config.run_dir, _sweep_folder()))
        action(config)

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


def _hydra_flags() -> tuple[argparse.Namespace, list[str]]:
    """Those that change what Hydra does with the config, and the rest of the command line."""
    parser = argparse.ArgumentParser("ninefold", add_help=False)
    for names in (("--help", "-h"), ("--hydra-help",), ("--resolve",), ("--multirun", "-m")):
        parser.add_argument(*names, action="store_true")
    for names in (("--cfg", "-c"), ("--package", "-p"), ("--info", "-i")):
        parser.add_argument(*names, nargs="?", const="all")
    # Declared so that `-cd` is not read as `-c d`.
    parser.add_argument("--config-dir", "-cd")
    flags, rest = parser.parse_known_args(sys.argv[1:])
    return flags, rest + (["--config-dir", flags.config_dir] if flags.config_dir else [])


def _print_listing(entry_point: Callable[..., Any], overrides: list[str]) -> None:
    """What Hydra prints for `--cfg job` and the like, without secrets. The config is composed first to learn them."""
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
        print(redacted_listing(listing.getvalue()), end="")


def _sweep_folder() -> str:
    """The swept values that `run_dir` does not already tell apart, so that no two jobs share a folder."""
    parser = OverridesParser.create()
    given = parser.parse_overrides([word for word in sys.argv[1:] if "=" in word and not word.startswith("-")])
    swept = {override.key_or_group for override in given if override.is_sweep_override()} - {"run_dir"}
    if all(override.key_or_group != "run_dir" for override in given):
        swept -= {"seed", "name"}
    chosen = [word for word in HydraConfig.get().overrides.task if word.lstrip("+").partition("=")[0] in swept]
    # A secret cannot name a folder, so the job's number does.
    names = [word if redacted(word) == word else f"job-{HydraConfig.get().job.num}" for word in chosen]
    return re.sub(r"[^\w.,-]", "-", "_".join(names))


def _refuse(message: str, status: int = 2) -> NoReturn:
    print("ninefold: error:", *message.split(), file=sys.stderr)
    sys.exit(status)


def _set_up_logging() -> None:
    log = logging.getLogger("ninefold")
    log.setLevel(logging.INFO)
    log.addHandler(logging.StreamHandler())
    log.propagate = False
    # Their notices and progress bars would bury ours.
    for library in ("torchao", "torch.utils._pytree"):
        logging.getLogger(library).addFilter(lambda record: record.levelno >= logging.ERROR)
    quiet = {
        "TRANSFORMERS_VERBOSITY": "error",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "COMPRESSED_TENSORS_LOG_DISABLED": "true",
    }
    for variable, value in (quiet | {"HF_HUB_DISABLE_TELEMETRY": "1", "TOKENIZERS_PARALLELISM": "false"}).items():
        os.environ.setdefault(variable, value)
