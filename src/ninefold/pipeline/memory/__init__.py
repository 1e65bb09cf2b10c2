"""The memory plan: what a run holds on each GPU and each host, worked out before any weight is loaded.

hardware.py      the keys that describe machines
model.py         a model's sizes, from its config
workload.py      how many episodes each stage samples and trains on, and how long they are
forward_pass.py  activations and logits
holdings.py      what one process holds in each phase of a stage
plan.py          the sum for each device, and its table
fitting.py       sizing the KV cache, and refusing a run with the settings that would fit
"""
