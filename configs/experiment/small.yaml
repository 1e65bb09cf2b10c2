# @package _global_
# A pretrained dense model. Its MLPs are what QAT quantises.
name: small
model: HuggingFaceTB/SmolLM2-135M-Instruct
max_context: 4096
micro_batch_tokens: 1024

# Two cores have time to teach only one call format well, so the presets get one draw in 24.
# With only a few dialects, it learns the tools' names by heart and never reads their declarations.
harness:
  train: [kimi_code, claude_code, codex, openclaw, hermes, sampled, native]
  weights: {sampled: 90, native: 25}
  sampler: {formats: [hermes], edits: [exact], modules: []}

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
    max_tokens: 160
    sft_batch: 2
    experts:
      # A check and one malformed call together take over twice as many tokens as a skipped check.
      max: {steps: 32, tau: 4}
      high: {steps: 2, tau: 1.3, tau_start: 1.3}
      low: {steps: 10, tau: 0.85, tau_start: 0.85}
  coding:
    max_tokens: 224
    sft_batch: 2
    experts:
      max: {steps: 20}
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
trajectories: {per_expert: 96, keep: passed}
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
eval: {tasks: 128, frontier_samples: 0, kl_tasks: 16, loss_tasks: 0, greedy: false}
