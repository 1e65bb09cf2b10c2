"""Where model-written code runs: one interface, three back ends."""
