"""Markup as a tree, and the ZIP archives of such trees that office files and books are.

A tree is parsed only as far as it is read, so that a large file is never held whole.
"""

import posixpath
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from html import unescape
from itertools import count, takewhile
from pathlib import Path
from typing import IO, NoReturn, cast
from xml.parsers import expat
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile

from ragserve.documents import limits, sandbox
from ragserve.documents.blocks import SourceFile, Warn
from ragserve.documents.limits import CHUNK, UnreadableError, check_depth, check_size, corrupt, locked, unknown_type
from ragserve.documents.visibility import WHITE, Colour, Picture, is_lost, report_doubtful

Attributes = Mapping[str, str]

_NONE: Attributes = {}

OLE_SIGNATURE = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"
"""Starts Office's older files, and its newer ones once they are encrypted."""
ZIP_SIGNATURE = b"PK\x03\x04"
_ENCRYPTED_FLAG = 1
_PATCHES, _RIM_PATCHES = 24, 3  # Along each side of a picture. On a page, one is the size of a short word.


def is_on(value: str | None) -> bool:
    return value not in (None, "0", "false", "off", "none")


class Node:
    """An element, named without its namespace. A piece of text has no name, and nor has `ABSENT`: both are false.

    `stream` and `walk` forget what they have passed, so they can be called once. The other methods keep it.
    """

    __slots__ = ("attributes", "children", "data", "name", "steps")

    def __init__(self, name: str = "", attributes: Attributes = _NONE, data: str = "") -> None:
        self.name, self.attributes, self.data = name, attributes, data
        self.children: list[Node] = []
        self.steps: Iterator[bool] | None = None  # The parser, until this element has ended.

    def __bool__(self) -> bool:
        return bool(self.name)

    def __iter__(self) -> Iterator["Node"]:
        return self._growing() if self.steps else iter(self.children)

    def _growing(self) -> Iterator["Node"]:
        for index in count():
            while index == len(self.children):
                if not (self.steps and next(self.steps, False)):
                    return
            yield self.children[index]

    def stream(self) -> Iterator["Node"]:
        while self.children or (self.steps and next(self.steps, False)):
            children, self.children = self.children, []
            yield from children

    def walk(self, *names: str) -> Iterator["Node"]:
        """The outermost elements inside it that have one of these names."""
        for child in self.stream():
            if child.name in names:
                yield child
            elif child.children or child.steps:
                yield from child.walk(*names)

    def all(self, *names: str) -> list["Node"]:
        """As `walk`."""
        return [one for child in self for one in ([child] if child.name in names else child.all(*names))]

    def find(self, *names: str) -> "Node":
        return next(iter(self.all(*names)), ABSENT)

    def child(self, *names: str) -> "Node":
        for child in self:
            if child.name in names:
                return child
        return ABSENT

    def get(self, attribute: str, default: str = "") -> str:
        return self.attributes.get(attribute, default)

    def number(self, attribute: str, default: int = 0) -> int:
        return int(self.attributes.get(attribute) or default)

    def is_on(self, attribute: str) -> bool:
        return is_on(self.attributes.get(attribute))

    def values(self) -> dict[str, str]:
        """The `val` of each child. One with none, such as `<strike/>`, switches its property on."""
        return {child.name: child.get("val", "1") for child in self}

    @property
    def text(self) -> str:
        return self.data or "".join([child.text for child in self])


ABSENT = Node()


class TreeBuilder:
    """A parser calls it, and pauses at each of its `steps`. The elements in `skip` are left out with their content."""

    def __init__(self, parse: Callable[["TreeBuilder"], Iterator[bool]] | None = None, skip: Container[str] = ()):
        self.root, self._skip = Node("document"), skip
        self.root.steps = parse(self) if parse else None
        self.open = [self.root]

    def start(self, tag: str, attributes: Attributes = _NONE) -> None:
        parent = self.open[-1]
        if parent is ABSENT or (name := tag.rpartition(" ")[2]) in self._skip:
            node = ABSENT
        else:
            node = Node(name, {_local(key): attributes[key] for key in attributes} if attributes else _NONE)
            node.steps = parent.steps
            parent.children.append(node)
        self.open.append(node)
        if len(self.open) > limits.MAX_DEPTH:
            check_depth(len(self.open))

    def end(self, tag: str = "") -> None:
        self.open.pop().steps = None

    def text(self, data: str) -> None:
        if (parent := self.open[-1]) is not ABSENT:
            parent.children.append(Node("", _NONE, data))


