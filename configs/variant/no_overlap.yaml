# @package _global_
# Ablation: experts whose sampling and learning take turns, so that no step is an update behind.
run_dir: runs/${name}-no_overlap-${seed}
reuse: runs/${name}-${seed}
stages: [sft, experts]
placement: {lag: 0}
