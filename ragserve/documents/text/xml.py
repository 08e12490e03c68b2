"""XML as the text that it holds, each value after the name of its element. Escaped HTML, as in feeds, is read too."""

import re
from collections.abc import Iterator

from ragserve.documents.blocks import Block, Row, SourceFile
from ragserve.documents.limits import CHUNK
from ragserve.documents.markup.flow import Flow, Look
from ragserve.documents.markup.marks import SCRIPTS
from ragserve.documents.markup.tree import Node, parse_xml
from ragserve.documents.text import webpage
from ragserve.documents.text.plain import decoded, pieces

_HTML = re.compile(r"</(p|div|a|b|i|em|strong|span|li|td|h\d|su[bp]|del|s)>|<(br|p|img)\b[^<>]*>|&#?\w{2,8};", re.I)
_PLUMBING = {"schemaLocation", "noNamespaceSchemaLocation", "space", "isPermaLink"}
_INVALID = "it is not valid XML ({}); mend it, or rename it to .txt to index it as it is"


def read(source: SourceFile) -> Iterator[Block]:
    chunks = ((piece if index else piece.lstrip()).encode() for index, piece in enumerate(pieces(decoded(source))))
    yield from _lines(parse_xml(chunks, _INVALID, {"del"}, "utf-8"), flow := Flow(source.warn), False)
    flow.end_paragraph()
    yield from flow.drain()


def _lines(element: Node, flow: Flow, is_inline: bool) -> Iterator[Block]:
    """An element among running text is part of that text. Any other starts a line, and a group of them a paragraph."""
    if is_inline and element.name == "strike":  # Among data, it is a price.
        return
    label, has_text, has_children, held = f"\n{element.name}", is_inline, False, ""

    def write(text: str) -> bool:
        """Returns whether the element has had text."""
        if not text.strip():
            flow.write(" " if text and has_text else "")
            return has_text
        if _HTML.search(text):
            blocks = webpage.parse([text], flow.warn)
            text = "\n".join(" | ".join(one.cells) if isinstance(one, Row) else one.text for one in blocks).strip()
        elif has_children or is_inline:
            text = re.sub(r"\s+", " ", text)
        text = text if has_text or has_children else f"{label}: {text.lstrip()}"
        flow.write(text, Look(script=SCRIPTS.get(element.name) if is_inline else None))
        return True

    attributes = ((key, text) for key, text in element.attributes.items() if text and key not in _PLUMBING)
    if values := ", ".join(f"{key}: {text}" for key, text in attributes):
        flow.write(f"({values}) " if is_inline else f"{label} ({values})")
        label = ""
    for node in element.stream():
        held += node.data
        if node or len(held) > 4 * CHUNK:
            has_text, held, has_children = write(held), "", has_children or bool(node)
            yield from _lines(node, flow, has_text) if node else ()
            yield from flow.drain()
    write(held)
    if has_children and not is_inline:
        flow.end_paragraph()
    elif element.name in ("br", "lb"):
        flow.write("\n")
