"""A pytest plugin that prints its counts and failures as it goes, so that a run that is cut short still has them."""

import json
from typing import Any

_LINES_KEPT = 40
_figures: dict[str, Any] = {"passed": 0, "skipped": 0, "failed": 0}


def pytest_runtest_logreport(report: Any) -> None:
    """Count a test. Its setup and teardown count only if they do not pass."""
    if report.when == "call" or not report.passed:
        _record(report)


def pytest_collectreport(report: Any) -> None:
    """Count a file that could not be imported."""
    if report.failed:
        _record(report)


def _record(report: Any) -> None:
    _figures[report.outcome] += 1
    failure = {report.nodeid: report.longreprtext.splitlines()[-_LINES_KEPT:]} if report.failed else {}
    print("\n" + json.dumps({"figures": _figures | failure}), flush=True)
