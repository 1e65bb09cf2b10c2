"""Forward passes over token trees, and transformers' own as their plain twin."""
