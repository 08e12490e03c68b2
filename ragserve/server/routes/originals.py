"""GET /documents/{name}: the file behind a document, sent so that it can run nothing on the page's origin."""

import asyncio
import codecs
import os
from pathlib import PurePath
from urllib.parse import quote

from aiohttp import web

from ragserve.server.http.errors import HttpError
from ragserve.server.http.wire import dropping_stalled_reader
from ragserve.server.service import Service

_CHUNK_BYTES = 64 * 1024
_SHOWN = {
    ".pdf": "application/pdf",
    ".png": "image/png",
    ".jpg": "image/jpeg",
    ".jpeg": "image/jpeg",
    ".html": "text/html",
    ".htm": "text/html",
}
_FOR_ANOTHER_PROGRAM = (".eml", ".mbox", ".rtf", ".csv", ".tsv")
# A sandboxed file has an origin of its own, runs no script and fetches nothing. Browsers show no PDF in a sandbox.
_SANDBOX = "sandbox; default-src 'none'; style-src 'unsafe-inline'; img-src data:; frame-ancestors 'none'"
_FOR_PDF = "script-src 'none'; frame-ancestors 'none'"


async def original(service: Service, request: web.Request, name: str) -> web.StreamResponse:
    """The file of a document, by its id, an upload's name, its path or its source."""
    service.hold(3 * _CHUNK_BYTES)  # One being read, and two in the socket's buffer.
    found = await asyncio.to_thread(service.pipeline.original, name, scope=service.caller.scope)
    if found is None:
        raise HttpError(404, "there is no such document; GET /documents lists them", code="no_document")
    file = await asyncio.to_thread(found.open)
    if file is None:
        raise HttpError(404, "this document's file has been moved or deleted since it was ingested", code="no_file")
    with file:
        left_bytes = os.fstat(file.fileno()).st_size
        chunk = await asyncio.to_thread(file.read, min(left_bytes, _CHUNK_BYTES))
        response = web.StreamResponse(headers=_headers(PurePath(found.source), chunk))
        response.content_length = left_bytes
        await response.prepare(request)
        while chunk and request.method != "HEAD":
            async with dropping_stalled_reader(request):
                await response.write(chunk)
            left_bytes -= len(chunk)
            chunk = await asyncio.to_thread(file.read, min(left_bytes, _CHUNK_BYTES))
    if left_bytes:  # The file was cut short meanwhile, and only closing tells the client so.
        response.force_close()
    return response


def _headers(path: PurePath, opening: bytes) -> dict[str, str]:
    suffix = path.suffix.lower()
    is_text = b"\0" not in opening and suffix not in _FOR_ANOTHER_PROGRAM
    media_type = _SHOWN.get(suffix) or ("text/plain" if is_text else None)
    charset = "; charset=utf-8" if media_type and media_type.startswith("text/") and _is_utf8(opening) else ""
    return {
        "Content-Type": (media_type or "application/octet-stream") + charset,
        "Content-Disposition": f"{'inline' if media_type else 'attachment'}; filename*=UTF-8''{quote(path.name, '')}",
        "Content-Security-Policy": _FOR_PDF if suffix == ".pdf" else _SANDBOX,
    }


def _is_utf8(opening: bytes) -> bool:
    try:
        codecs.getincrementaldecoder("utf-8")().decode(opening)
    except UnicodeDecodeError:
        return False
    return True
