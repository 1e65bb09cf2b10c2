# @package _global_
# Three nodes of eight 80 GB GPUs: two in the Ray cluster, and one for vLLM.
# It has never been run: docs/clusters.md has its memory plan.
defaults: [gpu, _self_]
name: gpu_cluster
model: Qwen/Qwen3-30B-A3B
lora: {rank: 16}
sft: {optim: {lr: 2e-4}}
rl: {optim: {lr: 2e-5}}
warmup: {optim: {lr: 1e-4}}
mopd: {optim: {lr: 2e-5}}

ray: {address: auto}
placement: {mode: separate}
learner: {ranks: 16}
rollout:
  actors: 4
  # Four servers of two GPUs each: rollout.vllm.urls=[http://HOST:8001,...]
  vllm:
    urls: ???
