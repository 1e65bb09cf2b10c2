# @package _global_
# One node with eight 80 GB GPUs. It has never been run: docs/clusters.md has its memory plan.
name: gpu
model: Qwen/Qwen3-4B
device: cuda
max_context: 8192
micro_batch_tokens: 8192

harness:
  train: [kimi_code, claude_code, codex, openclaw, hermes, sampled, native]
  weights: {sampled: 5, native: 5}
  forms: [terse, full]

domains:
  general:
    mix:
      reasoning: {weight: 2, levels: [8, 12, 16, 20]}
      research: {levels: [2, 3, 4]}
      analysis: {levels: [3, 4, 5]}
    sft_batch: 32
    max_tokens: 4096
    experts: {max: {steps: 200}, high: {steps: 100}, low: {steps: 100}}
  agents:
    mix: {relay: {levels: [5, 6, 7]}, hr: {}, legal: {}, finance: {}}
    levels: [2, 3]
    sft_levels: [1, 2, 3]
    sft_batch: 16
    max_tokens: 4096
    experts: {max: {steps: 200}, high: {steps: 100}, low: {steps: 100}}
  coding:
    mix: {function: {}, repository: {weight: 2}, blackbox: {}, ledger: {}}
    levels: [2, 3, 4]
    sft_levels: [1, 2, 3]
    sft_batch: 16
    max_tokens: 4096
    experts: {max: {steps: 200}, high: {steps: 100}, low: {steps: 100}}

sft:
  steps: 300
  optim: {lr: 2e-5, warmup_steps: 10, decay_share: 0.5}
budget: {tasks: 2048, samples: 8}
rl:
  prompts: 32
  samples: 8
  optim: {lr: 2e-6}
trajectories: {per_expert: 1024}
warmup:
  steps: 100
  batch_per_expert: 8
  optim: {lr: 1e-5, decay_share: 0.5}
mopd:
  steps: 200
  prompts: 72
  samples: 4
  optim: {lr: 2e-6, decay_share: 0.5}

learner: {ranks: 8, cpus_per_rank: 4, recompute: true}
rollout: {actors: 8, cpus_per_actor: 4, cache_megabytes: 20000, tool_threads: 32}
