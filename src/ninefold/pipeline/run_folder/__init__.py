"""The run folder: who may write to it, what it shows at its top, and freeing its space."""
