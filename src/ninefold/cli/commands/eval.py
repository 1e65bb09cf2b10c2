"""`ninefold eval`: score one model, and print the results."""

from ninefold.cli import printing
from ninefold.cli.launch import launch
from ninefold.pipeline.config import EvaluateConfig
from ninefold.pipeline.evaluate_model import evaluate_model


def main(words: list[str]) -> None:
    """Run the command."""
    launch("recipe", EvaluateConfig, _evaluate, words)


def _evaluate(config: EvaluateConfig) -> None:
    print(printing.listing(evaluate_model(config)))
