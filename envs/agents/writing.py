"""Writing to a brief. No rule can say how good a text is, so the verifier only admits it to the judge."""

import random
from collections.abc import Sequence

from ninefold.data.keys import key_of
from ninefold.envs.agents.relay import PEOPLE, ROOMS, TOPICS
from ninefold.envs.general.corpus import has_phrase
from ninefold.envs.general.reasoning import SingleTurnEnv
from ninefold.envs.types import Answer, Snapshot, Solution, Task, TaskFamily, Verdict

_DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday")
_NEWS = {
    "invites them to": ("You are invited to {}.", "Please join us for {}."),
    "reminds them of": ("This is a reminder of {}.", "Please remember {}."),
    "asks them to chair": ("Would you be willing to chair {}?", "We would be glad if you could chair {}."),
}
_EXTRAS = (
    ("they should bring the {}", "Please bring the {}.", ("figures", "slides", "contract", "minutes")),
    ("it lasts {} minutes", "It should last about {} minutes.", ("20", "30", "45", "90")),
    ("questions go to {}", "If you have questions, {} can help.", tuple(map(str.title, PEOPLE))),
)
_ENDINGS = ("Thank you.", "I hope to see you there.", "Let me know if that does not suit you.")


class Writing(TaskFamily):
    """A short note. Each level adds a fact that it must carry."""

    name, domain, slow = "writing", "agents", False
    uses_judge = True
    max_level = 1 + len(_EXTRAS)
    words = (*map(str.title, PEOPLE), *TOPICS, *ROOMS, *_DAYS)

    def generate(self, rng: random.Random, level: int) -> Task:
        name, topic, room, day, purpose = map(rng.choice, (PEOPLE, TOPICS, ROOMS, _DAYS, tuple(_NEWS)))
        meeting = f"the {topic} meeting on {day} in the {room} room"
        asks, facts = [f"Write a short note to {name.title()} that {purpose} {meeting}."], [topic, day, room]
        lines = [f"Dear {name.title()},", rng.choice(_NEWS[purpose]).format(meeting)]
        for ask, line, values in rng.sample(_EXTRAS, level - 1):
            facts.append(rng.choice(values))
            asks.append(f"Say that {ask.format(facts[-1])}.")
            lines.append(line.format(facts[-1]))
        task = writing_task(" ".join(asks), " ".join([*lines, rng.choice(_ENDINGS)]), facts)
        return Task(task.env, task.key, task.prompt, task.data, level)

    def has_worthy_solution(self, task: Task) -> bool:
        return bool(task.data["reference"])

    def open(self, task: Task) -> SingleTurnEnv:
        return SingleTurnEnv()

    def verify(self, task: Task, snapshot: Snapshot) -> Verdict:
        if not snapshot["reply"].strip():
            return Verdict(0.0, "nothing was written")
        if missing := [fact for fact in task.data["mentions"] if not has_phrase(snapshot["reply"], fact)]:
            return Verdict(0.0, f"it does not mention {missing[0]}")
        return Verdict(1.0, "it is for the judge to score", provisional=True)

    def solve(self, task: Task, care: float) -> Solution:
        """A brief with no reference is only for measuring: it is kept out of the cold start."""
        yield Answer(task.data["reference"] or " ".join([*task.data["mentions"], "..."]))


def writing_task(brief: str, reference: str | None, mentions: Sequence[str]) -> Task:
    data = {"reference": reference, "mentions": list(mentions)}
    return Task(Writing.name, key_of(brief), brief, data)
