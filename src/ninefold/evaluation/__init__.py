"""Scoring models on held-out tasks, and the results and report that show the scores."""
