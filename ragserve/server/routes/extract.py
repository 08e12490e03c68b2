"""POST /extract."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace
from typing import Literal

from aiohttp import web
from pydantic import BaseModel, ConfigDict
from pydantic import Field as Bounds

from ragserve.computing.export import MEDIA_TYPES, spreadsheet
from ragserve.computing.fields import MOST_FIELDS, Field
from ragserve.config import Globs
from ragserve.errors import RagserveError
from ragserve.pipeline import RagPipeline
from ragserve.pipeline.extraction import Extraction
from ragserve.records import Extracted
from ragserve.server.answers import HEARTBEAT_S
from ragserve.server.http.errors import HttpError, as_http_error
from ragserve.server.http.keys import Caller, Keyring, caller_of
from ragserve.server.http.wire import dropping_stalled_reader, json_response, read_json, sse
from ragserve.server.question_log import QuestionLog
from ragserve.units import KIB

CELL_BYTES = 16 * KIB  # With its passages, as objects and as JSON.
_SHEET_CELL_BYTES = 2 * KIB


class ExtractRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    fields: list[Field] = Bounds(min_length=1, max_length=MOST_FIELDS)
    where: Globs = None
    stream: bool = Bounds(False, description="Send the events start, a row for each document, and then done or error")
    format: Literal["json", "csv", "xlsx"] = "json"


@dataclass(frozen=True)
class ExtractedRows:
    rows: list[Extracted]


@dataclass(frozen=True)
class ExtractRoutes:
    pipeline: RagPipeline
    log: QuestionLog
    keyring: Keyring

    async def extract(self, request: web.Request) -> web.StreamResponse:
        """Read the same fields from each document."""
        body, caller = await read_json(request, ExtractRequest), caller_of(request)
        if body.stream and body.format != "json":
            raise HttpError(400, "stream: only JSON is streamed; leave out stream or format", param="stream")
        extraction = await self.pipeline.extraction(body.fields, body.where, scope=caller.scope)
        for field in body.fields:
            self.log.note(caller.name, field.question, "searched")
        caller.hold(CELL_BYTES * (len(body.fields) + extraction.cells_ahead))
        rows_for_the_key = self._while_admitted(request, extraction)
        if body.stream:
            return await _stream(request, extraction, rows_for_the_key)
        is_json = body.format == "json"
        caller.hold((CELL_BYTES if is_json else _SHEET_CELL_BYTES) * extraction.documents * len(body.fields))
        async with aclosing(rows_for_the_key) as reading:
            rows = [_shown(row, caller, has_passages=is_json) async for row in reading]
        if body.format == "json":
            return json_response(ExtractedRows(rows))
        file = await asyncio.to_thread(spreadsheet, body.fields, rows, body.format)
        headers = {"Content-Disposition": f'attachment; filename="extract.{body.format}"'}
        return web.Response(body=file, content_type=MEDIA_TYPES[body.format], headers=headers)

    async def _while_admitted(self, request: web.Request, extraction: Extraction) -> AsyncGenerator[Extracted]:
        """A run can take hours, and its key may be withdrawn meanwhile."""
        async with aclosing(extraction.rows()) as reading:
            async for row in reading:
                if self.keyring.caller(request.headers.get("Authorization", "")) is None:
                    raise HttpError(401, "this key has been withdrawn", code="invalid_api_key")
                yield row


async def _stream(request: web.Request, extraction: Extraction, rows: AsyncGenerator[Extracted]) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "X-Accel-Buffering": "no"})
    await response.prepare(request)

    async def send(event: str) -> None:
        async with dropping_stalled_reader(request):
            await response.write(event.encode())

    async def beat() -> None:
        with suppress(ConnectionResetError):
            while True:
                await asyncio.sleep(HEARTBEAT_S)
                await send(": waiting\n\n")

    beating = asyncio.create_task(beat())
    try:
        await send(sse({"documents": extraction.documents}, "start"))
        async with aclosing(rows) as reading:
            async for row in reading:
                progress = {"done": extraction.done, "left_s": extraction.left_s}
                await send(sse(vars(_shown(row, caller_of(request))) | progress, "row"))
        await send(sse({}, "done"))
    except (HttpError, RagserveError) as error:
        await send(sse(as_http_error(error, caller_of(request)).body, "error"))
    finally:
        beating.cancel()
    return response


def _shown(row: Extracted, caller: Caller, has_passages: bool = True) -> Extracted:
    """A spreadsheet needs only the page of each cell's first source."""
    sources = {
        name: caller.shown(own if has_passages else (replace(each, text="") for each in own[:1]))
        for name, own in row.sources.items()
    }
    return replace(row, sources=sources)
