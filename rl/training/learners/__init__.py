"""Learners, which hold the master weights: in this process, or sharded over FSDP2 ranks."""
