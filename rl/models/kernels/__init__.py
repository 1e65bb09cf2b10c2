"""Fused operations, in C++ for CPUs and in Triton for GPUs. Each has a PyTorch form, which defines what is right."""
