# @package _global_
# The whole recipe for a pretrained model. A domain with no file trains on generated tasks.
# A size that is null follows the model and the data.
name: full
model: ???
micro_batch_tokens: 1024

harness:
  train: [kimi_code, claude_code, codex, openclaw, hermes, sampled, native]
  weights: {sampled: 5, native: 5}

domains:
  general:
    env: word_problem
    levels: [3, 6, 9, 12]
    sft_levels: [1, 3, 6, 9, 12]
    experts: {max: {steps: null}, high: {steps: null}, low: {steps: null}}
  agents:
    levels: [1, 2, 3, 4]
    sft_levels: [1, 2, 3, 4]
    experts: {max: {steps: null}, high: {steps: null}, low: {steps: null}}
  coding:
    levels: [1, 2, 3, 4]
    sft_levels: [1, 2, 3, 4]
    experts: {max: {steps: null}, high: {steps: null}, low: {steps: null}}

sft:
  steps: null
  optim: {lr: null, warmup_steps: 5, decay_share: 0.5}
rl:
  optim: {lr: null}
trajectories: {per_expert: null}
warmup:
  steps: null
  optim: {lr: null, decay_share: 0.5}
mopd:
  steps: null
  optim: {lr: null, decay_share: 0.5}
rollout: {actors: 1, cpus_per_actor: null, cache_megabytes: null}
checkpoint: {rollouts: 256}