def parse_xml(chunks: Iterable[bytes], complaint: str, skip: Container[str] = (), encoding: str | None = None) -> Node:
    """The outermost element. `complaint` has `{}` for a fault's place. `encoding` overrides the declared one."""

    def parse(tree: TreeBuilder) -> Iterator[bool]:
        parser, fed_bytes = expat.ParserCreate(encoding, namespace_separator=" "), 0
        parser.buffer_text, parser.EntityDeclHandler = True, _refuse_entity
        parser.StartElementHandler, parser.EndElementHandler = tree.start, tree.end
        parser.CharacterDataHandler = tree.text
        parser.SkippedEntityHandler = lambda name, _: tree.text(unescape(f"&{name};"))  # Its DTD is never fetched.
        try:
            for chunk in chunks:
                parser.Parse(chunk)
                fed_bytes += len(chunk)
                check_size("one XML tag", fed_bytes - parser.CurrentByteIndex, limits.MAX_PIECE_CHARS)
                if len(tree.open) > 1:
                    yield True
            parser.Parse(b"", True)
        except expat.ExpatError as error:
            raise UnreadableError("corrupt", complaint.replace("{}", str(error))) from error
        yield True

    return next(TreeBuilder(parse, skip).root.stream(), ABSENT)


@lru_cache(maxsize=1024)
def _local(attribute: str) -> str:
    namespace, _, name = attribute.rpartition(" ")
    return f"r:{name}" if namespace.endswith("/relationships") else name  # A slide has both id and r:id.


def _refuse_entity(*declaration: object) -> NoReturn:
    raise UnreadableError("corrupt", "it declares XML entities, which are never resolved; save it again")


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
        yield (root := Member(archive, "", source.warn))
    try:
        with limits.blamed(), source.on_disk() if root.inks else nullcontext() as path:
            is_doubtful = path and any(list(sandbox.run(_hide_text, path, root.inks, options=source.options)))
    except (UnreadableError, MemoryError):  # A picture that cannot be decoded may have any colour.
        is_doubtful = True
    if is_doubtful:
        report_doubtful(source.warn)


def _hide_text(path: Path, inks: dict[tuple[str, bool], set[Colour]]) -> Iterator[bool]:
    """For each picture, whether a patch of it has the colour of the text on it. Runs in a child process."""
    from PIL import Image, UnidentifiedImageError

    with ZipFile(path) as archive, suppress(UnidentifiedImageError):
        for (name, is_paper), colours in inks.items():
            image: Image.Image = Image.open(archive.open(name), formats=limits.PICTURE_FORMATS)
            image.draft("RGB", (_PATCHES, _PATCHES))
            image = image if image.mode in ("L", "RGB", "RGBA") else image.convert("RGBA")
            small = image.resize((_PATCHES, _PATCHES), Image.Resampling.BOX).convert("RGBA")
            paper, rim = Image.alpha_composite(Image.new("RGBA", small.size, WHITE), small), _RIM_PATCHES * is_paper
            levels = paper.crop((rim, rim, _PATCHES - rim, _PATCHES - rim)).tobytes()
            patches = set(zip(levels[::4], levels[1::4], levels[2::4], strict=True))
            yield any(is_lost(ink, patch) for ink in colours for patch in patches)
        return
    yield True  # Such as a vector drawing.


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
    inks: dict[tuple[str, bool], set[Colour]] = field(default_factory=dict, compare=False)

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
        return self.beside(self._links.get(element.get("r:id") or element.get("r:embed"), ("", "?"))[1])

    def as_picture(self) -> Picture:
        return Picture(self.name if self else "", inks=self.inks)

    def address(self, element: Node) -> str:
        kind, target = self._links.get(element.get("r:id"), ("", ""))
        return target if kind == "hyperlink" else ""

    @cached_property
    def _links(self) -> dict[str, tuple[str, str]]:
        listing = self.beside(f"_rels/{posixpath.basename(self.name)}.rels")
        links = listing.xml().walk("Relationship") if listing else ()
        return {link.get("Id", "?"): (link.get("Type").rpartition("/")[2], link.get("Target")) for link in links}
