"""The agent loop: everything that happens between two sampled turns.

The engine samples onto the end of `AgentLoop.segment` until the turn ends. Then `AgentLoop.advance` takes these steps:

    TurnFormat.parse        the turn's token ids  ->  a reply, and tool calls under the names that the model was shown
    Toolbox.resolve         each call             ->  the real tool, and its checked arguments
    Environment.call        tool and arguments    ->  a result (a built-in tool runs in the harness instead)
    truncate                the result            ->  as much of it as the harness allows
    ContextBuilder.observe  all the results       ->  the observation's token ids, appended to the segment

A turn with no tool call is a reply. It ends the episode, unless the environment answers it as the user. If it is a
sub-agent's, it is the result of the parent's `delegate` call, and the parent goes on.
"""

import functools
import zlib
from typing import Any

from ninefold.core.user_code.calls import call_with_retries
from ninefold.data.pictures.text import Illustrated, illustrated, pictures_in, rewritten
from ninefold.envs.custom.methods import run_tool
from ninefold.envs.types import Call, Tool, ToolError
from ninefold.harnesses.chat.turn_formats import turn_format
from ninefold.harnesses.contexts import ContextBuilder
from ninefold.harnesses.messages import Message, Opening, ToolResult, Turn
from ninefold.harnesses.modules import INSTALLED_MODULES, apply_hook, module_tools
from ninefold.harnesses.prompts import system_prompt
from ninefold.harnesses.state import AgentState
from ninefold.harnesses.tokens.renderer import Renderer
from ninefold.harnesses.tokens.segments import Segment
from ninefold.harnesses.tools.builtin_tools import DELEGATE
from ninefold.harnesses.tools.tool_context import ToolContext
from ninefold.harnesses.tools.toolbox import HANDLERS, Toolbox, build_toolbox
from ninefold.harnesses.tools.truncation import truncate

_RECENT_CALLS = 32
"""How far back a call counts as a repeat."""


