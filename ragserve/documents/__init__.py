"""Files to passages: a reader turns each file into blocks, and `Splitter` sizes them for an embedder."""

from ragserve.documents.cleaning import clean_text
from ragserve.documents.errors import UnreadableError
from ragserve.documents.passages import Passage, read_passages
from ragserve.documents.reading import check_type, reader_version, supersedes
from ragserve.documents.source import ReadOptions
from ragserve.documents.splitter import Splitter

__all__ = [
    "Passage",
    "ReadOptions",
    "Splitter",
    "UnreadableError",
    "check_type",
    "clean_text",
    "read_passages",
    "reader_version",
    "supersedes",
]
