"""The ZIP archives of XML that office files and books are: size-checked, streamed, and with no entity resolved."""

import posixpath
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from html import unescape
from typing import IO, Literal, NoReturn, cast
from xml.parsers import expat
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile

from ragserve.documents import limits
from ragserve.documents.errors import UnreadableError, corrupt, locked, unknown_type
from ragserve.documents.limits import CHUNK, check_depth, check_size
from ragserve.documents.source import SourceFile

OLE_SIGNATURE = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"
"""Starts Office's older files, and its newer ones once they are encrypted."""
ZIP_SIGNATURE = b"PK\x03\x04"

Attributes = Mapping[str, str]
Event = tuple[Literal["start", "end", "text"], str, Attributes]
"""The kind of event, the element's name without its namespace (or the text), and the element's attributes."""

_ENCRYPTED_FLAG = 1


class _BoundedReader:
    """`ZipFile` reads an archive's list of files in one call, and makes an object of each."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.seek, self.tell, self.seekable = file.seek, file.tell, file.seekable

    def read(self, size: int = -1, /) -> bytes:
        check_size("its list of contents", size, limits.MAX_PIECE_CHARS)
        return self._file.read(size)


@contextmanager
def open_archive(source: SourceFile) -> Iterator[ZipFile]:
    if source.head(len(OLE_SIGNATURE)) == OLE_SIGNATURE:
        raise locked() if is_encrypted_ole(source) else unknown_type("it is an Office 97-2003 file with a new suffix")
    with ZipFile(cast(IO[bytes], _BoundedReader(source.file))) as archive:
        members = archive.infolist()
        if any(member.flag_bits & _ENCRYPTED_FLAG for member in members):
            raise locked()
        # Only for these methods does ZipFile stop at the declared size, which makes the sum below a true bound.
        if any(member.compress_type not in (ZIP_STORED, ZIP_DEFLATED) for member in members):
            raise corrupt("it is packed in a way that its format does not allow")
        plausible = max(limits.SMALL_UNPACKED_BYTES, limits.MAX_UNPACKED_RATIO * source.size_bytes())
        unpacked = sum(member.file_size for member in members)
        check_size("its unpacked content", unpacked, min(plausible, limits.MAX_UNPACKED_BYTES))
        yield archive


def is_encrypted_ole(source: SourceFile) -> bool:
    # The stream's name starts a 128-byte directory entry, so it never straddles two chunks.
    name = "EncryptedPackage".encode("utf-16-le")
    source.file.seek(0)
    return any(name in chunk for chunk in iter(partial(source.file.read, CHUNK), b""))


def resolve(part: str, target: str) -> str:
    """The name of the member that `part` refers to as `target`."""
    return posixpath.normpath(posixpath.join("/", posixpath.dirname(part), target.replace("\\", "/"))).lstrip("/")


def elements(archive: ZipFile, part: str, name: str) -> Iterator[Attributes]:
    """The attributes of each element called `name`."""
    return (attributes for kind, found, attributes in events(archive, part) if kind == "start" and found == name)


def events(archive: ZipFile, part: str, skip: Container[str] = ()) -> Iterator[Event]:
    """The XML of one member in document order, without the elements in `skip` or anything inside them."""
    if part not in archive.NameToInfo:
        raise corrupt(f"its part {part} is missing")
    try:
        with archive.open(part) as file:
            yield from xml_events(iter(partial(file.read, CHUNK), b""), skip)
    except expat.ExpatError as error:
        raise corrupt(f"its part {part} is not valid XML ({error})") from error


def xml_events(chunks: Iterable[bytes], skip: Container[str] = (), encoding: str | None = None) -> Iterator[Event]:
    """`encoding` overrides the one that the XML declares."""
    queue: list[Event] = []
    depth = skipped_depth = 0

    def start(tag: str, attributes: dict[str, str]) -> None:
        nonlocal depth, skipped_depth
        depth += 1
        check_depth(depth)
        name = tag.rpartition(" ")[2]
        if skipped_depth or name in skip:
            skipped_depth += 1
        else:
            queue.append(("start", name, {_attribute_name(key): value for key, value in attributes.items()}))

    def end(tag: str) -> None:
        nonlocal depth, skipped_depth
        depth -= 1
        if skipped_depth:
            skipped_depth -= 1
        else:
            queue.append(("end", tag.rpartition(" ")[2], {}))

    def text(data: str) -> None:
        if not skipped_depth:
            queue.append(("text", data, {}))

    parser = expat.ParserCreate(encoding, namespace_separator=" ")
    parser.buffer_text = True
    parser.StartElementHandler, parser.EndElementHandler, parser.CharacterDataHandler = start, end, text
    parser.EntityDeclHandler = _refuse_entity
    parser.SkippedEntityHandler = lambda name, _: text(unescape(f"&{name};"))  # From a DTD, which is never fetched.
    fed_bytes = 0
    for chunk in chunks:
        parser.Parse(chunk)
        fed_bytes += len(chunk)
        check_size("one XML tag", fed_bytes - parser.CurrentByteIndex, limits.MAX_PIECE_CHARS)
        yield from queue
        queue.clear()
    parser.Parse(b"", True)
    yield from queue


def integer(attributes: Attributes, name: str, default: int = 0) -> int:
    return int(attributes.get(name) or default)


def _attribute_name(key: str) -> str:
    namespace, _, name = key.rpartition(" ")
    return f"r:{name}" if namespace.endswith("/relationships") else name  # A slide has both id and r:id.


def _refuse_entity(*declaration: object) -> NoReturn:
    raise UnreadableError("corrupt", "it declares XML entities, which are never resolved; save it again")
