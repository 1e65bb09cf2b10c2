"""Reasoning tasks that end in one checkable answer."""
