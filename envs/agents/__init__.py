"""Assistant work in stateful apps."""
