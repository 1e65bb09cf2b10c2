"""Tasks that give a goal and a public verifier, but no procedure."""
