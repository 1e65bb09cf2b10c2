# @package _global_
# Every stage, with too few steps to learn much. For tests.
name: smoke
model: tiny_moe
max_context: 512
# The cold start teaches it the format.
answer_format: ""
resident_teachers: 2
scratch: {width: 64, layers: 2, heads: 2, head_width: 16, expert_width: 32}
harness:
  train: [sampled]
  sampler: {formats: [hermes, qwen_xml], edits: [exact], modules: []}
domains:
  general:
    levels: [1, 2]
    sft_levels: [1, 2]
    sft_batch: 12
    counts: thinking
    max_tokens: 16
    max_reply_tokens: 32
    experts: {max: {steps: 2}, high: {steps: 2}, low: {steps: 2}}
  agents: {sft_batch: 2, max_tokens: 32, experts: {max: {steps: 1}, high: {steps: 1}, low: {steps: 1}}}
  coding: {sft_batch: 2, max_tokens: 32, experts: {max: {steps: 1}, high: {steps: 1}, low: {steps: 1}}}
sft: {steps: 60, optim: {lr: 1e-2}}
budget: {tasks: 8, samples: 4}
rl: {prompts: 8, samples: 8, optim: {lr: 1e-4}}
trajectories: {per_expert: 4}
warmup: {steps: 2, batch_per_expert: 1, optim: {lr: 1e-4}}
mopd: {steps: 2, prompts: 9, samples: 2, partial: {share: 0.2}, optim: {lr: 1e-4}}
# A test should not wait five minutes for a call that hangs.
rollout: {call_timeout: 1}
checkpoint: {steps: 1, rollouts: 16}
probe: {times: 2, tasks: 6}
eval: {tasks: 4, side_tasks: 3, frontier_samples: 2}
