"""Putting the current student, experts, results and report at the top of the run folder."""

import json
import logging
import shutil
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from ninefold.config import Config
from ninefold.report.page import REPORT, ReportConfig, write_report
from ninefold.results import FORMAT, ResultRow
from ninefold.rl.disk import digest_files, write_atomically
from ninefold.rl.stages.cost import Cost
from ninefold.rl.stages.store import Artifact
from ninefold.rl.stages.workbench import Cell
from ninefold.rl.tracking import Tracker

_log = logging.getLogger(__name__)


def publish(
    config: Config,
    tracker: Tracker,
    used: Mapping[str, Artifact],
    rows: list[ResultRow],
    exported: Artifact | None,
    experts: Mapping[Cell, Artifact],
) -> None:
    run_dir, seconds = Path(config.run_dir), sum(each.seconds for each in used.values())
    stages = {name: _facts(each) for name, each in used.items()}
    path = run_dir / "results.json"
    text = json.dumps({"format": FORMAT, "seconds": seconds, "rows": rows, "stages": stages}, indent=1)
    if fresh := not path.exists() or path.read_text() != text:
        tracker.rebuild(each.path for each in used.values())
        named = {"{model}/{domain}/{effort}/{harness}".format(**row): row for row in rows}
        with tracker.stage("results") as log:
            log.step(0, {f"{name}/{key}": row[key] for name, row in named.items() for key in ("score", "tokens")})
        if path.exists():
            shutil.copy(path, kept := run_dir / "stages" / f"results-{digest_files([path])[:12]}.json")
            _log.warning(
                "The results and the export are replaced. The old ones are in %s, and the folders it names.", kept
            )
    if fresh or not (run_dir / "export").exists():
        for folder in (partial := run_dir / "stages" / "export.partial", run_dir / "export"):
            shutil.rmtree(folder, ignore_errors=True)
        if exported:
            shutil.copytree(exported.path / "model", partial).rename(run_dir / "export")
    _link_experts(run_dir / "experts", experts)
    write_atomically(run_dir / "config.json", json.dumps({"format": FORMAT, **asdict(config)}, indent=1))
    if fresh:
        (run_dir / REPORT).unlink(missing_ok=True)
    write_atomically(path, text)
    if not (run_dir / REPORT).exists():
        write_report(ReportConfig(config.run_dir))


def _facts(stage: Artifact) -> dict[str, object]:
    cost = {f"{kind}_tokens": count for kind, count in Cost.load(stage.path)._asdict().items()}
    return {"folder": stage.path.name, "seconds": stage.seconds, **cost}


def _link_experts(folder: Path, experts: Mapping[Cell, Artifact]) -> None:
    folder.mkdir(exist_ok=True)
    for old in filter(Path.is_symlink, list(folder.iterdir())):
        old.unlink()
    for cell, expert in experts.items():
        # A copy of the run folder may have a folder in a link's place.
        if not (link := folder / "-".join(cell)).exists():
            link.symlink_to(Path("..", "stages", expert.path.name, "model"))
