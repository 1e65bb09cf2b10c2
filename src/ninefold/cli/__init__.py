"""The command line. `ninefold NAME ...` calls `main` in the module of that name, in `commands`."""

import importlib
import logging
import os
import re
import sys

from ninefold.cli import usage
from ninefold.cli.composing.overrides import key_of
from ninefold.cli.composing.suggestions import choose_from
from ninefold.cli.launch import exit_on_error, exit_with_message
from ninefold.core.redacted_output import redacted_logs

_HELP_FLAGS = {"-h", "--help"}
# The keys that `check file=FILE` takes without loading a model.
_FILE_CHECK_KEYS = re.compile(
    r"file|sandbox\..*|data\.(columns.*|encoding|decimal_mark|skip_bad_rows|ignore_columns|first_choice|answer_lists)"
)
_QUIET_LIBRARIES = {
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "COMPRESSED_TENSORS_LOG_DISABLED": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TOKENIZERS_PARALLELISM": "false",
}


def main() -> None:
    """Run the command in `sys.argv`."""
    name, *words = sys.argv[1:] or ["--help"]
    if name in _HELP_FLAGS:
        print(usage.OVERVIEW)
        return
    if name not in usage.COMMANDS:
        exit_with_message(f"{name!r} is not a command; {choose_from(name, usage.COMMANDS)}")
    if _HELP_FLAGS.intersection(words):
        print(usage.command_help(name))
        return
    _set_up_logging()
    with exit_on_error(), redacted_logs():
        # Imported only now, since some commands need torch, which takes seconds to load.
        command = importlib.import_module(f"ninefold.cli.commands.{_module_name(name, words)}")
        command.main(words)


def _module_name(command: str, words: list[str]) -> str:
    keys = [key_of(word) for word in words]
    if command == "check" and "file" in keys and all(map(_FILE_CHECK_KEYS.fullmatch, keys)):
        return "check_file"
    return command


def _set_up_logging() -> None:
    log = logging.getLogger("ninefold")
    log.setLevel(logging.INFO)
    log.addHandler(logging.StreamHandler())
    log.propagate = False
    # The libraries' notices and progress bars would bury ours.
    for library in ("torchao", "torch.utils._pytree"):
        logging.getLogger(library).addFilter(lambda record: record.levelno >= logging.ERROR)
    for variable, value in _QUIET_LIBRARIES.items():
        os.environ.setdefault(variable, value)
