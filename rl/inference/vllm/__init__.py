"""Sampling on vLLM servers, over HTTP. vLLM runs in an environment of its own, and is never imported."""
