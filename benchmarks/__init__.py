"""Speed and memory of a training step, against TRL and against Ninefold with a feature turned off."""
