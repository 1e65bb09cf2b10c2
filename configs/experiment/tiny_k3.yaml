# @package _global_
# `tiny` on a K3-shaped model: three KDA layers and one MLA layer.
defaults: [tiny, _self_]
name: tiny_k3
model: k3_mini
# It is slower than `tiny`'s model to learn the arithmetic. Width, and a wide head, help it most.
scratch:
  width: 128
  layers: 4
  heads: 1
  head_width: 64
  attention_latent: 64
  shared_key_width: 64
  expert_latent: 32
  shared_experts: 3
  dense_width: 64
  embedding_scale: 6
  output_scale: 0.1

# It learns to find an operand by the definition that comes next, so the longest chain needs one after it.
reasoning: {length: 8}

domains:
  general:
    sft_levels: [2, 3, 4, 5, 5]
    experts:
      max: {steps: 160}
  agents:
    sft_delay: 0.57
    experts:
      low: {steps: 70}
  coding:
    sft_delay: 0.57

sft:
  steps: 2800
  optim: {lr: 5e-3, momentum: 0.9, weight_decay: 0.2, decay_share: 0.35, per_head: true, qk_clip: 100, balance: true}
# It would memorise a smaller pool.
budget: {tasks: 768}
rl:
  optim: {per_head: true, qk_clip: 100}
warmup:
  optim: {per_head: true, qk_clip: 100}
mopd:
  optim: {per_head: true, qk_clip: 100}
