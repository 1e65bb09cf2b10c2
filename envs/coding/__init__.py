"""Software repair."""
