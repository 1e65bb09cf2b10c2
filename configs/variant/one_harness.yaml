# @package _global_
# Ablation: the cold start and the experts under one harness.
run_dir: runs/${name}-one_harness-${seed}
stages: [sft, experts]
harness: {rotate: false}
