"""EPUB books: their chapters in reading order, under the book's title."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from urllib.parse import unquote
from zipfile import ZipFile

from ragserve.documents.blocks import Block, Heading
from ragserve.documents.errors import corrupt, locked
from ragserve.documents.markup.archive import elements, events, open_archive, resolve
from ragserve.documents.source import SourceFile
from ragserve.documents.text import webpage

_ENCRYPTION = "META-INF/encryption.xml"


def read(source: SourceFile) -> Iterator[Block]:
    with open_archive(source) as archive:
        root = next(elements(archive, "META-INF/container.xml", "rootfile"), None)
        if root is None or "full-path" not in root:
            raise corrupt("it names no package file")
        package = root["full-path"]
        files = {
            item.get("id"): resolve(package, unquote(item.get("href", "")))
            for item in elements(archive, package, "item")
        }
        order = (reference.get("idref", "") for reference in elements(archive, package, "itemref"))
        chapters = dict.fromkeys(files.get(key, key) for key in order)
        if chapters.keys() & _encrypted(archive):  # Many free books encrypt their fonts and nothing else.
            raise locked()
        yield Heading(_title(archive, package) or source.stem, 0)
        for chapter in chapters:
            if chapter not in archive.NameToInfo or not archive.getinfo(chapter).file_size:
                source.warn(f"its chapter {chapter} is missing; download or copy the file again")
                continue
            yield Heading("", 1)
            with archive.open(chapter) as file:
                blocks = webpage.read(replace(source, file=file))
                # A chapter's <title> repeats its heading, or is a file name.
                yield from (block for block in blocks if not (isinstance(block, Heading) and block.level == 0))


def _title(archive: ZipFile, package: str) -> str:
    pairs = pairwise(events(archive, package))
    return next((text for first, (kind, text, _) in pairs if first[:2] == ("start", "title") and kind == "text"), "")


def _encrypted(archive: ZipFile) -> set[str]:
    if _ENCRYPTION not in archive.NameToInfo:
        return set()
    return {
        resolve("", unquote(reference.get("URI", "")))
        for reference in elements(archive, _ENCRYPTION, "CipherReference")
    }
