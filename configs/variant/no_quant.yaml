# @package _global_
# Ablation: the cold start and the experts with no quantisation.
run_dir: runs/${name}-no_quant-${seed}
stages: [sft, experts]
quant: none
