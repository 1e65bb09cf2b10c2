# @package _global_
# Three nodes of eight 141 GB GPUs: two in the Ray cluster, and one for vLLM. It has never been run.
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
# The sixteenth GPU is the main process's: start its node's Ray with CUDA_VISIBLE_DEVICES=1,2,3,4,5,6,7.
learner: {ranks: 15}
rollout:
  actors: 4
  # Four servers of two GPUs each: rollout.vllm.urls=[http://HOST:8001,...]
  vllm:
    urls: ???
