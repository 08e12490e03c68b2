"""Plain text and source code, and the decoding that every reader of text starts with."""

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, TextIO

from ragserve.documents.blocks import Block, Paragraph, SourceFile, Warn
from ragserve.documents.limits import CHUNK, unknown_type

_PROSE_SUFFIXES = {"", ".txt", ".text", ".rst", ".adoc", ".asciidoc", ".org", ".tex", ".srt", ".vtt"}
# Offered every encoding that it knows, chardet takes a line of Western text for a rare code page twice as often.
_CANDIDATES = """
    ascii utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 utf-32-le utf-32-be
    cp1250 cp1251 cp1252 cp1253 cp1254 cp1255 cp1256 cp1257 cp874 cp850 cp866 koi8-r koi8-u mac-roman mac-cyrillic
    iso8859-1 iso8859-2 iso8859-5 iso8859-7 iso8859-15 gb18030 big5hkscs cp932 euc-jp cp949
"""
# What the rest of a file may turn out to need, beyond the sample.
_SUPERSETS = {"ascii": "cp1252", "iso8859-1": "cp1252", "utf-8": "utf-8-sig"}


def read(source: SourceFile) -> Iterator[Block]:
    is_prose = source.suffix in _PROSE_SUFFIXES
    for piece in pieces(decoded(source)):
        yield Paragraph(piece, end="", kind="prose" if is_prose else "code")


def decoded(source: SourceFile) -> TextIO:
    """The file as text, with every line ending in `\\n`. A guess at its encoding is reported."""
    file = _as_text(source.file, source.options.encoding, source.warn)
    if not file.encoding.startswith("utf") and not source.options.encoding:
        cure = "if letters look wrong, save it as UTF-8 or set `encoding`"
        source.warn(f"its encoding was guessed to be {file.encoding}; {cure}")
    return file


def named_encoding(label: str | None) -> str | None:
    """The codec for a label such as mail gives, unless the label says too little to be trusted."""
    import webencodings

    named = webencodings.lookup(label or "")
    is_known = named and named.name != "replacement" and "ascii" not in (label or "").lower()
    return named.codec_info.name if is_known else None


def decode(content: bytes, label: str | None, source: SourceFile) -> str:
    """A part of `source` whose encoding may be named."""
    if encoding := named_encoding(label):
        return _checked(io.BytesIO(content), encoding, source.warn).read()
    return decoded(replace(source, file=io.BytesIO(content))).read()


@contextmanager
def open_text(path: Path, warn: Warn) -> Iterator[TextIO]:
    """A file that is not a document, such as a list of questions. `warn` hears only of bytes that were lost."""
    with path.open("rb") as file:
        yield _as_text(file, None, warn)


def pieces(file: TextIO) -> Iterator[str]:
    """The text in chunks, each of which ends with a line unless that is very long."""
    return iter(lambda: file.read(CHUNK) + file.readline(CHUNK), "")


def _as_text(file: IO[bytes], stated: str | None, warn: Warn) -> TextIO:
    if _is_valid(file, "utf-8") and b"\0" not in next(_chunks(file), b"").rstrip(b"\0"):
        file.seek(0)
        return io.TextIOWrapper(file, "utf-8-sig", "replace")
    import chardet

    # The bytes that tell encodings apart may come late in the file.
    sample = next((chunk for chunk in _chunks(file) if not chunk.isascii() or b"\0" in chunk), b"") + file.read(CHUNK)
    found = chardet.detect(sample, compat_names=False, include_encodings=_CANDIDATES.split())["encoding"]
    if stated and not (found or "").startswith("utf"):
        return _checked(file, stated, warn)
    if found is None:
        raise unknown_type("it holds binary data, not text")
    return _checked(file, _SUPERSETS.get(found, found), warn)


def _checked(file: IO[bytes], encoding: str, warn: Warn) -> TextIO:
    if not _is_valid(file, encoding):
        name = encoding.removesuffix("-sig")
        warn(f"some bytes are not valid {name}, so a few characters may be wrong; save the file as UTF-8")
    file.seek(0)
    return io.TextIOWrapper(file, encoding, "replace")


def _is_valid(file: IO[bytes], encoding: str) -> bool:
    try:
        return all(codecs.iterdecode(_chunks(file), encoding))
    except UnicodeError:
        return False


def _chunks(file: IO[bytes]) -> Iterator[bytes]:
    file.seek(0)
    return iter(partial(file.read, CHUNK), b"")
