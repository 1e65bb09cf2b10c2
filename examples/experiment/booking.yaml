# @package _global_
# A short cold start and one expert, on a model from scratch.
defaults: [tiny, _self_]
name: booking
stages: [sft, experts]
grid: {domains: [bookings], efforts: [max]}
quant: none
envs:
  booking: {_target_: booking.Booking}
domains:
  bookings:
    env: booking
    sft_batch: 16
    max_tokens: 48
    experts: {max: {steps: 30}}
sft: {steps: 45}
rl: {prompts: 16, budgets: false}
eval: {greedy: false}
probe: {times: 0}
