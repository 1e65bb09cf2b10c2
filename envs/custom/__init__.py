"""Environments and verifiers that a user writes."""
