"""`ninefold synthesize`: new tasks from documents, by way of a graph of their concepts."""
