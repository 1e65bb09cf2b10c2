# The root of every command. `ninefold_schema` is the command's config dataclass, which cli/composing registers.
defaults:
  - ninefold_schema
  - _self_
  - override /hydra/job_logging: none
  - override /hydra/hydra_logging: none

# Ninefold keeps its own run folder, so Hydra writes nothing.
hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: runs
    subdir: .
