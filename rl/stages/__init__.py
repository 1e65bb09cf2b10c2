"""The recipe's stages up to the experts, and what every stage shares."""
