"""Turning messages into token ids and back, and the token sequences of an episode."""
