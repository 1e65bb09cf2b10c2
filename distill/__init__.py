"""Merging the experts into one student."""
