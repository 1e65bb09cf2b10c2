"""Optimisers, the learning-rate schedule, and the corrections that follow an update."""
