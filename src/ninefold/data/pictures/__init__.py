"""Pictures: reading them, placing them in text, and storing them."""
