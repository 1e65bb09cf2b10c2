"""Cold-start episodes from a teacher model. It acts through the harnesses, and what the verifier passes is kept.

The teacher reads and writes text, and its turns are encoded for the student, so any model can teach.
"""

import contextlib
import itertools
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from ninefold.core import interrupts, seeds
from ninefold.core.errors import RunError
from ninefold.core.progress import Progress
from ninefold.core.settings import setting
from ninefold.envs.types import TaskFamily
from ninefold.harnesses.tokens.renderer import Renderer
from ninefold.harnesses.tokens.transcript import Transcriber
from ninefold.rl.inference.clients.types import ChatRequest, ClientConfig, LLMClient
from ninefold.rl.inference.engine import Completion
from ninefold.rl.rollout.episode import Episode
from ninefold.rl.rollout.prompts import Prompt, PromptBuilder
from ninefold.rl.rollout.types import Rollout, Stop, over_budget, passed

_UNANSWERED = "it did not answer, or its turn was cut off"
_log = logging.getLogger(__name__)


@dataclass
class TeacherConfig(ClientConfig):
    """A model that writes episodes for the cold start, in a folder, on the hub or at an endpoint."""

    episodes: int = setting(256, at_least=1)
    """Episodes that the teacher attempts in each domain."""
    batch: int = setting(4, at_least=1)
    """Kept episodes from each domain in each SFT step."""
    temperature: float = setting(0.7, at_least=0)
    """The teacher's sampling temperature."""
    max_tokens: int = setting(1024, at_least=1)
    """The most tokens in one of the teacher's turns."""


def teacher_rollouts(config: TeacherConfig, prompts: PromptBuilder, domain: str) -> list[Rollout]:
    """Make the rollouts that the teacher is to attempt. They take the efforts in turn."""
    rng = seeds.stream(prompts.seed, "teacher", domain)
    efforts = itertools.cycle(prompts.efforts)
    tasks = itertools.islice(prompts.domains[domain].source.draw(rng, "train"), config.episodes)
    rollouts = []
    for group, task in enumerate(tasks):
        prompt = Prompt((domain, next(efforts)), task, prompts.rotation.draw(rng))
        rollouts.append(prompts.rollout(prompt, group, rng.getrandbits(63)))
    return rollouts


def kept_episodes(domain: str, attempted: Sequence[Rollout]) -> list[Rollout]:
    """Return the teacher's episodes that passed, and log what became of the others."""
    kept = list(filter(passed, attempted))
    counts = {
        "tried": len(attempted),
        "kept": len(kept),
        "too_long": sum(map(over_budget, attempted)),
        "unanswered_or_crashed": sum(rollout.crashed for rollout in attempted),
        "lost": sum(rollout.lost for rollout in attempted),
    }
    _log.log(logging.INFO if kept else logging.WARNING, "The teacher's %s episodes: %s", domain, json.dumps(counts))
    return kept


@dataclass(frozen=True)
class TeacherAgent:
    """Runs episodes in this process, with a teacher model in the policy's place."""

    config: TeacherConfig
    client: LLMClient
    renderer: Renderer
    """The student's."""
    families: Mapping[str, TaskFamily]
    review: Callable[[Sequence[Rollout]], None]
    """Is shown each batch's ended episodes, and may stop the run. It is `RolloutManager.review`."""

    def generate(self, rollouts: Sequence[Rollout]) -> list[Rollout]:
        """Run rollouts to their end, in place."""
        transcriber = Transcriber(self.renderer)
        with contextlib.ExitStack() as stack:
            episodes = []
            for rollout in rollouts:
                episode = Episode(rollout, self.families[rollout.task.env], transcriber)
                # An outage leaves no sandbox open, and nothing of this batch is saved.
                stack.callback(episode.close)
                episodes.append(episode)
            progress = Progress("The teacher has finished %d of this batch's %d episodes")
            while running := [episode for episode in episodes if episode.rollout.stop is None]:
                interrupts.check()
                progress.update(len(episodes) - len(running), len(episodes))
                self._take_turns(transcriber, running)
        self.review([rollout for rollout in rollouts if rollout.crash != _UNANSWERED])
        if all(rollout.stop is Stop.CRASHED for rollout in rollouts):
            raise RunError(f"the teacher finished no episode of a batch: {rollouts[0].crash}")
        return list(rollouts)

    def _take_turns(self, transcriber: Transcriber, episodes: Sequence[Episode]) -> None:
        config = self.config
        requests = []
        for episode in episodes:
            system, turns = transcriber.conversation(episode.segment)
            seed = episode.request(0).seed
            requests.append(ChatRequest(system, turns, config.max_tokens, config.temperature, seed, whole=True))
        for episode, reply in zip(episodes, self.client.answer(requests), strict=True):
            if reply is None:
                episode.rollout.fail(_UNANSWERED)
            else:
                given, trained = transcriber.transcribed_turn(reply, episode.rollout.harness.format)
                episode.segment.add(given)
                _feed(episode, trained)


def _feed(episode: Episode, tokens: list[int]) -> None:
    """Hand over a turn as an engine would, so that the student's limits hold. It has no log-probabilities."""
    while tokens and episode.rollout.stop is None:
        room = episode.request(0).max_tokens
        part = tokens[:room]
        tokens = tokens[room:]
        episode.accept(Completion(0, part, [0.0] * len(part), [0] * len(part)))
