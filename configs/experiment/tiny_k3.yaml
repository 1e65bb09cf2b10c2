# @package _global_
# The whole recipe on a K3-shaped model: three KDA layers and one MLA layer. Its tasks have none of `tiny`'s cues.
name: tiny_k3
model: k3_mini
max_context: 512
# The cold start teaches it the format.
answer_format: ""
resident_teachers: 9
scratch:
  width: 64
  layers: 4
  # With four narrow heads, the cold start does not learn the arithmetic in time.
  heads: 2
  head_width: 32
  experts: 4
  experts_per_token: 2
  expert_width: 32
  layers_per_block: 2
  attention_latent: 32
  expert_latent: 32
  dense_width: 64
harness:
  sampler: {formats: [hermes, qwen_xml], edits: [exact], modules: []}

domains:
  general:
    levels: [2, 3, 4, 5]
    # With fewer short chains to practise on, some seeds' cold starts end before they have learnt the arithmetic.
    sft_levels: [1, 1, 2, 2, 3, 4, 5]
    sft_batch: 40
    # Its episodes have a fifth as many tokens as the others.
    distill_weight: 4
    counts: thinking
    max_tokens: 32
    max_reply_tokens: 8
    experts:
      max: {steps: 45}
      high: {steps: 60}
      low: {steps: 40}
  agents:
    sft_batch: 8
    max_tokens: 80
    experts:
      max: {steps: 80}
      high: {steps: 36}
      low: {steps: 36, anneal_share: 0.7}
  coding:
    sft_batch: 5
    max_tokens: 100
    experts:
      max: {steps: 50}
      high: {steps: 30}
      # A faster anneal teaches it to cut its calls short. A much slower one makes it too sure of reading the changelog.
      low: {steps: 90, anneal_share: 0.45}

sft:
  steps: 2400
  optim: {lr: 4e-3, weight_decay: 0.05, warmup_steps: 20, decay_share: 0.5, per_head: true, qk_clip: 100, balance: true}
budget: {tasks: 256, samples: 8}
rl:
  prompts: 28
  samples: 8
  optim: {lr: 1e-3, momentum: 0.8, decay_share: 0.7, per_head: true, qk_clip: 100}
trajectories: {per_expert: 500}
warmup:
  steps: 350
  batch_per_expert: 4
  optim: {lr: 6e-3, warmup_steps: 5, decay_share: 0.5, per_head: true, qk_clip: 100}
mopd:
  steps: 200
  prompts: 144
  samples: 2
  r_max: 10
  optim: {lr: 6e-4, decay_share: 1.0, per_head: true, qk_clip: 100}
eval: {kl_tasks: 256, expert_harnesses: true}
probe: {times: 2, tasks: 48}
