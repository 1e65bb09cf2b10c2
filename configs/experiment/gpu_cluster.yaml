# @package _global_
# Three nodes of eight 80 GB GPUs: two in the Ray cluster, and one for vLLM.
# It has never been run: docs/clusters.md has its memory plan.
defaults: [gpu, _self_]
name: gpu_cluster
model: Qwen/Qwen3-30B-A3B

ray: {address: auto}
placement: {mode: separate}
# Tokens go to their experts within a node, and the two nodes share each expert's state.
learner: {ranks: 16, expert_parallel: 8}
rollout:
  actors: 4
  # Four servers of two GPUs each: rollout.vllm.urls=[http://HOST:8001,...]
  vllm:
    urls: ???
