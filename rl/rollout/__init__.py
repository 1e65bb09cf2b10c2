"""Sampling episodes in Ray actors."""
