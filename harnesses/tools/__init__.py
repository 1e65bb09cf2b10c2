"""The tools that an agent is shown: the environment's and the harness's built-in ones, under the harness's names."""
