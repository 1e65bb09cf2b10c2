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
from ninefold.evaluation.report.sweeps import Sweep, sweep_points

REPORT = "report.html"
_MAX_RUNS = 10


@dataclass
class ReportConfig:
    """The settings of `ninefold report`."""

    run_dir: str | None = None
    """The folder of a finished run, or of a sweep of them, where report.html is written. It must be given."""
    compare: list[str] = field(default_factory=list)
    """The folders of up to nine other runs, to show beside it."""


def write_report(config: ReportConfig) -> Path:
    """Write report.html into the run's folder, and return its path. If that fails, an older report is left whole."""
    if not config.run_dir:
        raise InputError("run_dir: name the folder of a finished run")
    if len(config.compare) >= _MAX_RUNS:
        raise InputError(f"compare: takes at most {_MAX_RUNS - 1} runs, since each needs a colour")
    root = Path(config.run_dir)
    points = sweep_points(root)
    folders = [*(points or [root]), *map(Path, config.compare)]
    runs: list[Run] = []
    for folder, name in zip(folders, _run_names(folders), strict=True):
        runs.append(read_run(folder, name, key="run_dir" if len(runs) < max(1, len(points)) else "compare"))
    sweep = None
    if points:
        sweep = Sweep.of(root.resolve().name, runs[: len(points)])
        runs = sweep.runs[: _MAX_RUNS - len(config.compare)] + runs[len(points) :]
    path = root / REPORT
    partial = root / f"{REPORT}.partial"
    try:
        # Opened first, since matplotlib fails in its own way where nothing can be written.
        with partial.open("wb") as file:
            file.write(_render(runs, sweep).encode(errors="replace"))
        return partial.replace(path)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise RunError(f"cannot write {path}: {error.strerror}") from error
        raise InputError(f"run_dir: cannot write to {root}: {error.strerror or first_line(error)}") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _render(runs: list[Run], sweep: Sweep | None) -> str:
    # matplotlib announces that it is building its font cache, and takes a second to import.
    logging.getLogger("matplotlib").setLevel(logging.ERROR)
    from ninefold.evaluation.report import charts

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("ninefold.evaluation.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"data_uri": _data_uri, "reward_colour": _reward_colour}
    return templates.get_template("page.html").render(runs=runs, sweep=sweep, charts=charts)


def _run_names(folders: list[Path]) -> list[str]:
    """Name each run by its folder, or by its whole path if two folders have one name."""
    names = [folder.resolve().name for folder in folders]
    if len(set(names)) < len(names):
        names = list(map(str, folders))
    return ["".join(filter(str.isprintable, name)) for name in names]


def _data_uri(svg: str) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"


def _reward_colour(reward: float) -> str:
    """Return blue for a token that the teacher likes more than the student does, and orange for less."""
    rgb = "0,114,178" if reward > 0 else "213,94,0"
    opacity = 0.65 * math.tanh(abs(reward))
    return f"rgba({rgb},{opacity:.2f})"
