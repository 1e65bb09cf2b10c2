"""How a policy meets an environment: prompts, tool names, call formats and chat framing.

Start at `harness.py`, which lists what a harness can choose, and `agent_loop.py`, which follows one turn from sampled
tokens to the observation. `rotation.py` draws the harnesses that a run trains and evaluates under.
"""
