"""What Ray's actors print, on whichever node: kept in a run's log files, and off the terminal."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ninefold.core.redacted_output import RedactedLogFiles

LOGS = "logs"
"""The folder of a run that has what its actors printed."""
LOG_FILE = re.compile(r"((chain-\d+-)?(actor|rank)-\d+|ray)\.log(\.1)?")


def stop_printing(ray: Any) -> None:
    """Remove Ray's own handler, which would print actors' lines on the terminal, secrets and all."""
    _dispatcher(ray).remove_handler("ray_print_logs")


@contextlib.contextmanager
def kept_in(ray: Any, folder: Path) -> Iterator[None]:
    """Within this, each actor's lines go to its own file, with secrets redacted."""
    with contextlib.closing(RedactedLogFiles(folder)) as files:

        def keep(batch: Mapping[str, Any]) -> None:
            # An actor has no name until it has been made, and nor have Ray's own processes.
            name = f"{batch.get('actor_name')}.log"
            files.write(name if LOG_FILE.fullmatch(name) else "ray.log", "\n".join(batch["lines"]))

        handler = f"ninefold-{id(files)}"
        _dispatcher(ray).add_handler(handler, keep)
        try:
            yield
        finally:
            _dispatcher(ray).remove_handler(handler)


def _dispatcher(ray: Any) -> Any:
    return ray._private.ray_logging.global_worker_stdstream_dispatcher
