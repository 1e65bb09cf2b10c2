"""A K3-shaped model for transformers. These files are copied into every checkpoint, so they import nothing of ours."""
