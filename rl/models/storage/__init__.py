"""Models on disk: the starting model, stages' checkpoints and exports, read whole or by each rank's rows."""
