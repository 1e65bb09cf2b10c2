"""What the learning studies share: their settings, their results files and their tables."""
