"""Kernel optimisation."""
