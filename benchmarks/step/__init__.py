"""One training step, in Ninefold and in TRL: the parts of `make bench`."""
