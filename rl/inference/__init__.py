"""Engines that sample tokens, their KV caches, and clients for models that are only queried."""