class AgentLoop:
    """Runs one episode under a harness: reads each assistant turn, runs its calls and appends the observation.

    All that it remembers is in `tool_context.state` and `segments`. So a paused episode resumes, at any token, under a
    new loop over the same two.
    """

    def __init__(self, tool_context: ToolContext, renderer: Renderer, effort: str, segments: list[Segment]) -> None:
        """`effort` is the message that tells the policy how hard to work."""
        self.tool_context = tool_context
        self.segments = segments
        self.format = turn_format(tool_context.harness.format, renderer)
        self._effort = effort
        self._reads_pictures = renderer.pictures is not None
        self._harness = tool_context.harness
        self._env = tool_context.env
        self._state = tool_context.state
        self._agents = tool_context.state.agents
        self._toolboxes: dict[tuple[tuple[Tool, ...], int], Toolbox] = {}

    @property
    def finished(self) -> bool:
        """Whether the main agent has given its final reply."""
        return not self._agents

    @property
    def agent(self) -> AgentState:
        """The agent whose turn it is: the main one, or the innermost sub-agent."""
        return self._agents[-1]

    @property
    def segment(self) -> Segment:
        """That agent's context, where the next turn is sampled."""
        return self.segments[self.agent.segment]

    @property
    def toolbox(self) -> Toolbox:
        """That agent's tools."""
        depth = len(self._agents) - 1
        key = (self._env.tools, depth)
        if key not in self._toolboxes:
            self._toolboxes[key] = build_toolbox(self._harness, self._env.tools, depth)
        return self._toolboxes[key]

    def begin(self, task: str) -> None:
        """Start an agent in a new segment, which holds the system prompt and `task`."""
        self._agents.append(AgentState(task))
        self._context_builder().begin(self.agent)

    def advance(self) -> list[ToolResult]:
        """Act on the turn at the end of `segment`. Return the results that the next turn is shown, if any."""
        self._state.turns += 1
        turn = self.read_turn()
        if self.agent.summarizing:
            return self._accept_summary(turn)
        if turn.calls:
            return self._run_calls(turn)
        return self._finish_agent(turn.reply)

    def read_turn(self) -> Turn:
        """Parse the tokens of the current agent's latest turn into a reply and tool calls."""
        tokens = self.segment.tokens[self.agent.turn_start :]
        return self.format.parse(tokens, self.toolbox.shown_tools)

    def system_prompt(self) -> str:
        """Write the current agent's system prompt."""
        depth = len(self._agents) - 1
        return system_prompt(self.tool_context, self.toolbox, depth, self._effort)

    def _run_calls(self, turn: Turn) -> list[ToolResult]:
        """Run the calls that have no result yet, in order, and append the observation.

        A `delegate` call stops this midway. The calls after it run when the sub-agent has finished.
        """
        results = self.agent.results
        for call in turn.calls[len(results) :]:
            try:
                tool, arguments = self._resolve(call, is_first=not results)
                text = self._execute(tool, arguments)
            except ToolError as error:
                text = f"Error: {error}."
            self._count_call(call, text)
            if text is None:
                return []
            if isinstance(text, Illustrated) and text.fallback is not None and not self._reads_pictures:
                text = text.fallback
            if self._harness.modules:
                text = rewritten(text, functools.partial(apply_hook, self._harness, self._state, "result"))
            # Some call formats write the tool's name beside its result.
            name = call.name if isinstance(call, Call) and call.name in self.toolbox.shown_tools else ""
            results.append(ToolResult(name, truncate(text, self.tool_context)))
        self._context_builder().observe(self.agent)
        return results

    def _resolve(self, call: Call | ToolError, *, is_first: bool) -> tuple[Tool, dict[str, Any]]:
        """Return the tool and arguments that a call means. A malformed call is counted, and raises ToolError."""
        try:
            if isinstance(call, ToolError):
                raise call
            if not is_first and not self._harness.tools.parallel:
                raise ToolError("only the first call of a turn is run")
            return self.toolbox.resolve(call)
        except ToolError:
            self._state.malformed_calls += 1
            raise

    def _execute(self, tool: Tool, arguments: dict[str, Any]) -> str | None:
        """Run a tool and return its result, or None if it started a sub-agent."""
        module = module_tools(self._harness).get(tool) if self._harness.modules else None
        if module:
            module_state = self._state.modules.setdefault(module, {})
            return run_tool(INSTALLED_MODULES[module].value, tool.name, module_state, arguments)
        if tool in HANDLERS:
            return HANDLERS[tool](self.tool_context, **arguments)
        if tool is DELEGATE:
            self._start_subagent(arguments["brief"])
            return None
        return call_with_retries(f"the tool {tool.name}", lambda: self._env.call(Call(tool.name, arguments)))

    def _count_call(self, call: Call | ToolError, result: str | None) -> None:
        state = self._state
        state.calls += 1
        if isinstance(call, Call):
            description = ascii((call.name, sorted(call.arguments.items()), result))
            checksum = zlib.crc32(description.encode())
            if checksum in state.recent_calls:
                state.repeated_calls += 1
            state.recent_calls = [*state.recent_calls, checksum][-_RECENT_CALLS:]

    def _start_subagent(self, task: str) -> None:
        if self._state.subagents >= self._harness.subagents.count:
            raise ToolError("there are no helpers left")
        self._state.subagents += 1
        # A brief cannot hold a picture, so a sub-agent is shown those of the task.
        self.begin(illustrated([*pictures_in(self._agents[0].task), task]))

    def _finish_agent(self, reply: str) -> list[ToolResult]:
        """Submit the main agent's reply, or give a sub-agent's to its parent."""
        message = self._env.submit(self.format.visible(reply)) if len(self._agents) == 1 else None
        if message is not None:
            self._context_builder().observe(self.agent, message)
            return [ToolResult("", message)]
        self._agents.pop()
        if self.finished:
            return []
        name = self.toolbox.shown_names[DELEGATE.name]
        self.agent.results.append(ToolResult(name, truncate(reply, self.tool_context)))
        # The parent's turn may have more calls after its `delegate`.
        return self._run_calls(self.read_turn())

    def _accept_summary(self, turn: Turn) -> list[ToolResult]:
        """Compact the context, given the turn that answers a request for a summary."""
        if turn.calls:
            self.agent.summarizing = False
            refusal = ToolError("a summary was asked for, so no call was run")
            return self._run_calls(Turn("", (refusal,)))
        self._state.compactions += 1
        self._context_builder().compact(self.agent, turn.reply)
        return []

    def _context_builder(self) -> ContextBuilder:
        # It refers to this loop, so keeping it would make a reference cycle.
        window = self.tool_context.window
        return ContextBuilder(self._harness, self.format, window, self.segments, self._opening)

    def _opening(self, task: str) -> list[int]:
        """Encode a context up to its first sampled token. Only the main agent is shown the earlier messages."""
        earlier = self.tool_context.earlier if len(self._agents) == 1 else ()
        first, *rest = (*earlier, task)
        tokens = self.format.opening(Opening(self.system_prompt(), first), self.toolbox)
        for reply, answer in zip(rest[::2], rest[1::2], strict=True):
            prefix, turn = self.format.sft_turn([Message("assistant", reply)])
            tokens = [*tokens, *prefix, *turn, *self.format.observation([], answer)]
        return tokens
