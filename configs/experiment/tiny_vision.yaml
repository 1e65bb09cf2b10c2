# @package _global_
# The recipe on pictures: k3_mini and its encoder from scratch, on charts and scenes, sized for two cores.
name: tiny_vision
model: k3_mini
max_context: 256
precision: fp32
# The cold start teaches it the format.
answer_format: ""
resident_teachers: 3
scratch:
  width: 64
  layers: 3
  heads: 4
  head_width: 16
  experts: 4
  experts_per_token: 2
  expert_width: 32
  expert_latent: 32
  embedding_scale: 3
  output_scale: 0.3
vision: {width: 32, layers: 1, heads: 2, mlp_width: 64, position_table: 4}
harness:
  sampler: {formats: [hermes], edits: [exact], modules: []}
placement: {lag: 1}
rollout: {actors: 1}

# Each panel is then one token.
visual: {size: 56}

grid: {domains: [general]}
domains:
  general:
    env: visual
    levels: [1, 3, 3, 3]
    sft_levels: [1, 1, 3]
    sft_batch: 24
    max_tokens: 64
    # Where the picture shows the answer, half of the right episodes make no crop. Elsewhere a fifth do.
    budget_percentile: 35
    experts:
      max: {steps: 30, tau: 4}
      high: {steps: 45, tau: 1.5, anneal_share: 0.1}
      low: {steps: 40, tau: 0.6, anneal_share: 0.1}

sft:
  steps: 1100
  repeats: 2
  optim: {lr: 6e-3, momentum: 0.8, weight_decay: 0.05, warmup_steps: 20, decay_share: 0.5}
# The floor leaves room for an answer at the lowest tau.
budget: {tasks: 256, samples: 8, floor: 8}
rl:
  prompts: 32
  samples: 4
  optim: {lr: 2e-3, momentum: 0.8, decay_share: 0.7}
trajectories: {per_expert: 512}
warmup:
  steps: 150
  batch_per_expert: 8
  optim: {lr: 3e-3, warmup_steps: 5, decay_share: 0.5}
mopd:
  steps: 40
  prompts: 48
  samples: 1
  top_k: 16
  optim: {lr: 1e-3, decay_share: 1.0}
eval: {tasks: 512, side_tasks: 128, kl_tasks: 32, frontier_samples: 0}
probe: {times: 2, tasks: 48}
