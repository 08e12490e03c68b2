"""The routes under /documents: the list, uploads and removals, and each document's own file."""

import asyncio
import codecs
import mimetypes
import os
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from hashlib import sha256
from pathlib import Path, PurePath
from typing import IO, TypeVar
from urllib.parse import quote

from aiohttp import web

from ragserve.documents.limits import UnreadableError
from ragserve.errors import DiskFullError, NameTakenError, UsageError
from ragserve.index.sources import UPLOADS_FOLDER
from ragserve.ingest.uploads import check_name
from ragserve.ingest.walking import is_hidden
from ragserve.records import DocumentInfo, IngestReport
from ragserve.server.http import limits
from ragserve.server.http.wire import HttpError, json_response, read_chunks
from ragserve.server.service import Service

T = TypeVar("T")

_CHUNK_BYTES = 64 * 1024
_SHOWN = {suffix: mimetypes.types_map[suffix] for suffix in (".pdf", ".png", ".jpg", ".jpeg", ".html", ".htm")}
_FOR_ANOTHER_PROGRAM = (".eml", ".mbox", ".rtf", ".csv", ".tsv")
# A sandboxed file has an origin of its own, runs no script and fetches nothing. Browsers show no PDF in a sandbox.
_SANDBOX = "sandbox; default-src 'none'; style-src 'unsafe-inline'; img-src data:; frame-ancestors 'none'"
_FOR_PDF = "script-src 'none'; frame-ancestors 'none'"


@dataclass(frozen=True)
class Document(DocumentInfo):
    """`name` is what PUT and DELETE call an upload. It is null for a document ingested on the server itself."""

    name: str | None


def _on_new_thread(change: Callable[[], T]) -> asyncio.Future[T]:
    """The index orders changes. No thread is kept, since torch holds about 4 MiB for each one that has embedded."""
    thread = ThreadPoolExecutor(1, thread_name_prefix="ragserve-upload")
    future = thread.submit(change)
    thread.shutdown(wait=False)
    return asyncio.wrap_future(future)


async def documents(service: Service, request: web.Request) -> web.Response:
    """The documents in the index. With If-None-Match, 304 while the list is the same."""
    return await asyncio.to_thread(_listing, service, {tag.value for tag in request.if_none_match or ()})


async def upload(service: Service, request: web.Request, name: str) -> IngestReport:
    """Store the body as a file of this name, and ingest it. With If-None-Match: *, 412 if the name is in use."""
    _require_writable(service, name)
    if hidden := next(filter(is_hidden, name.split("/")), None):
        raise HttpError(422, f"{hidden} is a program's own file or folder, and no document", code="hidden")
    if not (may_replace := request.headers.get("If-None-Match", "").strip() != "*"):
        await asyncio.to_thread(_refuse_namesake, service, name)
    try:
        (index := service.pipeline.settings.index).mkdir(parents=True, exist_ok=True)
        # A file with no name, so that neither a lost client nor a crash leaves it behind.
        with tempfile.TemporaryFile(dir=index) as file:
            async for chunk in read_chunks(request, limits.UPLOAD_BYTES):
                await asyncio.to_thread(file.write, chunk)
            await asyncio.to_thread(file.flush)
            return await _store(service, name, file, may_replace)
    except ConnectionError:
        raise
    except OSError as error:
        raise HttpError(507, f"the upload could not be stored: {error.strerror}") from error


async def remove(service: Service, name: str) -> dict[str, int]:
    """Remove an upload from the index and from the disk."""
    _require_writable(service, name)
    if not await _on_new_thread(lambda: service.pipeline.remove_upload(name)):
        raise HttpError(404, f"there is no upload named {name!r}; `ragserve remove` drops other documents")
    return {"removed": 1}


def _listed(service: Service, ending: str = "") -> list[Document]:
    """The caller's documents whose paths have this ending."""
    uploads, listed = service.pipeline.settings.index.resolve() / UPLOADS_FOLDER, []
    for each in service.pipeline.documents(scope=service.caller.scope):
        if f"/{each.path}".endswith(ending):
            is_upload = each.source.startswith(str(uploads)) and uploads in Path(each.source).parents
            name = Path(each.source).relative_to(uploads).as_posix() if is_upload else None
            listed.append(Document(**vars(replace(each, source=service.caller.shown_path(each.source))), name=name))
    return listed


def _listing(service: Service, known: set[str]) -> web.Response:
    """The tag is the list's own digest, so it says nothing of changes outside the scope."""
    version, scope = service.pipeline.version(), service.caller.scope
    tagged_version, tag = service.listing_tags.get(scope, (None, ""))
    if tagged_version != version or tag not in known:
        response = json_response(_listed(service))
        tag = sha256((response.text or "").encode()).hexdigest()[:32]
        service.listing_tags[scope] = (version, tag)
    if tag in known:
        response = web.Response(status=304)
    response.etag = tag
    return response


async def _store(service: Service, name: str, file: IO[bytes], may_replace: bool) -> IngestReport:
    pipeline, scope, left = service.pipeline, service.caller.scope, threading.Event()

    def store() -> IngestReport:
        report = pipeline.upload(name, file, replace=may_replace, cancelled=left)
        if scope.is_everything:
            return report
        return replace(report, passages=sum(each.passages for each in pipeline.documents(scope=scope)))

    try:
        return await _on_new_thread(store)
    except UnreadableError as error:
        status = 500 if error.cause == "internal error" else 422
        raise HttpError(status, f"{name} cannot be read: {error}", code=error.cause.replace(" ", "_")) from error
    except NameTakenError as error:
        code = "upload_exists" if error.is_replaceable else "name_taken"
        raise HttpError(412 if error.is_replaceable else 409, str(error), param="name", code=code) from error
    except DiskFullError as error:
        raise HttpError(507, "the upload could not be stored: the server's disk is full") from error
    finally:
        left.set()  # A client that leaves cancels this handler.


def _refuse_namesake(service: Service, name: str) -> None:
    """A file on the server counts if its path ends with the name, since both would then answer."""
    namesakes = {each.name: each for each in _listed(service, f"/{name}")}
    if name in namesakes:
        raise HttpError(412, f"there is already an upload called {name}", param="name", code="upload_exists")
    if None in namesakes:
        message = f"the server already has {namesakes[None].path}, which an upload would not replace"
        raise HttpError(412, message, param="name", code="document_exists")


def _require_writable(service: Service, name: str) -> None:
    """It goes by the name alone, so a refusal does not tell whether there is such a file."""
    if not service.caller.may_write:
        message = "this key may only read; it needs --write, or `write = true` in the settings"
        raise HttpError(403, message, code="read_only_key")
    if not service.caller.owns_upload(name):
        folders = " or ".join(f"{folder}/" for folder in service.caller.upload_folders or ())
        cure = f"begin the name with {folders}" if folders else "it has no folder for uploads"
        raise HttpError(403, f"name: that is outside this key's folders; {cure}", param="name", code="outside_folders")
    if service.pipeline.settings.read_only:
        raise HttpError(403, "this server is read_only; change documents with `ragserve ingest` on its machine")
    try:
        check_name(name)
    except UsageError as error:
        raise HttpError(400, str(error), param="name") from None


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
            await response.write(chunk)
            left_bytes -= len(chunk)
            chunk = await asyncio.to_thread(file.read, min(left_bytes, _CHUNK_BYTES))
    if left_bytes:  # The file was cut short meanwhile, and only closing tells the client so.
        response.force_close()
    return response


def _headers(path: PurePath, opening: bytes) -> dict[str, str]:
    """With these a file can run nothing on the page's origin."""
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
