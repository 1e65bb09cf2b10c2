# @package _global_
# `tiny` on a K3-shaped model: three KDA layers and one MLA layer.
defaults:
  - tiny
  - _self_

name: tiny_k3
model: k3_mini
scratch:
  layers: 4
  # With four narrow heads, the cold start does not learn the arithmetic in time.
  heads: 2
  head_width: 32
  layers_per_block: 2
  attention_latent: 32
  query_latent: 32
  expert_latent: 32
  dense_width: 64

sft:
  optim: {per_head: true, qk_clip: 100, balance: true}
rl:
  optim: {per_head: true, qk_clip: 100}
warmup:
  optim: {per_head: true, qk_clip: 100}
mopd:
  optim: {per_head: true, qk_clip: 100}
