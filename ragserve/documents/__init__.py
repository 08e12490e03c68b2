"""Files to passages: `walk` finds files, a reader turns each into blocks, and `Splitter` sizes them for an embedder."""

from ragserve.documents.cleaning import clean_text
from ragserve.documents.errors import UnreadableError
from ragserve.documents.ignoring import is_hidden
from ragserve.documents.passages import Passage, read_passages
from ragserve.documents.reading import check_type, reader_version, supersedes
from ragserve.documents.source import ReadOptions
from ragserve.documents.splitter import Splitter
from ragserve.documents.walking import describe_left_out, walk

__all__ = [
    "Passage",
    "ReadOptions",
    "Splitter",
    "UnreadableError",
    "check_type",
    "clean_text",
    "describe_left_out",
    "is_hidden",
    "read_passages",
    "reader_version",
    "supersedes",
    "walk",
]
