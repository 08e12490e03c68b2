"""Files to passages: a reader turns each file into blocks, and `Splitter` sizes them for an embedder."""

from ragserve.documents.blocks import ReadOptions
from ragserve.documents.cleaning import clean_text
from ragserve.documents.extents import Passage
from ragserve.documents.limits import UnreadableError
from ragserve.documents.passages import read_passages
from ragserve.documents.splitter import Splitter

__all__ = ["Passage", "ReadOptions", "Splitter", "UnreadableError", "clean_text", "read_passages"]
