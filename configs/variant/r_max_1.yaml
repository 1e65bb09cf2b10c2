# @package _global_
# Ablation: `sampled_token`, with its token rewards clipped hard.
run_dir: runs/${name}-r_max_1-${seed}
reuse: runs/${name}-${seed}
mopd: {top_k: 0, r_max: 1}
