# @package _global_
# A small MoE from scratch, with its own tokenizer. Nothing is downloaded.
name: tiny
model: tiny_moe
max_context: 512
precision: fp32
answer_format: ""
resident_teachers: 9
scratch: {width: 64, layers: 3, heads: 4, head_width: 16, experts: 4, experts_per_token: 2, expert_width: 32, embedding_scale: 3, output_scale: 0.3}
harness:
  sampler: {formats: [hermes, qwen_xml], edits: [exact], modules: []}
placement: {chains: 2, lag: 1}
rollout: {actors: 1}
reasoning: {modulus: 6, length: 7}
relay: {cue: true, corrected: 0.4, away: 0.15}
repair: {cue: true, changed: 0.375, second_fault: 0.1}

domains:
  general:
    levels: [3, 5, 7, 7]
    sft_levels: [2, 3, 4, 5]
    sft_batch: 24
    distill_weight: 3
    counts: thinking
    max_tokens: 32
    max_reply_tokens: 8
    experts:
      max: {steps: 80, tau: 3}
      high: {steps: 30, tau: 1.3}
      low: {steps: 30, tau: 0.85}
  agents:
    sft_batch: 8
    sft_delay: 0.35
    max_tokens: 80
    experts:
      max: {steps: 55}
      high: {steps: 30, tau: 1.05}
      low: {steps: 25, tau: 0.78, anneal_share: 0.1}
  coding:
    sft_batch: 5
    sft_delay: 0.35
    max_tokens: 100
    experts:
      max: {steps: 18}
      high: {steps: 32, tau: 1.05}
      low: {steps: 22, tau: 0.8}

sft:
  steps: 1700
  repeats: 2
  optim: {lr: 6e-3, momentum: 0.8, weight_decay: 0.05, warmup_steps: 20, decay_share: 0.5}
budget: {tasks: 256, samples: 8, floor: 8}
rl:
  prompts: 32
  samples: 4
  optim: {lr: 1.2e-3, momentum: 0.8, decay_share: 0.7}
trajectories: {per_expert: 200}
warmup:
  steps: 150
  batch_per_expert: 4
  optim: {lr: 3e-3, warmup_steps: 5, decay_share: 1.0}
mopd:
  steps: 100
  prompts: 48
  samples: 1
  top_k: 16
  optim: {lr: 2e-3, decay_share: 1.0}
eval: {kl_tasks: 64, expert_harnesses: true}
probe: {times: 2, tasks: 48}
