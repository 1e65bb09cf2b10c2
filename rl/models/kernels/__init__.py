"""Fused operations. Each has a C++ form for CPUs, and a PyTorch form that runs anywhere and defines what is right."""
