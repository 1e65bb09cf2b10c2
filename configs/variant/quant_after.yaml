# @package _global_
# Ablation: `no_quant`'s models, quantised afterwards.
run_dir: runs/${name}-quant_after-${seed}
reuse: runs/${name}-no_quant-${seed}
stages: [sft, experts]
quant: after
