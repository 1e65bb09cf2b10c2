# The root of `run`, `eval` and `check`. An experiment overrides it, and a variant overrides both.
defaults:
  - plain
  - _self_
  # With a pretrained `model`, the command line takes `full` in its place.
  - experiment: tiny
  - variant: null
  # An empty entry for each `+domains.…` override, which cli/composing registers.
  - ninefold_additions

# Each effort's message, from the highest down: each expert starts from the one before it.
efforts:
  max: Take all the care you need, and check your work.
  high: Be careful, but skip what is unlikely to matter.
  low: Be as brief as you can.

rl:
  partial: {share: 0.9}
mopd:
  partial: {share: 0.9}

# Few rollouts are longer than b0, so `high` hurries through the taus that bind none. Over a quarter of its
# steps, it ends nearly as long as `max`.
domains:
  general:
    env: reasoning
    experts:
      max: {tau: 2.0}
      high: {tau: 1.0, anneal_share: 0.1}
      low: {tau: 0.75}
  agents:
    env: relay
    # At 100 nearly every problem has the same b0, so any tau below 1 fails them all and quitting early pays.
    budget_percentile: 90
    experts:
      max: {tau: 2.0}
      high: {tau: 1.0, anneal_share: 0.1}
      low: {tau: 0.75}
  coding:
    env: repair
    budget_percentile: 90
    experts:
      max: {tau: 2.0}
      high: {tau: 1.0, anneal_share: 0.1}
      low: {tau: 0.8}
