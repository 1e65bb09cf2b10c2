# @package _global_
# Baseline: on-policy distillation straight from the cold start.
run_dir: runs/${name}-no_warmup-${seed}
reuse: runs/${name}-${seed}
match_cost: true
stages: [sft, experts, mopd]
