"""One module for each API. It reads a request's body into a `ServerRequest`, and writes replies and errors."""
