# @package _global_
# Ablation: experts whose every step waits for all of its rollouts.
run_dir: runs/${name}-full_rollouts-${seed}
reuse: runs/${name}-${seed}
stages: [sft, experts]
rl: {partial: {share: 1}}
