"""Gradient steps on rows of tokens."""
