# @package _global_
# On-policy distillation of one teacher into `model`, in the model's own chat format.
defaults: [rl, _self_]
name: distill
stages: [mopd]
# Asked for the answer alone, a teacher may skip its working, and that is what the student would learn.
answer_format: ""

mopd:
  teacher: ???
  steps: null
  prompts: 8
  samples: 1
  top_k: null
  # This loss has no importance ratio, so an old token does no harm, and no step need wait for the longest reply.
  partial: {share: 0.75, max_staleness: 8}
  optim: {kind: adamw, lr: null, warmup_steps: 2, decay_share: 0.5}
# For SFT on the teacher's samples, with stages=[warmup] or [warmup,mopd].
trajectories: {per_expert: null}
warmup:
  steps: null
  batch_per_expert: 16
  optim: {kind: adamw, lr: null, warmup_steps: 2, decay_share: 0.5}
probe: {times: 0}
eval: {side_tasks: 64}
