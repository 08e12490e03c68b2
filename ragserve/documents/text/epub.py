"""EPUB books: their chapters in order, each read as a page with the book's style sheets."""

from collections.abc import Iterator
from dataclasses import replace
from urllib.parse import unquote

from ragserve.documents.blocks import Block, Heading, SourceFile
from ragserve.documents.limits import MAX_PIECE_CHARS, corrupt, locked
from ragserve.documents.markup.archive import open_archive
from ragserve.documents.text.plain import decoded, pieces
from ragserve.documents.text.webpage import hiding_rules, parse, sheet_name


def read(source: SourceFile) -> Iterator[Block]:
    with open_archive(source) as book:
        if not (path := book.beside("META-INF/container.xml").xml().find("rootfile").get("full-path")):
            raise corrupt("it names no package file")
        root = (package := book.beside(path)).xml()
        files = {item.get("id"): unquote(item.get("href")) for item in root.all("item")}
        order = (reference.get("idref") for reference in root.all("itemref"))
        chapters = dict.fromkeys(package.beside(files.get(key, key)) for key in order)
        encrypted = listing.xml().all("CipherReference") if (listing := book.beside("META-INF/encryption.xml")) else []
        if any(book.beside(unquote(one.get("URI"))) in chapters for one in encrypted):  # Fonts often are, and no more.
            raise locked()
        sheets = {}
        for sheet in filter(None, (package.beside(name) for name in set(files.values()) if name.endswith(".css"))):
            with book.archive.open(sheet.name) as file:
                sheets[sheet_name(sheet.name)] = hiding_rules(file.read(MAX_PIECE_CHARS))
        yield Heading(root.find("title").text or source.stem, 0)
        for chapter in chapters:
            if not chapter or not book.archive.getinfo(chapter.name).file_size:
                source.warn(f"its chapter {chapter.name} is missing; download or copy the file again")
                continue
            yield Heading("", 1)
            with book.archive.open(chapter.name) as file:  # Its <title> repeats its heading, or is a file name.
                text = pieces(decoded(replace(source, file=file)))
                yield from parse(text, source.warn, is_own_file=False, sheets=sheets)
