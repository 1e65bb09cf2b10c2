"""Conversation rows for SFT: their messages, their tools, and which replies are trained on."""
