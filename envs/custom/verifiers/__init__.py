"""Environments of the `verifiers` library, which run in an interpreter of their own."""
