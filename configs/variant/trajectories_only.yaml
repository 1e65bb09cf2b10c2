# @package _global_
# Baseline: SFT on the experts' trajectories, with no on-policy distillation.
run_dir: runs/${name}-trajectories_only-${seed}
reuse: runs/${name}-${seed}
match_cost: true
stages: [sft, experts, warmup]
