"""Trying an outside agent before a run, with no model: does it start, ask for a reply, and understand one?"""

import contextlib
from dataclasses import replace

from ninefold.core.errors import InputError
from ninefold.envs.types import Task, TaskFamily
from ninefold.harnesses.chat.template import TemplateError
from ninefold.harnesses.harness import Harness
from ninefold.harnesses.messages import Message
from ninefold.harnesses.tokens.renderer import Renderer
from ninefold.rl.inference.server.types import Reply, ServerRequest
from ninefold.rl.rollout.gateway.episode import SECONDS_TO_RETURN, describe_failure, outside_agent
from ninefold.rl.rollout.gateway.recorder import Recorder
from ninefold.rl.rollout.gateway.server import EpisodeGateway, Pending, episode_over

_REPLY = Reply(Message("assistant", "Done."), 1, 1, "stop")
_PROGRAM_SECONDS = 180.0
"""A program that is stuck should not keep the user waiting for as long as an episode may take."""
_SECONDS_BETWEEN_POLLS = 0.01


def first_prompt(
    family: TaskFamily, task: Task, harness: Harness, renderer: Renderer, effort_message: str, max_context: int
) -> list[int]:
    """Run a task's outside agent, and return its first request as token ids. Raises InputError if the agent fails.

    A program is also given one reply, after which it must exit with status 0 or make another request.
    """
    where = f"envs.{family.name}" if family.brings_agent else f"harness {harness.name}"
    if harness.program and harness.program.seconds > _PROGRAM_SECONDS:
        harness = replace(harness, program=replace(harness.program, seconds=_PROGRAM_SECONDS))
    recorder = Recorder(renderer.chat, effort_message, [])

    def render(request: ServerRequest) -> list[int]:
        return recorder.render(request.messages, request.tools).tokens

    with contextlib.closing(family.open(task)) as env:
        agent = outside_agent(harness, task, env)
        gateway = EpisodeGateway(agent, max_context, lambda request: len(render(request)))
        try:
            first = last = _next_request(gateway)
            if first and not family.brings_agent:
                first.reply.set_result(_REPLY)
                last = _next_request(gateway)
            if last:
                last.reply.set_exception(episode_over())
        finally:
            gateway.end()
            gateway.join(SECONDS_TO_RETURN)
    if first is None or (last is None and gateway.error):
        raise InputError(f"{where}: {describe_failure(agent, gateway.error)}")

    if first.request.tools:
        renderer.chat.check_tools()
    try:
        return render(first.request)
    except TemplateError as error:
        raise InputError(f"{where}: the model's chat template refuses its first request: {error}") from None


def _next_request(gateway: EpisodeGateway) -> Pending | None:
    """Wait for a request, or return None when the agent has ended."""
    while gateway.running:
        pending = gateway.take()
        if pending:
            return pending
        gateway.join(_SECONDS_BETWEEN_POLLS)
    return None
