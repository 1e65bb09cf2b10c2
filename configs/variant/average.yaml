# @package _global_
# Baseline: the mean of the experts' weights. The tokens that merging saves go to the experts.
run_dir: runs/${name}-average-${seed}
reuse: runs/${name}-${seed}
match_cost: true
stages: [sft, experts, average]
