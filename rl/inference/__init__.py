"""Engines that sample tokens, their key-value caches, and clients for models that are only queried."""
