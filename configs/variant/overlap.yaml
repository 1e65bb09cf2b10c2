# @package _global_
# Ablation: sampling overlaps learning, and so is one update behind.
run_dir: runs/${name}-overlap-${seed}
reuse: runs/${name}-${seed}
placement: {lag: 1}
