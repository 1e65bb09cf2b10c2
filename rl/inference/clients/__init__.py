"""Clients for models that are queried and never trained: a judge, a teacher, a writer of tasks."""
