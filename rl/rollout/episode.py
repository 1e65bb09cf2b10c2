"""A running rollout: its environment is open, and the tokens sampled for it are turned into actions."""

import json
import logging
from collections import Counter
from collections.abc import Callable

from ninefold.core import seeds
from ninefold.core.errors import ServiceLost, first_line
from ninefold.core.user_code.calls import call_with_retries, describe_error
from ninefold.envs.types import Environment, TaskFamily
from ninefold.harnesses.agent_loop import AgentLoop
from ninefold.harnesses.tokens.control_tokens import NoEncoder
from ninefold.harnesses.tokens.renderer import Renderer
from ninefold.harnesses.tokens.routes import join_routes
from ninefold.harnesses.tokens.segments import Segment, TokenKind
from ninefold.harnesses.tools.tool_context import ToolContext
from ninefold.rl.inference.engine import Completion, GenerationRequest
from ninefold.rl.rollout.heartbeat import Heartbeat
from ninefold.rl.rollout.types import Rollout, Stop

_log = logging.getLogger(__name__)


class BaseEpisode:
    """One rollout and its open environment, whoever decides what the policy is asked next.

    An error in the environment fails the episode, and a lost service loses it. Neither goes any further.
    """

    def __init__(self, rollout: Rollout, family: TaskFamily, renderer: Renderer, heartbeat: Heartbeat | None) -> None:
        self.rollout = rollout
        self._family = family
        self._renderer = renderer
        self._heartbeat = heartbeat or Heartbeat()
        self._env: Environment | None = None
        # Running counts, so that a turn costs the same however long the episode is.
        self._counts = Counter(kind for segment in rollout.segments for kind in segment.kinds if kind)

    def request(self, id: int) -> GenerationRequest:
        """Return the next request to the engine, for no more tokens than could reach the nearest limit."""
        raise NotImplementedError

    def accept(self, completion: Completion) -> None:
        """Append sampled tokens, and act on them if they end a turn."""
        raise NotImplementedError

    def close(self) -> None:
        """Keep the environment's state, and have it verified if the episode is over."""
        if self._env is None:
            return
        if self.rollout.crash is None:
            self._guarded("close", self._save_and_verify)
        if self.rollout.crash:
            # It may hold what cannot be stored, and nothing will read it again.
            self.rollout.state.modules.clear()
        self.release()

    def release(self) -> None:
        """Close the environment, if it is open. The outcome stands, whatever becomes of that."""
        env = self._env
        self._env = None
        try:
            if env:
                env.close()
        except Exception as error:
            _log.warning("An episode of %s could not be closed: %s", self.rollout.task.env, describe_error(error))

    def _open_environment(self) -> Environment:
        rollout = self.rollout
        name = rollout.task.env
        env = call_with_retries(f"opening {name}", lambda: self._family.open(rollout.task))
        self._env = env
        snapshot = rollout.snapshot
        if snapshot is not None:
            call_with_retries(f"restoring {name}", lambda: env.restore(snapshot))
        return env

    def _request(self, id: int, index: int, max_tokens: int) -> GenerationRequest:
        """Return a request to go on with the segment at `index`. Each segment has its own sampling noise."""
        rollout = self.rollout
        segment = rollout.segments[index]
        seed = seeds.derive(rollout.seed, index) if index else rollout.seed
        return GenerationRequest(id, segment.tokens, max_tokens, seed, rollout.temperature, len(segment.routes))

    def _append(self, completion: Completion, segment: Segment, turn_start: int) -> bool:
        """Add sampled tokens to the turn that ends a segment. Return whether the turn is now whole."""
        segment.tokens += completion.tokens
        segment.logprobs += completion.logprobs
        segment.versions += completion.versions
        segment.routes = join_routes(segment.routes, completion.routes)
        turn = segment.tokens[turn_start:]
        kinds = list(self._renderer.kinds(turn))[len(segment.kinds) - turn_start :]
        segment.kinds += kinds
        self._counts.update(kinds)
        return bool(turn) and turn[-1] in self._renderer.stop_ids

    def _save_and_verify(self) -> None:
        rollout = self.rollout
        env = self._env
        assert env is not None
        # A harness module's state is stored with the rollout too.
        json.dumps(rollout.state.modules)
        rollout.snapshot = call_with_retries(f"saving {rollout.task.env}", env.snapshot)
        if rollout.stop is None:
            return
        verdict = call_with_retries(
            f"verifying {rollout.task.env}", lambda: self._family.verify(rollout.task, env.snapshot())
        )
        rollout.verdict = verdict
        if verdict.crashed:
            rollout.crash = verdict.reason

    def _tokens_left(self, context: int) -> int:
        """Return how many tokens may be sampled after a context of this length."""
        limits = self.rollout.limits
        counts = self._counts
        left = [limits.max_tokens - counts.total(), limits.max_context - context]
        # These two may be met exactly, so it takes one token more to know that they are broken.
        if limits.budget is not None:
            left.append(limits.budget + 1 - limits.spent(counts[TokenKind.THINKING], counts.total()))
        if limits.max_reply_tokens is not None:
            left.append(limits.max_reply_tokens + 1 - counts[TokenKind.ANSWER] - counts[TokenKind.CALL])
        return min(left)

    def _stop_at_limits(self, context: int) -> None:
        rollout = self.rollout
        if rollout.stop is None and self._tokens_left(context) <= 0:
            over = rollout.limits.budget is not None and rollout.spent > rollout.limits.budget
            rollout.stop = Stop.BUDGET if over else Stop.CAP

    def _guarded(self, step: str, action: Callable[[], None]) -> None:
        rollout = self.rollout
        try:
            with self._heartbeat.step(f"{step} {rollout.domain} {rollout.effort} {rollout.seed} {rollout.state.turns}"):
                action()
        except ServiceLost as error:
            rollout.lose(first_line(error))
        except NoEncoder:
            # It is no fault of the policy's, which a score of 0 would teach to avoid the tool.
            raise
        except Exception as error:
            rollout.fail(describe_error(error))


