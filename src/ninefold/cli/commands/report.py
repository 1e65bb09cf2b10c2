"""`ninefold report`: write a run's report.html, and print its path."""

from ninefold.cli.launch import launch
from ninefold.evaluation.report.page import ReportConfig, write_report


def main(words: list[str]) -> None:
    """Run the command."""
    launch("plain", ReportConfig, _report, words)


def _report(config: ReportConfig) -> None:
    print(write_report(config))
