# @package _global_
# Baseline: one model, trained by RL on every domain and effort at once.
run_dir: runs/${name}-joint-${seed}
reuse: runs/${name}-${seed}
match_cost: true
stages: [sft, joint]
