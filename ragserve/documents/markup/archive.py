"""The ZIP archives of XML that office files and books are, and the links between their members."""

import io
import posixpath
from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import count, takewhile
from typing import IO, cast
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile

from ragserve.documents import limits
from ragserve.documents.blocks import ReadOptions, SourceFile, Warn
from ragserve.documents.limits import CHUNK, UnreadableError, check_size, corrupt, locked, unknown_type
from ragserve.documents.markup.tree import ABSENT, Node, parse_xml
from ragserve.documents.visibility import WHITE, Colour, Picture, is_lost
from ragserve.units import MIB

OLE_SIGNATURE = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"
"""Starts Office's older files, and its newer ones once they are encrypted."""
ZIP_SIGNATURE = b"PK\x03\x04"
_ENCRYPTED_FLAG = 1
_PIXEL_BYTES = 10  # While it is decoded and converted.
_PATCHES = 24  # Along each side of a picture. On a page, one is the size of a short word.


class _BoundedReader:
    """`ZipFile` reads an archive's list of files in one call, and makes an object of each."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.seek, self.tell, self.seekable = file.seek, file.tell, file.seekable

    def read(self, size: int = -1, /) -> bytes:
        check_size("its list of contents", size, limits.MAX_PIECE_CHARS)
        return self._file.read(size)


@contextmanager
def open_archive(source: SourceFile) -> Iterator["Member"]:
    """Its root, which has no name."""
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
        patches = cache(partial(_patches, archive, source.options))
        yield Member(archive, "", source.warn, cache(lambda name, ink: _may_hide(patches(name), ink)))


def _patches(archive: ZipFile, options: ReadOptions, name: str) -> set[Colour]:
    """The colours of a picture's patches, unless it is missing, too large, or not made of pixels."""
    from PIL import Image

    def take(size_bytes: int) -> None:
        room_bytes = rooms.enter_context(options.room(size_bytes, size_bytes))
        check_size("a picture", size_bytes, min(room_bytes, 4 * limits.MAX_HELD_BYTES))

    options.check_cancelled()
    with suppress(UnreadableError, MemoryError), limits.blamed(), ExitStack() as rooms:
        take(3 * archive.getinfo(name).file_size)  # Its header may be most of it, and is copied twice.
        content = archive.read(name)
        take(MIB * (content.count(b"zTXt") + content.count(b"iTXt")))  # The most that Pillow unpacks of each note.
        image: Image.Image = Image.open(io.BytesIO(content), formats=("PNG", "JPEG"))
        if image.format == "JPEG" and not image.info.get("progressive"):  # It is then never held at full size.
            image.draft("RGB", (_PATCHES, _PATCHES))
        take(_PIXEL_BYTES * image.width * image.height)
        image = image if image.mode in ("L", "RGB", "RGBA") else image.convert("RGBA")
        image = image.resize((_PATCHES, _PATCHES), Image.Resampling.BOX, reducing_gap=2).convert("RGBA")
        levels = Image.alpha_composite(Image.new("RGBA", image.size, WHITE), image).tobytes()
        return set(zip(levels[::4], levels[1::4], levels[2::4], strict=True))
    return set()


def _may_hide(patches: set[Colour], ink: Colour) -> bool:
    return not patches or any(is_lost(ink, patch) for patch in patches)


def is_encrypted_ole(source: SourceFile) -> bool:
    # The stream's name starts a 128-byte directory entry, so it never straddles two chunks.
    name = "EncryptedPackage".encode("utf-16-le")
    source.file.seek(0)
    return any(name in chunk for chunk in iter(partial(source.file.read, CHUNK), b""))


@dataclass(frozen=True)
class Member:
    """A file in an archive. It is false if the archive lacks it."""

    archive: ZipFile
    name: str
    warn: Warn
    may_hide: Callable[[str, Colour], bool]

    def __bool__(self) -> bool:
        return self.name in self.archive.NameToInfo

    def beside(self, path: str) -> "Member":
        path = posixpath.join("/", posixpath.dirname(self.name), path.replace("\\", "/"))
        return replace(self, name=posixpath.normpath(path).lstrip("/"))

    def xml(self, skip: Container[str] = ()) -> Node:
        if not self:
            raise corrupt(f"its part {self.name} is missing")
        sizes = (min(step * CHUNK // 32, CHUNK) for step in count(1))  # Of many parts, only the start is wanted.
        chunks = takewhile(bool, map(self.archive.open(self.name).read, sizes))
        return parse_xml(chunks, f"its part {self.name} is not valid XML ({{}}); save or copy the file again", skip)

    def main(self, usual: str) -> "Member":
        """The body of a DOCX, PPTX or XLSX file."""
        main = next(iter(self.linked("officeDocument")), self.beside(usual))
        if not main or posixpath.dirname(main.name) != posixpath.dirname(usual):
            raise corrupt(f"it has no {usual}, so its suffix may be wrong")
        return main

    def linked(self, *kinds: str) -> list["Member"]:
        """A kind is the last word of a relationship's type, such as `slide` or `styles`."""
        found = (self.beside(target) for kind, target in self._links.values() if kind in kinds)
        return sorted(set(filter(None, found)), key=lambda member: member.name)

    def linked_xml(self, kind: str, skip: Container[str] = ()) -> Node:
        return next((member.xml(skip) for member in self.linked(kind)), ABSENT)

    def target(self, element: Node) -> "Member":
        """What an element refers to by its relationship."""
        link = element.get("r:id") or element.get("r:embed") or element.get("r:dm")
        return self.beside(self._links.get(link, ("", "?"))[1])

    def as_picture(self) -> Picture:
        return Picture(self.name, self.may_hide)

    def address(self, element: Node) -> str:
        kind, target = self._links.get(element.get("r:id"), ("", ""))
        return target if kind == "hyperlink" else ""

    @cached_property
    def _links(self) -> dict[str, tuple[str, str]]:
        listing = self.beside(f"_rels/{posixpath.basename(self.name)}.rels")
        links = listing.xml().walk("Relationship") if listing else ()
        return {link.get("Id", "?"): (link.get("Type").rpartition("/")[2], link.get("Target")) for link in links}
