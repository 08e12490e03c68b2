"""Chooses a file's reader, and reads the file, with the documents inside it, into one stream of blocks.

A reader turns a `SourceFile` into `Part`s. It is a module's `read`, or the function after a colon, and is imported when
its first file turns up.
"""

import codecs
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from importlib import import_module
from itertools import islice
from pathlib import Path, PurePath

from ragserve.documents import limits, sandbox
from ragserve.documents.blocks import Block, Heading, InnerFile, Metadata, Part, ReadOptions, Row, SourceFile, Warn
from ragserve.documents.cleaning import clean_line, without_encoded_data
from ragserve.documents.headings import with_headings
from ragserve.documents.limits import UnreadableError, blamed, check_depth, check_size, unknown_type
from ragserve.documents.markup.archive import OLE_SIGNATURE, ZIP_SIGNATURE, open_archive
from ragserve.documents.office import legacy
from ragserve.documents.pdf import ocr
from ragserve.documents.tables.model import separate_tables

Describe = Callable[[Mapping[str, str]], None]

_MAX_WARNINGS = 20
READER_VERSION = 6
"""Raise it whenever a reader comes to give other text for the same file."""

_SUFFIXES = {
    "mail:read_message": ".eml .mht .mhtml",
    "mail:read_mailbox": ".mbox .mbx",
    "mail:read_outlook": ".msg",
    "office.docx": ".docx .docm .dotx",
    "office.legacy": ".doc .dot .ppt .pps",
    "office.opendocument": ".odt .ods .odp .ott .ots .otp",
    "office.pptx": ".pptx .pptm .ppsx",
    "office.rtf": ".rtf",
    "office.sheets:read_xls": ".xls",
    "office.sheets:read_xlsx": ".xlsx .xlsm .xltx",
    "pdf.reader": ".pdf .png .jpg .jpeg .tif .tiff .bmp .gif .webp",
    "text.csv": ".csv .tsv .tab .psv",
    "text.epub": ".epub",
    "text.json": ".json .jsonl .ndjson",
    "text.markdown": ".md .markdown .mdx .qmd .rmd",
    "text.notebook": ".ipynb",
    "text.plain": """
        .txt .text .log .rst .adoc .asciidoc .org .tex .bib .srt .vtt .diff .patch .ics .vcf
        .cfg .conf .ini .jsonc .properties .toml .yaml .yml .graphql .proto .sql .tf .cmake .gradle .mk .nix
        .asm .c .cc .clj .cpp .cs .cu .cuh .cxx .dart .erl .ex .exs .f90 .fs .go .groovy .h .hh .hpp .hs .java .jl
        .kt .kts .lisp .lua .m .ml .mm .php .pl .pm .py .pyi .pyx .r .rb .rs .s .scala .sol .swift .v .vb .vhd .zig
        .cjs .css .js .jsx .less .mjs .scss .svelte .ts .tsx .vue .bash .bat .cmd .fish .ps1 .sh .zsh
    """,
    "text.webpage": ".html .htm .xhtml",
    "text.xml": ".xml .rss .atom",
}
_READERS = {suffix: reader for reader, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
_ARCHIVES = {_READERS[suffix] for suffix in (".docx", ".odt", ".pptx", ".xlsx", ".epub")}
_SMALL_BYTES = 512 * 1024
IN_PROCESS_BYTES = (
    # These hold a chunk at a time, or start a child of their own.
    {_READERS[suffix]: limits.MAX_FILE_BYTES for suffix in (".mbox", ".doc", ".pdf", ".txt")}
    # These take memory in proportion to their content, and a process would cost more than a small file does.
    | {_READERS[suffix]: _SMALL_BYTES for suffix in (".eml", ".rtf", ".csv", ".json", ".md", ".ipynb", ".html", ".xml")}
    | dict.fromkeys(_ARCHIVES, _SMALL_BYTES)
)
"""The most content that a reader may be given in this process. One that is not listed always runs in the sandbox."""
_UNREAD = re.compile(r"(?i)\.(?:png|jpe?g|gif|tiff?|bmp|[ew]mf|mp[34]|[ot]tf|woff2?|odttf|bin)$|stylesWithEffects")
_BARE_WORKBOOKS = (b"\x09\x00", b"\x09\x02", b"\x09\x04", b"\x09\x08")
_NEWER_SUFFIXES = {".doc": ".docx", ".dot": ".docx", ".ppt": ".pptx", ".pps": ".pptx", ".xls": ".xlsx"}


def read_blocks(
    path: Path, warn: Warn, options: ReadOptions | None = None, describe: Describe | None = None
) -> Iterator[Block]:
    """The blocks of any file. `describe` is told its metadata. Whatever goes wrong is an `UnreadableError`."""
    warnings: dict[str, None] = {}  # Each once.
    with blamed(), path.open("rb") as file:
        source = SourceFile(file, path.name, warnings.setdefault, options or ReadOptions())
        yield from separate_tables(_blocks(source, describe, depth=0))
    for warning in islice(warnings, _MAX_WARNINGS):
        warn(warning)
    if (unlisted := len(warnings) - _MAX_WARNINGS) > 0:
        warn(f"{unlisted} more part(s) of it could not be read as they should be")


def _blocks(source: SourceFile, describe: Describe | None, depth: int) -> Iterator[Block]:
    check_depth(depth, limits.MAX_ATTACHMENT_DEPTH)
    for part in with_headings(_parts(source)):
        match part:
            case InnerFile():
                yield from _inner_blocks(part, source, depth + 1)
            case Metadata(fields):
                if describe:
                    describe(fields)
            case Row(cells):
                readable = list(map(without_encoded_data, cells))
                yield part if readable == cells else replace(part, cells=readable)
            case _:
                text = without_encoded_data(part.text)
                is_title = isinstance(part, Heading) and part.level == 0 and part.page is None
                if describe and is_title and (title := clean_line(text)) not in ("", source.stem):
                    describe({"title": title})
                yield part if len(text) == len(part.text) else replace(part, text=text)


def _inner_blocks(inner: InnerFile, parent: SourceFile, depth: int) -> Iterator[Block]:
    """An attachment becomes a section under its name, and a mailbox's message a page. A bad one costs only itself."""
    is_attachment = inner.page is None
    label = f"attachment {inner.name}" if is_attachment else f"message {inner.page}"
    source = SourceFile(inner.content, inner.name, lambda text: parent.warn(f"{label}: {text}"), parent.options)
    if is_attachment:
        yield Heading(inner.name, 1)
    try:
        for block in _blocks(source, None, depth):
            if isinstance(block, Heading) and is_attachment:
                yield Heading("" if block.text == source.stem else block.text, block.level + 2)
            else:
                yield replace(block, page=inner.page)
    except UnreadableError as error:
        if error.cause != "empty":
            source.warn(str(error))


def reader_version(name: str, options: ReadOptions) -> str:
    """Changes when reading the same file again could give other text: after an upgrade, or with a new setting."""
    reader = _READERS.get(PurePath(name).suffix.lower())
    holds_anything = reader is None or reader.startswith("mail:")
    has_ocr = (holds_anything or reader == "pdf.reader") and ocr.why_unavailable(options) is None
    has_office = (holds_anything or reader == "office.legacy") and legacy.find_libreoffice() is not None
    is_text = reader not in ("pdf.reader", *_ARCHIVES) or reader == "text.epub"
    encoding = f"encoding={codecs.lookup(options.encoding).name if options.encoding else 'auto'}" * is_text
    return " ".join(filter(None, [str(READER_VERSION), "ocr" * has_ocr, "office" * has_office, encoding]))


def supersedes(version: str, earlier: str, any_encoding: bool = False) -> bool:
    """Whether a file is worth reading again. Losing OCR or LibreOffice is no reason: it could only lose text."""
    gains = set(version.split()) - set(earlier.split())
    return any(not (any_encoding and gain.startswith("encoding=")) for gain in gains)


def check_type(path: Path) -> None:
    """Raises `UnreadableError` for a file that no reader would start on. It reads only the first bytes."""
    with blamed(), path.open("rb") as file:
        _reader_for(SourceFile(file, path.name, lambda _: None))


def _parts(source: SourceFile) -> Iterator[Part]:
    """What one document's reader gives, with its inner files unread. Raises only `UnreadableError`."""
    with blamed():
        check_size("the file", source.size_bytes(), limits.MAX_FILE_BYTES)
        reader = _reader_for(source)
        if reader in IN_PROCESS_BYTES and _content_bytes(reader, source) <= IN_PROCESS_BYTES[reader]:
            yield from sandbox.call(reader, source)
        else:
            yield from sandbox.read(reader, source)


def _content_bytes(reader: str, source: SourceFile) -> int:
    """An archive's members are parsed one at a time, and little is kept of each. Pictures take room of their own."""
    if reader not in _ARCHIVES:
        return source.size_bytes()
    with open_archive(source) as root:
        sizes = [member.file_size for member in root.archive.infolist() if not _UNREAD.search(member.filename)]
    return max([*sizes, sum(sizes) // 8])


def _reader_for(source: SourceFile) -> str:
    head, suffix = source.head(2048), source.suffix
    if not head:
        raise UnreadableError("empty", "it has no content")
    if head.startswith(b"%PDF-"):  # Downloads often lose their suffix, as in 2504.15302.
        return "pdf.reader"
    if head.startswith(b"{\\rtf"):
        return "office.rtf"
    if suffix in _NEWER_SUFFIXES and not head.startswith((OLE_SIGNATURE, *_BARE_WORKBOOKS)):
        return _export_reader(head, suffix)
    if suffix in _READERS:
        return _READERS[suffix]
    if not suffix[1:2].isalpha():  # README, Makefile, server.log.1; mail programs give mailboxes no suffix either.
        is_mailbox = head.startswith(b"From ") and import_module(f"{__package__}.mail").is_mailbox(head)
        return "mail:read_mailbox" if is_mailbox else "text.plain"
    raise unknown_type(f"{suffix} files are not read")


def _export_reader(head: bytes, suffix: str) -> str:
    """Programs export all sorts of things under the suffixes of Office 97-2003, since Office opens them anyway."""
    if head.startswith(ZIP_SIGNATURE):
        return _READERS[_NEWER_SUFFIXES[suffix]]
    start = head.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n").lower()
    if b"<workbook" in start or b"<w:worddocument" in start[:300] or b"<pkg:package" in start:
        raise unknown_type("it is an Office 2003 XML file")
    if start.startswith(b"<"):
        return "text.webpage"
    if b"mime-version:" in start:
        return "mail:read_message"
    return "text.csv" if suffix == ".xls" else "office.legacy"
