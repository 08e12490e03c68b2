"""JSON and JSON Lines. Each top-level object, or object in a top-level array, is a record with its own page number."""

import io
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, TextIO

import ijson

from ragserve.documents.blocks import Block, Heading, Paragraph, Warn
from ragserve.documents.limits import CHUNK, check_depth
from ragserve.documents.source import SourceFile
from ragserve.documents.text.decoding import decoded, pieces
from ragserve.errors import first_line

HELD_CHARS = 8 * CHUNK
_MAX_PATH_CHARS = 120
_INVALID = (ijson.JSONError, UnicodeError, ArithmeticError)


def read(source: SourceFile) -> Iterator[Block]:
    file, records = decoded(source), _Records(source.stem)
    try:
        deque(_events(file), maxlen=0)  # First, so that an invalid file is not read half one way and half another.
    except _INVALID as error:
        file.seek(0)
        if source.suffix != ".json":
            yield from _by_line(file, records, source.warn)
            return
        source.warn(f"it is not valid JSON ({first_line(error).rstrip('.')}), so it was read as plain text")
        yield from (Paragraph(piece, end="") for piece in pieces(file))
    else:
        file.seek(0)
        yield from records.feed(_events(file))


def _events(file: TextIO) -> Iterator[tuple[str, Any]]:
    events, depth = ijson.sendable_list(), 0
    parser = ijson.basic_parse_coro(events, multiple_values=True, allow_comments=True)
    for piece in chain(["null "], pieces(file), [""]):  # An empty text is no error.
        parser.send(piece.encode()) if piece else parser.close()
        for kind, value in events:
            check_depth(depth := depth + kind.startswith("start_") - kind.startswith("end_"))
            yield kind, value
        events.clear()


def _by_line(file: TextIO, records: "_Records", warn: Warn) -> Iterator[Block]:
    """A bad line of JSON Lines costs no other record."""
    faults = []
    for number, line in enumerate(file, start=1):
        try:
            yield from records.feed(list(_events(io.StringIO(line))))
        except _INVALID:
            faults.append(number)
            yield from records.unparsed(line)
    if faults:
        warn(f"the value at line {faults[0]} is not valid JSON; {len(faults)} such line(s) were read as plain text")


class _Records:
    """Turns events into lines of `path.to.key: value`. A record is held, while it is small, to find its title."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._open: list[tuple[str, bool]] = []  # Each container's path, and whether it is an array.
        self._key = ""
        self._in_list = False
        self._record_depth: int | None = None
        self._number = self._held_chars = 0
        self._fields: list[tuple[str, list[str]]] = []
        self._is_titled = False

    def feed(self, events: Iterable[tuple[str, Any]]) -> Iterator[Block]:
        for kind, value in events:
            if kind == "map_key":
                self._key = value
            elif kind.startswith("start_"):
                if kind == "start_map" and self._record_depth is None:
                    yield from self.flush()
                    self._record_depth, self._is_titled = len(self._open), False
                    self._number += 1
                self._open.append((self._path(), kind == "start_array"))
                self._in_list = False
            elif kind.startswith("end_"):
                self._open.pop()
                self._in_list = False
                if len(self._open) == self._record_depth:
                    yield from self.flush()
                    self._record_depth = None
                elif kind == "end_map" and self._open and self._open[-1][1]:
                    self._fields.append(("", [""]))
                    self._held_chars += 1
            elif value is not None:
                self._add(str(value).lower() if kind == "boolean" else str(value))
            if self._held_chars > HELD_CHARS:
                yield from self.flush()
        if not self._open:
            yield from self.flush()

    def flush(self) -> Iterator[Block]:
        """A record's `title` and `text` are taken as they are, its `_id` is dropped, and its other fields follow."""
        fields = [(path, ", ".join(values)) for path, values in self._fields]
        self._fields, self._held_chars, self._in_list = [], 0, False
        page = None if self._record_depth is None else self._number
        if page and not self._is_titled:
            self._is_titled, named = True, dict(fields)
            yield Heading(named.get("title", self._name), 0, page)
            yield from (Paragraph(text, page) for path, text in fields if path == "text")
            taken = ("title", "text", "_id") if "text" in named else ("title",)
            fields = [(path, text) for path, text in fields if path not in taken]
        for path, text in fields:
            if text or not path:
                yield Paragraph(f"{path}: {text}" if path else text, page, end="\n")

    def unparsed(self, line: str) -> Iterator[Block]:
        self._number += 1
        yield Heading(self._name, 0, self._number)
        yield Paragraph(line, self._number)

    def _add(self, text: str) -> None:
        self._held_chars += len(text) + 20
        if self._in_list:
            self._fields[-1][1].append(text)
        else:
            self._fields.append((self._path(), [text]))
            self._in_list = self._record_depth is not None and self._open[-1][1]

    def _path(self) -> str:
        path, is_array = self._open[-1] if self._open else ("", True)
        return path if is_array else f"{path[-_MAX_PATH_CHARS:]}.{self._key}" if path else self._key
