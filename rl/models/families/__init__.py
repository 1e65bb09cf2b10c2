"""What differs between model families. To add one, put a file here that makes a `ModelFamily`, as `llama.py` does."""
