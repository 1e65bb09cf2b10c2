# @package _global_
# `tiny`'s tasks, for a K3-shaped model: three KDA layers and one MLA layer.
defaults: [tiny, _self_]
name: tiny_k3
model: k3_mini
# With four narrow heads, the cold start does not learn the arithmetic in time.
scratch: {layers: 4, heads: 2, head_width: 32, layers_per_block: 2, attention_latent: 32, expert_latent: 32, dense_width: 64}
domains:
  general: {sft_batch: 40}
  agents: {experts: {max: {steps: 80}}}
  coding: {experts: {max: {steps: 50}}}
sft: {optim: {per_head: true, qk_clip: 100, balance: true}}
rl: {optim: {lr: 1e-3, per_head: true, qk_clip: 100}}
warmup: {optim: {per_head: true, qk_clip: 100}}
mopd: {optim: {per_head: true, qk_clip: 100}}
