# @package _global_
# Ablation: distillation with the K3 report's loss, which looks only at the sampled token.
run_dir: runs/${name}-sampled_token-${seed}
reuse: runs/${name}-${seed}
mopd: {top_k: 0}
