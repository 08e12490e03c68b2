"""Jupyter's notebooks: their Markdown, their code and its output."""

import json
from collections.abc import Iterator
from typing import Any

from ragserve.documents.blocks import Block, Paragraph, SourceFile, Warn
from ragserve.documents.limits import MAX_HELD_BYTES, check_size, corrupt
from ragserve.documents.text import markdown, webpage
from ragserve.documents.text.plain import decoded


def read(source: SourceFile) -> Iterator[Block]:
    check_size("the file", source.size_bytes(), MAX_HELD_BYTES)
    notebook = json.load(decoded(source), strict=False)
    if not isinstance(notebook, dict) or not notebook.keys() & {"cells", "worksheets"}:
        raise corrupt("it is not a notebook: it has no cells")
    for sheet in _objects(notebook, "worksheets") or [notebook]:  # Version 3 had worksheets.
        for cell in _objects(sheet, "cells"):
            yield from _cell(cell, source.warn)


def _cell(cell: dict[str, Any], warn: Warn) -> Iterator[Block]:
    text = _joined(cell.get("source", cell.get("input")))
    if cell.get("cell_type") in ("markdown", "heading"):
        yield from markdown.parse([text], warn)
    else:
        yield Paragraph(text, kind="code")
    for output in _objects(cell, "outputs"):
        data = output["data"] if isinstance(output.get("data"), dict) else {}
        if "text/markdown" in data:
            yield from markdown.parse([_joined(data["text/markdown"])], warn)
        elif "<table" in (html := _joined(data.get("text/html"))) or (html and _is_placeholder(data)):
            yield from webpage.parse([html], warn)
        elif "ename" in output:
            yield Paragraph(f"{output['ename']}: {output.get('evalue', '')}", kind="code")
        elif "text/latex" in data or not _is_placeholder(data):
            yield Paragraph(
                _joined(data.get("text/latex") or data.get("text/plain") or output.get("text")), kind="code"
            )


def _is_placeholder(data: dict[str, Any]) -> bool:
    """Beside a picture or a page, the plain text is only something like `<Figure size 640x480>`."""
    return len(data) > 1 and _joined(data.get("text/plain")).startswith("<")


def _objects(parent: dict[str, Any], key: str) -> list[dict[str, Any]]:
    found = parent.get(key) or []
    if not (isinstance(found, list) and all(isinstance(item, dict) for item in found)):
        raise corrupt(f"its {key} are not as a notebook has them")
    return found


def _joined(value: object) -> str:
    return "".join(map(str, value)) if isinstance(value, list) else str(value or "")
