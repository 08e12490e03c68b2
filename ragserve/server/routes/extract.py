"""POST /extract."""

import asyncio
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Literal

from aiohttp import web
from pydantic import BaseModel
from pydantic import Field as Bounds

from ragserve.computing.export import MEDIA_TYPES, spreadsheet
from ragserve.computing.fields import MOST_FIELDS, Field
from ragserve.config import Globs
from ragserve.pipeline.extraction import Extraction
from ragserve.records import Extracted
from ragserve.server.http.errors import HttpError
from ragserve.server.http.keys import Caller
from ragserve.server.http.wire import Events, Stream
from ragserve.server.service import Service
from ragserve.units import KIB

CELL_BYTES = 16 * KIB  # With its passages, as objects and as JSON.
_SHEET_CELL_BYTES = 2 * KIB


class ExtractRequest(BaseModel, extra="forbid"):
    fields: list[Field] = Bounds(min_length=1, max_length=MOST_FIELDS)
    where: Globs = None
    stream: bool = Bounds(False, description="Send the events start, a row for each document, and then done or error")
    format: Literal["json", "csv", "xlsx"] = "json"


@dataclass(frozen=True)
class ExtractedRows:
    rows: list[Extracted]


async def extract(service: Service, body: ExtractRequest) -> ExtractedRows | Stream | web.Response:
    """Read the same fields from each document."""
    if body.stream and body.format != "json":
        raise HttpError(400, "stream: only JSON is streamed; leave out stream or format", param="stream")
    caller = service.caller
    extraction = await service.pipeline.extraction(body.fields, body.where, scope=caller.scope)
    for field in body.fields:
        service.log.note(caller.name, field.question, "searched")
    service.hold(CELL_BYTES * (len(body.fields) + extraction.cells_ahead))
    if body.stream:
        return Stream(_events(extraction, caller))
    is_json = body.format == "json"
    service.hold((CELL_BYTES if is_json else _SHEET_CELL_BYTES) * extraction.documents * len(body.fields))
    async with aclosing(extraction.rows()) as reading:
        rows = [_shown(row, caller, has_passages=is_json) async for row in reading]
    if body.format == "json":
        return ExtractedRows(rows)
    file = await asyncio.to_thread(spreadsheet, body.fields, rows, body.format)
    headers = {"Content-Disposition": f'attachment; filename="extract.{body.format}"'}
    return web.Response(body=file, content_type=MEDIA_TYPES[body.format], headers=headers)


async def _events(extraction: Extraction, caller: Caller) -> Events:
    yield "start", {"documents": extraction.documents}
    async with aclosing(extraction.rows()) as reading:
        async for row in reading:
            yield "row", vars(_shown(row, caller)) | {"done": extraction.done, "left_s": extraction.left_s}
    yield "done", {}


def _shown(row: Extracted, caller: Caller, has_passages: bool = True) -> Extracted:
    """A spreadsheet needs only the page of each cell's first source."""
    sources = {
        name: caller.shown(own if has_passages else (replace(each, text="") for each in own[:1]))
        for name, own in row.sources.items()
    }
    return replace(row, sources=sources)
