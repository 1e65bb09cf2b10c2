"""The training loop, learners, optimisers, checkpoints and tracking. Nothing here knows an algorithm."""
