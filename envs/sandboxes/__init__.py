"""Where model-written code runs. `base` is the interface; `embedded`, `bubblewrap` and `agentenv` are its back ends."""
