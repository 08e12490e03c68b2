"""Connects the parts. A request's whole path reads in `rag.py`, then `stage.py`."""

from ragserve.pipeline.rag import RagPipeline

__all__ = ["RagPipeline"]
