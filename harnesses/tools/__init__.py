"""The tools that an agent is shown: the environment's, the harness's own, and their names."""
