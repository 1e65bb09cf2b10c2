"""Saves about two seconds in the start of each process that a test starts."""

import gc
import sys

# Only tests need torchao, and transformers loads it if it can.
sys.modules["torchao"] = None
# Imports make a million objects, which the collector would walk again and again.
gc.set_threshold(50_000)
