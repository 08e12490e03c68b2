"""Searches an index. Every read goes through a view, which sees one version of it from inside one scope."""

from ragserve.retrieval.catalogue import Entry, Original, Outlined
from ragserve.retrieval.knowledge_base import KnowledgeBase
from ragserve.retrieval.view import Findings, IndexView

__all__ = [
    "Entry",
    "Findings",
    "IndexView",
    "KnowledgeBase",
    "Original",
    "Outlined",
]
