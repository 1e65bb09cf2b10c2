"""Rewards for tasks that no verifier can score."""
