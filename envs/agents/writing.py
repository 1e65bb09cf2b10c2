"""Writing to a brief. No rule can say how good a text is, so the verifier only admits it to the judge."""

import random
from collections.abc import Sequence
from dataclasses import replace

from ninefold.data.keys import text_key
from ninefold.envs.agents.relay import PEOPLE, ROOMS, TOPICS
from ninefold.envs.general.corpus import has_phrase
from ninefold.envs.types import Answer, SingleTurnEnv, Snapshot, Solution, Task, TaskFamily, Verdict

_DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday")
_NEWS = {
    "invites them to": ("You are invited to {}.", "Please join us for {}."),
    "reminds them of": ("This is a reminder of {}.", "Please remember {}."),
    "asks them to chair": ("Would you be willing to chair {}?", "We would be glad if you could chair {}."),
}
"""Each purpose of a note, and the ways that a reference note puts it."""
_EXTRAS = (
    ("they should bring the {}", "Please bring the {}.", ("figures", "slides", "contract", "minutes")),
    ("it lasts {} minutes", "It should last about {} minutes.", ("20", "30", "45", "90")),
    ("questions go to {}", "If you have questions, {} can help.", tuple(map(str.title, PEOPLE))),
)
"""Further facts: how the brief asks for each, how a reference note says it, and its values."""
_ENDINGS = ("Thank you.", "I hope to see you there.", "Let me know if that does not suit you.")


class Writing(TaskFamily):
    """A short note. Each level adds a fact that it must carry."""

    name = "writing"
    domain = "agents"
    uses_judge = True
    max_level = 1 + len(_EXTRAS)
    words = (*map(str.title, PEOPLE), *TOPICS, *ROOMS, *_DAYS)

    def generate(self, rng: random.Random, level: int) -> Task:
        name = rng.choice(PEOPLE).title()
        topic = rng.choice(TOPICS)
        room = rng.choice(ROOMS)
        day = rng.choice(_DAYS)
        purpose = rng.choice(tuple(_NEWS))
        meeting = f"the {topic} meeting on {day} in the {room} room"
        brief = [f"Write a short note to {name} that {purpose} {meeting}."]
        reference = [f"Dear {name},", rng.choice(_NEWS[purpose]).format(meeting)]
        facts = [topic, day, room]
        for request, sentence, values in rng.sample(_EXTRAS, level - 1):
            fact = rng.choice(values)
            facts.append(fact)
            brief.append(f"Say that {request.format(fact)}.")
            reference.append(sentence.format(fact))
        reference.append(rng.choice(_ENDINGS))
        return replace(writing_task(" ".join(brief), " ".join(reference), facts), level=level)

    def solution_is_worth_imitating(self, task: Task) -> bool:
        return bool(task.data["reference"])

    def open(self, task: Task) -> SingleTurnEnv:
        return SingleTurnEnv()

    def verify(self, task: Task, snapshot: Snapshot) -> Verdict:
        if not snapshot["reply"].strip():
            return Verdict(0.0, "nothing was written")
        for fact in task.data["mentions"]:
            if not has_phrase(snapshot["reply"], fact):
                return Verdict(0.0, f"it does not mention {fact}")
        return Verdict(1.0, "it is for the judge to score", provisional=True)

    def solve(self, task: Task, care: float) -> Solution:
        """Give the reference. With none it lists the facts, which is only for measuring, and not for the cold start."""
        yield Answer(task.data["reference"] or " ".join([*task.data["mentions"], "..."]))


def writing_task(brief: str, reference: str | None, mentions: Sequence[str]) -> Task:
    """Make the task of a brief. A reply must hold each phrase of `mentions` to reach the judge."""
    data = {"reference": reference, "mentions": list(mentions)}
    return Task(Writing.name, text_key(brief), brief, data)
