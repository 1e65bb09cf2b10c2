"""A run as a whole: its config, its graph of stages, the stage cache and the run folder."""
