"""Outside agents, in a jail or in a thread, and a scripted policy for them."""

import socket
from collections import defaultdict, deque

import fake_agent

from ninefold.envs.catalog import FAMILIES
from ninefold.envs.outside_agent import OutsideAgent
from ninefold.envs.types import Call, SingleTurnEnv, Task, TaskFamily, Verdict
from ninefold.harnesses.harness import Harness, Program
from ninefold.harnesses.messages import Message
from ninefold.harnesses.tokens.scratch_tokenizer import byte_renderer
from ninefold.rl.inference.engine import Completion
from ninefold.rl.rollout.worker import run_episodes
from support.episodes import make_rollout
from support.tasks import make_task, solved

OWN_TASK = Task("own", "task", "The task.", {})


def program_harness(command=("python", fake_agent.__file__, "{base_url}", "{task}"), **settings):
    settings.setdefault("mounts", (fake_agent.__file__,))
    return Harness("fake", "", "native", program=Program(tuple(command), **settings))


class OwnAgentFamily(TaskFamily):
    """Its agent is `play(client)`, and what that returns is the score."""

    name = "own"
    domain = "agents"
    brings_agent = True

    def __init__(self, play):
        self._play = play

    def open(self, task):
        return _OwnAgent(self._play)

    def verify(self, task, snapshot):
        return Verdict(float(snapshot["reply"] or 0))


class _OwnAgent(SingleTurnEnv, OutsideAgent):
    def __init__(self, play):
        super().__init__()
        self._play = play

    def run(self, gateway):
        listener = socket.create_server(("127.0.0.1", 0))
        gateway.serve(listener, "key")
        self.submit(self._play(fake_agent.Client(f"http://127.0.0.1:{listener.getsockname()[1]}/v1", "key")))


def say(text="Done.", thinking=None, calls=(), renderer=None):
    """Return the tokens of a turn."""
    return (renderer or byte_renderer()).chat.turn(Message("assistant", text, thinking, tuple(calls)))


def run(command, tool="bash", argument="command"):
    return say("", "Let me see.", [Call(tool, {argument: command})])


def repair_command(task):
    """Return a shell command that solves a `repository` task."""
    files = solved(task).files.texts
    changed = [path for path, text in task.data["files"].items() if files[path] != text]
    return "".join(f"cat > {path} <<'END'\n{files[path]}END\n" for path in changed)


class TurnEngine:
    """An engine that answers each of episode N's requests with the next turn of script N."""

    def __init__(self, *scripts):
        self._scripts = [deque(script) for script in scripts]
        self._waiting = []
        self.requests = defaultdict(list)

    def submit(self, request):
        self._waiting.append(request)
        self.requests[request.id].append(request)

    def step(self):
        completions = []
        while self._waiting:
            request = self._waiting.pop()
            tokens = self._scripts[request.id].popleft()[: request.max_tokens]
            completions.append(Completion(request.id, tokens, [-0.5] * len(tokens), [1] * len(tokens)))
        return completions

    def abort(self):
        unfinished = [Completion(request.id) for request in self._waiting]
        self._waiting = []
        return unfinished


def play_own(play, script, **limits):
    """Run an episode whose agent is `play(client)`."""
    rollout = make_rollout(OWN_TASK, **limits)
    run_episodes([rollout], TurnEngine(script), {"own": OwnAgentFamily(play)}, byte_renderer())
    return rollout


def program_rollout(harness, task=None, **options):
    limits = {"max_tokens": 5000, "max_context": 100_000}
    return make_rollout(task or make_task("repository"), harness, **limits | options)


def play_program(harness, script, task=None, **limits):
    """Run an episode of `repository` under a program."""
    rollout = program_rollout(harness, task, **limits)
    run_episodes([rollout], TurnEngine(script), FAMILIES, byte_renderer())
    return rollout


def trained(rollout):
    return [sample.tokens[position] for sample in rollout.training_samples() for position in sample.trained]
