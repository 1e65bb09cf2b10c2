"""An HTTP server for OpenAI's and Anthropic's APIs. `ninefold serve` and the training gateway both run it."""
