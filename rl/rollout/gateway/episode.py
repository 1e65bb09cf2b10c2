"""An episode whose turns are an outside agent's requests."""

import bisect
import time
from dataclasses import dataclass, replace
from typing import Literal

from ninefold.core.errors import ServiceLost, first_line
from ninefold.core.user_code.calls import describe_error
from ninefold.envs.coding.terminal import TerminalEnv
from ninefold.envs.outside_agent import AgentCutOff, OutsideAgent
from ninefold.envs.types import Environment, Task, TaskFamily
from ninefold.harnesses.chat.template import TemplateError
from ninefold.harnesses.harness import Harness
from ninefold.harnesses.messages import Message
from ninefold.harnesses.tokens.renderer import Renderer
from ninefold.harnesses.tokens.segments import TokenKind
from ninefold.rl.inference.engine import Completion, GenerationRequest
from ninefold.rl.inference.server.stops import cut_at_stop
from ninefold.rl.inference.server.types import Reply, RequestError, ServerRequest
from ninefold.rl.rollout.episode import BaseEpisode
from ninefold.rl.rollout.gateway.program import ProgramAgent
from ninefold.rl.rollout.gateway.recorder import Context, Recorder
from ninefold.rl.rollout.gateway.server import EpisodeGateway, Pending, episode_over
from ninefold.rl.rollout.heartbeat import Heartbeat
from ninefold.rl.rollout.types import Rollout, Stop

SECONDS_TO_RETURN = 30.0
"""How long an agent may go on after its episode is over."""
_MAX_SEGMENTS = 1000
"""Each is a sequence to train on, however few of its tokens were sampled."""
_MAX_CONTEXTS = 32
"""How many times `max_context` all of an episode's segments may hold. It bounds the cost of training on one."""


def has_outside_agent(rollout: Rollout, family: TaskFamily) -> bool:
    """Tell whether a rollout goes through the gateway."""
    return family.brings_agent or rollout.harness.program is not None


def outside_agent(harness: Harness, task: Task, env: Environment) -> OutsideAgent:
    """Return the agent that plays an episode: the environment's own, or else the harness's program."""
    if isinstance(env, OutsideAgent):
        return env
    if harness.program is None or not isinstance(env, TerminalEnv):
        raise TypeError(f"the harness {harness.name} has no program that can work on a {task.env} task")
    return ProgramAgent(harness.program, task, env)


def describe_failure(agent: OutsideAgent, error: BaseException | None) -> str:
    """Say in one line why an agent failed, and what it printed last. With no error, it never asked for a reply."""
    if error is None:
        reason = "the agent ended with no request that could be answered"
    elif isinstance(error, ServiceLost | AgentCutOff):
        reason = first_line(error)
    else:
        reason = describe_error(error)
    return f"{reason}: {agent.output}" if agent.output else reason


@dataclass(frozen=True)
class _Turn:
    """The request that is being answered."""

    pending: Pending
    context: Context
    segment: int


