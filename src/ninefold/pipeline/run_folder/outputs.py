"""Putting the current student, experts, results and report at the top of the run folder."""

import json
import logging
import os
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from ninefold.core import formats
from ninefold.core.disk import KeptFolder, write_partial
from ninefold.core.redaction import redacted
from ninefold.evaluation.report.page import REPORT, ReportConfig, write_report
from ninefold.evaluation.results import ResultRow
from ninefold.pipeline.cache.folders import METRICS, Artifact, StageFolders
from ninefold.pipeline.config import Config
from ninefold.pipeline.run_folder import model_card
from ninefold.pipeline.run_folder.model_copies import EXPORT, ModelCopies
from ninefold.rl.rollout.prompts import Cell
from ninefold.rl.training.cost import Cost
from ninefold.rl.training.tracking import Tracker

_log = logging.getLogger(__name__)


def publish(
    config: Config,
    tracker: Tracker,
    folders: StageFolders,
    stages: Mapping[str, Artifact],
    rows: list[ResultRow],
    exported: Artifact | None,
    experts: Mapping[Cell, Artifact],
    card: str | None = None,
) -> None:
    """Write a finished run's outputs at the top of its folder. `card` is the text of the export's model card.

    `results.json` is replaced last but for the report, so a run that is killed in here publishes again.
    """
    run_dir = Path(config.run_dir)
    kept = folders.kept
    copies = ModelCopies(folders)
    card_path = run_dir / EXPORT / model_card.CARD
    signed = model_card.signed(card, exported.digest) if card and exported else None
    model_card.remove_outdated(card_path, signed)
    copies.publish_export(exported)
    if signed:
        model_card.add(card_path, signed)
    copies.publish_experts({"-".join(cell): expert for cell, expert in experts.items()})
    folders.digests.save()

    seconds = sum(each.seconds for each in stages.values())
    facts = {name: _facts(each) for name, each in stages.items()}
    results = json.dumps(formats.RESULTS.stamped({"seconds": seconds, "rows": rows, "stages": facts}), indent=1)
    path = run_dir / "results.json"
    _replace(run_dir / "config.json", json.dumps(formats.RESULTS.stamped(redacted(asdict(config))), indent=1), kept)
    changed = not _holds(path, results)
    if changed:
        # The run's own file has also had steps that were taken again, and stages that were replaced.
        logs = [each.path / METRICS for each in stages.values()]
        _replace(run_dir / METRICS, "".join(log.read_text() for log in logs if log.exists()), kept)
        if os.path.lexists(run_dir / REPORT):
            kept.add(run_dir / REPORT)
    tracker.results(rows, changed=changed)
    old = _replace(path, results, kept)
    if old:
        _log.warning("The results are replaced. The old ones are in %s, and the folders that it names.", old)
    if not (run_dir / REPORT).exists():
        write_report(ReportConfig(config.run_dir))


def _replace(path: Path, text: str, kept: KeptFolder) -> Path | None:
    """Write a file. What it held may have been edited, so that is kept, and its new place is returned."""
    if _holds(path, text):
        return None
    partial = write_partial(path, text)
    old = kept.add(path) if os.path.lexists(path) else None
    partial.rename(path)
    return old


def _holds(path: Path, text: str) -> bool:
    return path.is_file() and path.read_bytes() == text.encode()


def _facts(stage: Artifact) -> dict[str, object]:
    cost = {f"{kind}_tokens": count for kind, count in Cost.load(stage.path)._asdict().items()}
    extension = {"extended_from": stage.extended_from} if stage.extended_from else {}
    return {"folder": stage.path.name, "seconds": stage.seconds, **cost, **extension}
