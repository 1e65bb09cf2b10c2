"""A model's own chat format: its template, how it writes thinking and tool calls, and how those are read back."""
