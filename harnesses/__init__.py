"""How a policy meets an environment: prompts, tool names, call formats and chat framing."""
