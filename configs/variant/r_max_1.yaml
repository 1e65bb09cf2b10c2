# @package _global_
# Ablation: distillation's token rewards are clipped hard.
run_dir: runs/${name}-r_max_1-${seed}
reuse: runs/${name}-${seed}
mopd: {r_max: 1}
