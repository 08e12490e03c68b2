"""From a question to what the model is given for it. Start at `builder.py`."""

from ragserve.context.builder import NOTHING_FOUND, Context, ContextBuilder, ContextRequest

__all__ = ["NOTHING_FOUND", "Context", "ContextBuilder", "ContextRequest"]
