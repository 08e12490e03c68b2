"""Searches an index. Every read goes through a view, which sees one version of it from inside one scope."""

from ragserve.retrieval.catalogue import Entry, Original, Outlined
from ragserve.retrieval.view import IndexView, KnowledgeBase

__all__ = ["Entry", "IndexView", "KnowledgeBase", "Original", "Outlined"]
