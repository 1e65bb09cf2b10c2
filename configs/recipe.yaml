defaults:
  - plain
  - _self_
  # With a pretrained `model`, the command line takes `full` in its place.
  - experiment: tiny
  - variant: null
  # Registered by the command line.
  - additions

# From the highest down: each expert starts from the one before it.
efforts:
  max: Take all the care you need, and check your work.
  high: Be careful, but skip what is unlikely to matter.
  low: Be as brief as you can.

rl:
  partial: {share: 0.9}
mopd:
  partial: {share: 0.9}

domains:
  general:
    env: reasoning
    experts:
      max: {tau: 2.0}
      high: {tau: 1.0, tau_start: 1.0}
      low: {tau: 0.75}
  agents:
    env: relay
    # At 100 nearly every problem has the same b0, so any tau below 1 fails them all and quitting early pays.
    budget_percentile: 90
    experts:
      max: {tau: 2.0}
      high: {tau: 1.0, tau_start: 1.0}
      low: {tau: 0.75}
  coding:
    env: repair
    budget_percentile: 90
    experts:
      max: {tau: 2.0}
      high: {tau: 1.0, tau_start: 1.0}
      low: {tau: 0.8}
