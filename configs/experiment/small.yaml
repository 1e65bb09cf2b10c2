# @package _global_
# A pretrained dense model. Its MLPs are what QAT quantises.
name: small
model: HuggingFaceTB/SmolLM2-135M-Instruct
max_context: 2048
micro_batch_tokens: 1024

harness:
  train: [kimi_code, claude_code, codex, openclaw, hermes, sampled]
  weights: {sampled: 5}

domains:
  general:
    levels: [2, 3, 4, 5]
    sft_levels: [1, 2, 3, 4, 5]
    sft_batch: 8
    max_tokens: 256
    experts: {max: {steps: 20}, high: {steps: 10}, low: {steps: 10}}
  agents:
    levels: [1, 2]
    sft_levels: [1, 2]
    sft_batch: 2
    max_tokens: 640
    experts: {max: {steps: 20}, high: {steps: 10}, low: {steps: 10}}
  coding:
    levels: [1, 2]
    sft_levels: [1, 2]
    sft_batch: 2
    max_tokens: 768
    experts: {max: {steps: 20}, high: {steps: 10}, low: {steps: 10}}

sft:
  steps: 200
  optim: {lr: 3e-4, warmup_steps: 5, decay_share: 0.5}
budget: {tasks: 64, samples: 8}
rl:
  prompts: 8
  samples: 8
  optim: {lr: 2e-5}
trajectories: {per_expert: 64}
warmup:
  steps: 30
  batch_per_expert: 1
  optim: {lr: 1e-4, decay_share: 0.5}
mopd:
  steps: 20
  prompts: 9
  samples: 4
  optim: {lr: 2e-5, decay_share: 0.5}
rollout: {actors: 1, cpus_per_actor: 2}
probe: {times: 2, tasks: 16}
eval: {tasks: 64, kl_tasks: 16}
