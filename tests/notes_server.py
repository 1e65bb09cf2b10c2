"""An MCP server with state, on standard input and output."""

import json
import random

from mcp.server.mcpserver import MCPServer

server, notes = MCPServer("notes"), []


@server.tool()
def keep(text: str) -> str:
    """Keep a note."""
    notes.append(text)
    return f"{len(notes)} kept"


@server.tool()
def luck() -> str:
    return str(random.random())


@server.tool()
def dump() -> str:
    return json.dumps(notes)


server.run()
