"""Reinforcement learning: algorithms, training, rollouts, inference and models."""
