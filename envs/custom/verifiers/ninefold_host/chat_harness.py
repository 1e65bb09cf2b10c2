"""A harness of verifiers 0.4 that chats, and calls a task's tools.

It does what the library's `null` harness does, but in this process. That one downloads uv and its own dependencies.
"""

import contextlib
import json
from typing import Any

import httpx
import verifiers.v1 as vf
from openai import APIStatusError, AsyncOpenAI
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.harnesses.utils.compaction import bound_tool_message, is_context_overflow
from verifiers.v1.harnesses.utils.core import gate_tool_call
from verifiers.v1.harnesses.utils.mcp import call_mcp, connect_mcp
from verifiers.v1.runtimes import ProgramResult

__all__ = ["ChatHarness"]


class ChatHarness(vf.Harness[vf.HarnessConfig]):
    """Asks for replies until one calls no tool."""

    APPENDS_SYSTEM_PROMPT = True
    SUPPORTS_MCP = True
    SUPPORTS_RESUME = True
    SUPPORTS_TOOL_INTERCEPTION = True
    EXECUTES_CODE = False
    NEEDS_CONTAINER = False

    async def launch(
        self,
        ctx: Any,
        trace: Any,
        runtime: Any,
        endpoint: str,
        secret: str,
        mcp_urls: dict[str, str],
        data: Any,
        tool_interception_url: str | None = None,
    ) -> Any:
        system, prompt = self.resolve_prompt(data)
        messages = [{"role": "system", "content": system}] if system else []
        messages += [{"role": "user", "content": prompt}] if isinstance(prompt, str) else map(message_to_wire, prompt)
        urls = {name: {"url": url, "timeout": self.config.tool_timeout} for name, url in mcp_urls.items()}

        async with contextlib.AsyncExitStack() as stack:
            client = AsyncOpenAI(base_url=endpoint, api_key=secret, timeout=None, max_retries=0)
            await stack.enter_async_context(client)
            tools, dispatch, servers = await connect_mcp({"mcpServers": urls}, stack)
            declared: dict[str, Any] = {"tools": tools} if tools else {}
            while reply := await _next_reply(client, model=ctx.model, messages=messages, **declared):
                messages.append(reply.model_dump(exclude_none=True))
                if not reply.tool_calls:
                    break
                for call in reply.tool_calls:
                    denial = tool_interception_url and await _denial(tool_interception_url, secret, call)
                    messages.append(bound_tool_message(denial or await _result(call, dispatch, servers)))
        return ProgramResult(exit_code=0, stdout="", stderr="")


async def _next_reply(client: AsyncOpenAI, **request: Any) -> Any:
    """Return the model's next message, or None if the episode has no tokens left."""
    try:
        return (await client.chat.completions.create(**request)).choices[0].message
    except APIStatusError as error:
        if not is_context_overflow(error):
            raise
    return None


async def _denial(url: str, secret: str, call: Any) -> Any:
    """Return the message that the task puts in place of a call that it forbids, or else None."""
    async with httpx.AsyncClient(timeout=None) as client:
        decision = await gate_tool_call(client, url, secret, call)
    return decision["message"] if decision["action"] == "deny" else None


async def _result(call: Any, dispatch: dict[str, Any], servers: dict[str, Any]) -> dict[str, Any]:
    name = call.function.name
    if name in dispatch:
        content = await call_mcp(servers, dispatch, name, json.loads(call.function.arguments))
    else:
        content = f"Error: there is no tool named {name}."
    return {"role": "tool", "tool_call_id": call.id, "name": name, "content": content}
