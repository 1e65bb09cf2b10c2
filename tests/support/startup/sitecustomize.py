"""Hides torchao from the processes that tests start. Only tests need it, and transformers takes a second to load it."""

import sys

sys.modules["torchao"] = None
