# The root of every command. `schema` and `usage` are the command's own, registered by the command line.
defaults:
  - schema
  - usage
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
  help:
    template: |
      ${hydra.help.header}

      Set any key below with key=value. Hydra's --multirun, --cfg job and --config-dir work too.

      $CONFIG
