"""Triton kernels. Only `ops` can be imported without Triton, and it imports each of the others when that first runs."""
