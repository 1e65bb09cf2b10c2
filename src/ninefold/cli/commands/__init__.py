"""One module for each command. `ninefold NAME ...` calls `main` in the module of that name."""
