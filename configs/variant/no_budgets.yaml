# @package _global_
# Ablation: experts with no token budgets. Only the caps give -1.
run_dir: runs/${name}-no_budgets-${seed}
reuse: runs/${name}-${seed}
stages: [sft, experts]
rl: {budgets: caps}
