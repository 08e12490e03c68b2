"""Stores passages and finds those relevant to a question. docs/index.md describes the format on disk."""

from ragserve.retrieval.catalogue import Entry, Outlined
from ragserve.retrieval.folder import Index
from ragserve.retrieval.knowledge_base import KnowledgeBase
from ragserve.retrieval.originals import Original
from ragserve.retrieval.view import Findings, IndexView

__all__ = [
    "Entry",
    "Findings",
    "Index",
    "IndexView",
    "KnowledgeBase",
    "Original",
    "Outlined",
]
