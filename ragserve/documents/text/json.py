"""JSON and JSON Lines. Each top-level object, or object in a top-level array, is a record with its own page number."""

import io
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, count, groupby, takewhile
from typing import TextIO

import ijson

from ragserve.documents.blocks import Block, Heading, Paragraph, SourceFile
from ragserve.documents.limits import CHUNK, check_depth
from ragserve.documents.text.plain import decoded, pieces
from ragserve.errors import first_line

HELD_CHARS = 8 * CHUNK
_MAX_PATH_CHARS = 120
_INVALID = (ijson.JSONError, UnicodeError, ArithmeticError)
_Pair = tuple[str, str]
"""An event's kind, or a field's path, and its text."""


def read(source: SourceFile) -> Iterator[Block]:
    file, numbers = decoded(source), count(1)
    try:
        deque(_events(file), maxlen=0)  # First, so that an invalid file is not read half one way and half another.
    except _INVALID as error:
        file.seek(0)
        if source.suffix != ".json":
            yield from _by_line(file, source, numbers)
            return
        source.warn(f"it is not valid JSON ({first_line(error).rstrip('.')}), so it was read as plain text")
        yield from (Paragraph(piece, end="") for piece in pieces(file))
    else:
        file.seek(0)
        yield from _records(_events(file), source.stem, numbers)


def _events(file: TextIO) -> Iterator[_Pair]:
    events, depth = ijson.sendable_list(), 0
    parser = ijson.basic_parse_coro(events, multiple_values=True, allow_comments=True)
    for piece in chain(["null "], pieces(file), [""]):  # An empty text is no error.
        parser.send(piece.encode()) if piece else parser.close()
        for kind, value in events:
            check_depth(depth := depth + kind.startswith("start_") - kind.startswith("end_"))
            yield kind, "" if value is None else str(value).lower() if kind == "boolean" else str(value)
        events.clear()


def _by_line(file: TextIO, source: SourceFile, numbers: Iterator[int]) -> Iterator[Block]:
    """A bad line of JSON Lines costs no other record."""
    faults = []
    for number, line in enumerate(file, start=1):
        try:
            yield from _records(iter(list(_events(io.StringIO(line)))), source.stem, numbers)
        except _INVALID:
            faults.append(number)
            yield from (Heading(source.stem, 0, page := next(numbers)), Paragraph(line, page))
    if faults:
        first = f"the value at line {faults[0]} is not valid JSON"
        source.warn(f"{first}; {len(faults)} such line(s) were read as plain text")


def _records(events: Iterator[_Pair], name: str, numbers: Iterator[int]) -> Iterator[Block]:
    """A record's `title` and `text` are taken as they are, and its other fields follow, but for BEIR's `_id`."""
    for kind, text in events:
        if kind == "start_map":
            page, fields = next(numbers), _object(events, "")
            named = dict(first := list(_a_few(fields)))
            yield Heading(named.get("title", name), 0, page)
            yield from (Paragraph(text, page) for path, text in first if path == "text")
            taken = ("title", "text", "_id") if "text" in named else ("title",)
            for path, text in chain((field for field in first if field[0] not in taken), fields):
                yield from [Paragraph(f"{path}: {text}" if path else text, page, end="\n")] * bool(text or not path)
        elif text:
            yield Paragraph(text, end="\n")


def _object(events: Iterator[_Pair], path: str) -> Iterator[_Pair]:
    """Each value in it, under a path such as `home.city`."""
    for _, key in takewhile(lambda event: event[0] != "end_map", events):
        yield from _value(next(events), events, f"{path[-_MAX_PATH_CHARS:]}.{key}" if path else key)


def _value(event: _Pair, events: Iterator[_Pair], path: str) -> Iterator[_Pair]:
    """An array's plain values share a line, and a blank line follows each of its objects."""
    if event[0] != "start_array":
        yield from _object(events, path) if event[0] == "start_map" else [(path, event[1])] * (event[0] != "null")
        return
    items = takewhile(lambda item: item[0] != "end_array", events)
    for is_nested, run in groupby(items, lambda item: item[0].startswith("start_")):
        for item in run:
            if is_nested:
                yield from chain(_value(item, events, path), [("", "")] * (item[0] == "start_map"))
            else:
                yield path, ", ".join(text for kind, text in _a_few(chain([item], run)) if kind != "null")


def _a_few(pairs: Iterable[_Pair]) -> Iterator[_Pair]:
    """As many of the first as may be held at once."""
    chars = 0
    for pair in pairs:
        yield pair
        if (chars := chars + len(pair[1]) + 20) > HELD_CHARS:
            return
