# @package _global_
# `tiny` with a fourth domain, and so twelve experts.
defaults: [tiny, _self_]
name: lock
envs:
  lock: {_target_: lock.Lock}
domains:
  locks:
    env: lock
    levels: [1, 2]
    sft_levels: [1, 2]
    sft_batch: 4
    max_tokens: 80
    experts: {max: {steps: 20, tau: 2.0}, high: {steps: 10, tau: 1.5}, low: {steps: 10, tau: 1.0}}
