# @package _global_
# Plain RL: GRPO on one domain, in the model's own chat format, with rewards from the verifier alone.
# A size that is null follows the model and the data.
name: rl
model: ???
quant: none
micro_batch_tokens: 1024
stages: [experts]
grid: {efforts: [max]}
efforts: {max: ""}
harness: {train: [native], held_out: []}

# The domain is whichever is given a file or an environment.
domains:
  general: {env: null, experts: {max: {steps: null}}}
  agents: {env: null, experts: {max: {steps: null}}}
  coding: {env: null, experts: {max: {steps: null}}}

rl:
  prompts: 8
  samples: 8
  budgets: false
  partial: {share: 1}
  loss: {kind: grpo}
  optim: {kind: adamw, lr: null}
rollout: {actors: 1, cpus_per_actor: null, cache_megabytes: null}
checkpoint: {rollouts: 256}
probe: {times: 2}
eval: {tasks: 1024, greedy: false, loss_tasks: 0, frontier_samples: 0}
