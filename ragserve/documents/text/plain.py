"""Plain text and source code."""

from collections.abc import Iterator

from ragserve.documents.blocks import Block, Paragraph
from ragserve.documents.source import SourceFile
from ragserve.documents.text.decoding import decoded, pieces

_PROSE_SUFFIXES = {"", ".txt", ".text", ".rst", ".adoc", ".asciidoc", ".org", ".tex", ".srt", ".vtt"}


def read(source: SourceFile) -> Iterator[Block]:
    is_prose = source.suffix in _PROSE_SUFFIXES
    for piece in pieces(decoded(source)):
        yield Paragraph(piece, end="", kind="prose" if is_prose else "code")
