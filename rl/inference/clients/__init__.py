"""Models that are asked and never trained: a judge, a teacher, a writer of tasks."""
