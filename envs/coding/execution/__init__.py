"""Running model-written code in a sandbox, and reading what it gives back."""
