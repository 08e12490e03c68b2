"""XML as the text that it holds, each value after the name of its element. Escaped HTML, as in feeds, is read too."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from xml.parsers import expat

from ragserve.documents.blocks import Block, Row
from ragserve.documents.errors import UnreadableError
from ragserve.documents.limits import CHUNK
from ragserve.documents.markup.archive import Attributes, xml_events
from ragserve.documents.markup.flow import Flow
from ragserve.documents.markup.marks import Script
from ragserve.documents.source import SourceFile
from ragserve.documents.text import webpage
from ragserve.documents.text.decoding import decoded, pieces

_HTML = re.compile(r"</(p|div|a|b|i|em|strong|span|li|td|h\d|su[bp]|del|s)>|<(br|p|img)\b[^<>]*>|&#?\w{2,8};", re.I)
_SCRIPTS: dict[str, Script] = {"sup": "super", "superscript": "super", "sub": "sub", "subscript": "sub"}
_NOT_SHOWN = {"del", "strike"}
_PLUMBING = {"schemaLocation", "noNamespaceSchemaLocation", "space", "isPermaLink"}
_SPACES = re.compile(r"\s+")


@dataclass
class _Element:
    name: str
    is_inline: bool = False
    has_text: bool = False
    has_children: bool = False


def read(source: SourceFile) -> Iterator[Block]:
    chunks = (
        piece.encode() if index else piece.lstrip().encode() for index, piece in enumerate(pieces(decoded(source)))
    )
    lines = _Lines()
    try:
        for kind, data, attributes in xml_events(chunks, _NOT_SHOWN, "utf-8"):
            if kind == "text":
                lines.add(data)
            elif kind == "start":
                lines.start(data, attributes)
            else:
                lines.end()
            yield from lines.flow.drain()
    except expat.ExpatError as error:
        raise UnreadableError(
            "corrupt", f"it is not valid XML ({error}); mend it, or rename it to .txt to index it as it is"
        ) from error
    lines.flow.end_paragraph()
    yield from lines.flow.drain()


class _Lines:
    """An element among running text is part of that text. Any other starts a line, and a group of them a paragraph."""

    def __init__(self) -> None:
        self.flow = Flow()
        self._open = [_Element("")]
        self._text = ""

    def add(self, text: str) -> None:
        self._text += text
        if len(self._text) > 4 * CHUNK:
            self._write()

    def start(self, name: str, attributes: Attributes) -> None:
        self._write()
        parent = self._open[-1]
        parent.has_children = True
        element = _Element(name, is_inline=parent.has_text or parent.is_inline)
        self._open.append(element)
        values = ", ".join(f"{key}: {value}" for key, value in attributes.items() if value and key not in _PLUMBING)
        if values:
            self.flow.write(f"({values}) " if element.is_inline else f"\n{name} ({values})")
            element.name = name if element.is_inline else ""  # It has been written.

    def end(self) -> None:
        self._write()
        element = self._open.pop()
        if element.has_children and not element.is_inline:
            self.flow.end_paragraph()
        elif element.name in ("br", "lb"):
            self.flow.write("\n")

    def _write(self) -> None:
        text, self._text, element = self._text, "", self._open[-1]
        if not text.strip():
            self.flow.write(" " if text and (element.has_text or element.is_inline) else "")
            return
        if _HTML.search(text):
            blocks = webpage.parse([text])
            text = "\n".join(
                " | ".join(block.cells) if isinstance(block, Row) else block.text for block in blocks
            ).strip()
        elif element.has_children or element.is_inline:
            text = _SPACES.sub(" ", text)
        if not (element.has_text or element.is_inline or element.has_children):
            text = f"\n{element.name}: {text.lstrip()}" if element.name else f": {text.lstrip()}"
        element.has_text = True
        self.flow.write(text, _SCRIPTS.get(element.name) if element.is_inline else None)
