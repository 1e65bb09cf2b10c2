"""The scripts behind the figures in the docs. Each runs as `python -m benchmarks.NAME`.

`python -m benchmarks` measures a training step, against TRL and against Ninefold with a feature turned off.
"""