class Episode(BaseEpisode):
    """An episode under a simulated harness. It holds nothing that `close` does not write back into the rollout."""

    def __init__(
        self,
        rollout: Rollout,
        family: TaskFamily,
        renderer: Renderer,
        agent_loop: type[AgentLoop] = AgentLoop,
        heartbeat: Heartbeat | None = None,
    ) -> None:
        super().__init__(rollout, family, renderer, heartbeat)
        self._guarded("open", lambda: self._open(agent_loop))

    @property
    def segment(self) -> Segment:
        """Where the next token goes."""
        return self._agent_loop.segment

    def request(self, id: int) -> GenerationRequest:
        return self._request(id, self._agent_loop.agent.segment, self._tokens_left(len(self.segment.tokens)))

    def accept(self, completion: Completion) -> None:
        """Append sampled tokens. If they end a turn, the agent loop acts on it and appends the observation."""
        if self._append(completion, self.segment, self._agent_loop.agent.turn_start):
            self._guarded("act", self._act)
        if self.rollout.stop is None:
            self._stop_at_limits(len(self.segment.tokens))

    def _open(self, agent_loop: type[AgentLoop]) -> None:
        rollout = self.rollout
        env = self._open_environment()
        task = rollout.task
        window = rollout.limits.max_context
        tool_context = ToolContext(rollout.harness, env, rollout.state, window, task.system, task.earlier)
        self._agent_loop = agent_loop(tool_context, self._renderer, rollout.effort_message, rollout.segments)
        if not rollout.segments:
            self._agent_loop.begin(task.prompt)
        self._stop_at_limits(len(self.segment.tokens))

    def _act(self) -> None:
        self._agent_loop.advance()
        if self._agent_loop.finished:
            self.rollout.stop = Stop.FINISHED
