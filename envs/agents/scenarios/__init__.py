"""Days of office work: events that arrive by a simulated clock, each with its own check."""
