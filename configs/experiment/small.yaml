# @package _global_
# A pretrained dense model. Its MLPs are what QAT quantises.
name: small
model: HuggingFaceTB/SmolLM2-135M-Instruct
max_context: 4096
micro_batch_tokens: 1024

# Two cores have time to teach only one call format well, so the presets get one draw in sixteen.
harness:
  train: [kimi_code, claude_code, codex, openclaw, hermes, sampled, native]
  weights: {sampled: 75, native: 40}
  sampler: {formats: [hermes], edits: [exact], modules: [], dialects: 4}

# A few hundred episodes can teach one check in each, if it often matters, but not the choice between mail and chat.
relay: {corrected: 0.6, away: 0, via: chat}
repair: {second_fault: 0.6, changed: 0}

# Its stages are too short to anneal tau in.
domains:
  general:
    env: word_problem
    levels: [2, 3]
    sft_levels: [1, 2, 2, 3]
    sft_batch: 8
    # Its episodes are the shortest, so they are the cheapest way to teach the student to read the effort.
    distill_weight: 3
    experts:
      # Of so few samples, the only correct one may be a guess with no thinking, which makes b0 tiny.
      max: {steps: 16, tau: 16}
      high: {steps: 4}
      low: {steps: 16, anneal_share: 0.1}
  agents:
    mix:
      relay: {weight: 15, max_tokens: 160}
      hr: {levels: [3], sft_levels: [1, 2, 3], max_tokens: 384}
    sft_batch: 2
    experts:
      max: {steps: 12}
      high: {steps: 2, tau: 1.3, tau_start: 1.3}
      low: {steps: 10, tau: 0.85, tau_start: 0.85}
  coding:
    mix:
      repair: {weight: 11, max_tokens: 224}
      repository: {max_tokens: 288}
    sft_batch: 2
    experts:
      max: {steps: 12}
      high: {steps: 2, tau: 1.3, tau_start: 1.3}
      low: {steps: 10, tau: 0.88, tau_start: 0.88}

# Muon would take as long as the rest of a step.
sft:
  steps: 120
  optim: {kind: adamw, lr: 3e-4, warmup_steps: 5, decay_share: 0.5}
budget: {tasks: 32, samples: 2}
rl:
  prompts: 5
  samples: 6
  partial: {share: 0.75, max_staleness: 3}
  optim: {kind: adamw, lr: 3e-5, momentum: 0.8, warmup_steps: 1, decay_share: 0.4}
# An expert that fails tends to ramble, and in so small a batch one such episode outweighs the rest.
trajectories: {per_expert: 64, keep: passed}
# After 40 steps the student still ignores the effort wherever it has tools.
warmup:
  steps: 150
  batch_per_expert: 1
  optim: {kind: adamw, lr: 2e-4, warmup_steps: 2, decay_share: 0.5}
mopd:
  steps: 8
  prompts: 9
  samples: 2
  optim: {kind: adamw, lr: 2e-5, warmup_steps: 1, decay_share: 0.5}
rollout: {actors: 1, cpus_per_actor: 2, cache_megabytes: 2048}
probe: {times: 0}
eval: {tasks: 32, side_tasks: 4, kl_tasks: 4, loss_tasks: 0, greedy: false}
