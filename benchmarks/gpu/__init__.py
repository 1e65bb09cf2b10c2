"""The GPU path: traced at real sizes with no GPU, and timed on one."""
