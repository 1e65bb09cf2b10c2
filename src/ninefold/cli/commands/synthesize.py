"""`ninefold synthesize`: write new tasks from documents, and print how many were kept and dropped."""

import json

from ninefold.cli.launch import launch
from ninefold.synthesis.command import SynthesizeConfig, synthesize


def main(words: list[str]) -> None:
    """Run the command."""
    launch("plain", SynthesizeConfig, _synthesize, words)


def _synthesize(config: SynthesizeConfig) -> None:
    print(json.dumps(synthesize(config)))
