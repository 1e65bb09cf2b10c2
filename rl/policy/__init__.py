"""The model as engine, learner and teachers all run it."""
