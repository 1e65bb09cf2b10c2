"""Writing report.html. It has no script and fetches nothing, and the template escapes every value."""

import base64
import contextlib
import errno
import logging
import math
from dataclasses import dataclass, field
from pathlib import Path

import jinja2

from ninefold.core.errors import InputError, RunError, first_line
from ninefold.evaluation.report.runs import Run, read_run

REPORT = "report.html"
_MOST_RUNS = 10


@dataclass
class ReportConfig:
    run_dir: str | None = None
    compare: list[str] = field(default_factory=list)
    """Other runs' folders."""


def write_report(config: ReportConfig) -> Path:
    if not config.run_dir:
        raise InputError("run_dir: name the folder of a finished run")
    if len(config.compare) >= _MOST_RUNS:
        raise InputError(f"compare: takes at most {_MOST_RUNS - 1} runs, since each needs a colour")
    folders = [Path(folder) for folder in (config.run_dir, *config.compare)]
    named = zip(folders, _names(folders), strict=True)
    runs = [read_run(folder, name, "compare" if n else "run_dir") for n, (folder, name) in enumerate(named)]
    path = folders[0] / REPORT
    partial = folders[0] / f"{REPORT}.partial"
    try:
        # Opened first, since matplotlib fails in its own way where nothing can be written.
        with partial.open("wb") as file:
            file.write(_render(runs).encode(errors="replace"))
        return partial.replace(path)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise RunError(f"cannot write {path}: {error.strerror}") from error
        raise InputError(f"run_dir: cannot write to {folders[0]}: {error.strerror or first_line(error)}") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _render(runs: list[Run]) -> str:
    # It announces that it is building its font cache, and takes a second to load.
    logging.getLogger("matplotlib").setLevel(logging.ERROR)
    from ninefold.evaluation.report import charts

    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("ninefold.evaluation.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters |= {"picture": _picture, "colour": _colour}
    return pages.get_template("page.html").render(runs=runs, charts=charts)


def _names(folders: list[Path]) -> list[str]:
    names = [folder.resolve().name for folder in folders]
    names = names if len(set(names)) == len(names) else list(map(str, folders))
    return ["".join(filter(str.isprintable, name)) for name in names]


def _picture(svg: str) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"


def _colour(reward: float) -> str:
    """Blue for a token that the teacher likes more than the student does, and orange for less."""
    return f"rgba({'0,114,178' if reward > 0 else '213,94,0'},{0.65 * math.tanh(abs(reward)):.2f})"
