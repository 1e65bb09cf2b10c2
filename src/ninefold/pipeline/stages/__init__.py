"""The recipe's stages. Each function returns one `Stage`, with its fingerprint beside the code that builds it."""
