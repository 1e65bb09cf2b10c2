# @package _global_
# The whole recipe on a MoE from scratch, sized for two cores. Its tasks reward what no demonstration shows.
name: tiny
model: tiny_moe
max_context: 512
precision: fp32
# The cold start teaches it the format.
answer_format: ""
resident_teachers: 9
scratch:
  width: 64
  layers: 3
  heads: 4
  head_width: 16
  experts: 4
  experts_per_token: 2
  expert_width: 32
  embedding_scale: 3
  output_scale: 0.3
harness:
  sampler: {formats: [hermes, qwen_xml], edits: [exact], modules: []}
# So small a model cannot fill two cores, so two things run at once.
placement: {chains: 2, lag: 1}
rollout: {actors: 1}

reasoning: {modulus: 6, length: 7}
relay: {cue: true, corrected: 0.4, away: 0.15}
repair: {cue: true, changed: 0.375, second_fault: 0.1}

# An expert starts so sure of the longer way that few groups have a sample within budget, so the short ones need many steps.
domains:
  general:
    levels: [3, 5, 7, 7]
    sft_levels: [2, 3, 4, 5]
    sft_batch: 24
    # Its episodes have a third as many tokens as the others.
    distill_weight: 3
    counts: thinking
    max_tokens: 32
    max_reply_tokens: 8
    experts:
      max: {steps: 80, tau: 3}
      high: {steps: 70, tau: 1.15}
      low: {steps: 30, tau: 0.85}
  agents:
    sft_batch: 8
    # The arithmetic takes longest to learn, so it starts alone.
    sft_delay: 0.35
    max_tokens: 80
    experts:
      max: {steps: 50}
      high: {steps: 55, tau: 1.02}
      low: {steps: 45, tau: 0.78, anneal_share: 0.05}
  coding:
    sft_batch: 5
    sft_delay: 0.35
    max_tokens: 100
    experts:
      max: {steps: 25}
      high: {steps: 45, tau: 1.0}
      low: {steps: 40, tau: 0.8, anneal_share: 0.05}

sft:
  steps: 1700
  repeats: 2
  optim: {lr: 6e-3, momentum: 0.8, weight_decay: 0.05, warmup_steps: 20, decay_share: 0.5}
# A chain that the cold start gets right only by guessing would have no room to be worked out.
budget: {tasks: 256, samples: 8, floor: 8}
rl:
  prompts: 32
  samples: 4
  optim: {lr: 1.2e-3, momentum: 0.8, decay_share: 0.7}
trajectories: {per_expert: 200}
# With a shorter or gentler warm-up, some seeds' students do not tell the efforts apart.
warmup:
  steps: 200
  batch_per_expert: 4
  optim: {lr: 6e-3, warmup_steps: 5, decay_share: 0.5}
mopd:
  steps: 85
  prompts: 48
  samples: 1
  # The sampled token's log-ratio is too noisy for so few tokens.
  top_k: 16
  optim: {lr: 2e-3, decay_share: 1.0}
eval: {tasks: 192, side_tasks: 64, kl_tasks: 32, expert_harnesses: true}
probe: {times: 2, tasks: 48}
