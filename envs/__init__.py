"""Tasks, tools, verifiers and sandboxes. Nothing here knows about tokens."""