class GatewayEpisode(BaseEpisode):
    """Answers an agent's requests one at a time, in the order that they came, so that every limit is exact.

    The agent's memory is in its own process, so this cannot be saved half-way.
    """

    def __init__(self, rollout: Rollout, family: TaskFamily, renderer: Renderer, heartbeat: Heartbeat) -> None:
        super().__init__(rollout, family, renderer, heartbeat)
        self._recorder = Recorder(renderer.chat, rollout.effort_message, rollout.segments)
        self._gateway: EpisodeGateway | None = None
        self._turn: _Turn | None = None
        self._deadline = float("inf")

    @property
    def running(self) -> bool:
        """Whether its agent has started, and is not yet done with."""
        return self._gateway is not None

    def start(self) -> None:
        """Open the environment, and start the agent."""
        self._guarded("open", self._open)

    def poll(self) -> bool:
        """Take up the agent's next request, or its end. Return whether there is now a `request` for the engine."""
        gateway = self._gateway
        if gateway is None or self._turn:
            return False
        if not gateway.running or time.monotonic() > self._deadline:
            self._settle(gateway)
            return False
        pending = gateway.take()
        if pending:
            self._begin_turn(pending)
        return self._turn is not None

    def request(self, id: int) -> GenerationRequest:
        """The agent may ask for fewer tokens. Its temperature and its seed count for nothing."""
        turn = self._turn
        assert turn is not None
        left = self._tokens_left(len(turn.context.tokens))
        return self._request(id, turn.segment, min(left, turn.pending.request.max_tokens or left))

    def accept(self, completion: Completion) -> None:
        """Append the sampled turn, and give the agent its reply."""
        turn = self._turn
        assert turn is not None
        self._guarded("act", lambda: self._answer(turn, completion))
        if self.rollout.stop:
            self.end()

    def end(self) -> None:
        """Tell the agent that the episode is over."""
        if self._gateway is None:
            return
        self._gateway.end()
        self._deadline = min(self._deadline, time.monotonic() + SECONDS_TO_RETURN)
        if self._turn:
            self._turn.pending.reply.set_exception(episode_over())
            self._turn = None

    def join(self) -> None:
        """Wait for an agent that has been told to `end`."""
        if self._gateway:
            self._gateway.join(max(0, self._deadline - time.monotonic()))

    def _open(self) -> None:
        rollout = self.rollout
        self._agent = outside_agent(rollout.harness, rollout.task, self._open_environment())
        self._gateway = EpisodeGateway(
            self._agent, rollout.limits.max_context, lambda request: len(self._render(request).tokens)
        )

    def _render(self, request: ServerRequest) -> Context:
        try:
            return self._recorder.render(request.messages, request.tools)
        except TemplateError as error:
            raise RequestError(f"the model's chat template refuses this conversation: {error}") from None

    def _begin_turn(self, pending: Pending) -> None:
        rollout = self.rollout
        try:
            context = self._render(pending.request)
        except Exception as error:
            # Whatever a request holds, it can harm only its own episode.
            pending.reply.set_exception(error)
            return
        self._stop_at_limits(len(context.tokens))
        if context.segment is None and self._has_too_many_segments():
            rollout.stop = rollout.stop or Stop.CAP
        if rollout.stop:
            self.end()
            pending.reply.set_exception(episode_over())
        else:
            self._turn = _Turn(pending, context, self._recorder.begin_turn(context))

    def _answer(self, turn: _Turn, completion: Completion) -> None:
        request = turn.pending.request
        segment = self.rollout.segments[turn.segment]
        start = len(turn.context.tokens)
        completion = self._until_stop_string(completion, request)
        is_whole = self._append(completion, segment, start)
        if not is_whole:
            self._stop_at_limits(len(segment.tokens))
        if self.rollout.stop:
            return

        tokens = completion.tokens[:-1] if is_whole else completion.tokens
        message, stop_string = cut_at_stop(self._read(tokens, request, is_whole=is_whole), request.stop)
        if is_whole and stop_string is None:
            self._recorder.end_turn(turn.context, turn.segment, message)
        thinking_tokens = segment.kinds[start:].count(TokenKind.THINKING)
        finish: Literal["stop", "length"] = "stop" if is_whole or stop_string else "length"
        reply = Reply(message, start, len(completion.tokens), finish, stop_string, thinking_tokens)
        self._turn = None
        turn.pending.reply.set_result(reply)

    def _has_too_many_segments(self) -> bool:
        segments = self.rollout.segments
        tokens = sum(len(segment.tokens) for segment in segments)
        return len(segments) >= _MAX_SEGMENTS or tokens >= _MAX_CONTEXTS * self.rollout.limits.max_context

    def _until_stop_string(self, completion: Completion, request: ServerRequest) -> Completion:
        """Drop the tokens after the first of the request's stop strings, as if the engine had stopped there."""

        def has_stop(length: int) -> bool:
            tokens = [token for token in completion.tokens[:length] if token not in self._renderer.stop_ids]
            _, stop_string = cut_at_stop(self._renderer.chat.read(tokens, request.tools), request.stop)
            return stop_string is not None

        total = len(completion.tokens)
        if not request.stop or not has_stop(total):
            return completion
        kept = bisect.bisect_left(range(total), True, key=has_stop)
        routes = completion.routes[: len(completion.routes) - (total - kept)]
        return Completion(
            completion.id, completion.tokens[:kept], completion.logprobs[:kept], completion.versions[:kept], routes
        )

    def _read(self, tokens: list[int], request: ServerRequest, *, is_whole: bool) -> Message:
        """Return a turn as the agent gets it, and count its calls. A turn that is cut short has none."""
        chat = self._renderer.chat
        state = self.rollout.state
        state.turns += 1
        if not is_whole:
            return chat.read(tokens)
        message = chat.read(tokens, request.tools)
        # A turn with a malformed call is read as text.
        attempts = message.calls or chat.parse(tokens, {tool["name"]: {} for tool in request.tools}).calls
        state.calls += len(attempts)
        state.malformed_calls += len(attempts) - len(message.calls)
        return message if request.parallel_calls else replace(message, calls=message.calls[:1])

    def _settle(self, gateway: EpisodeGateway) -> None:
        """Decide how the episode has ended. Once it has sampled a token, no failure of a program excuses it."""
        rollout = self.rollout
        error = gateway.error
        gateway.end()
        self._gateway = None
        if rollout.stop:
            # It was stopped at a limit, and what the agent made of that is of no interest.
            return
        if not rollout.sampled or isinstance(error, ServiceLost):
            rollout.lose(describe_failure(self._agent, error))
        elif gateway.overflowed.is_set():
            rollout.stop = Stop.CAP
        elif isinstance(error, AgentCutOff):
            rollout.stop = Stop.CAP
            rollout.fail(describe_failure(self._agent, error))
        elif error:
            rollout.fail(describe_failure(self._agent, error))
        else:
            rollout.stop = Stop.FINISHED
