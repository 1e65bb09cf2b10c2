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

domains:
  general:
    sft_levels: [1, 2, 3, 4, 5]
  agents:
    sft_delay: 0.6
  coding:
    sft_delay: 0.6

sft:
  steps: 3000
  optim: {lr: 5e-3, momentum: 0.9, decay_share: 0.35, per_head: true, qk_clip: 100, balance: true}
rl:
  optim: {per_head: true, qk_clip: 100}
warmup:
  optim: {per_head: true, qk_clip: 100}
mopd:
  optim: {per_head: true, qk_clip: 100}
