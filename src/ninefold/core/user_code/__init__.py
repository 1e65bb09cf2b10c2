"""A user's own code: naming it, calling it within limits, and telling when it has changed."""
