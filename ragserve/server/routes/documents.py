"""GET /documents, and PUT and DELETE /documents/{name}. Each change has a thread, and the index orders them."""

import asyncio
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from hashlib import sha256
from pathlib import Path
from typing import IO, TypeVar

from aiohttp import web

from ragserve.documents import UnreadableError
from ragserve.errors import DiskFullError, NameTakenError, UsageError
from ragserve.index.sources import UPLOADS_FOLDER
from ragserve.ingest.uploads import check_name
from ragserve.ingest.walking import is_hidden
from ragserve.pipeline import RagPipeline
from ragserve.records import DocumentInfo, IngestReport, Scope
from ragserve.server.http import limits
from ragserve.server.http.errors import HttpError
from ragserve.server.http.keys import Caller, caller_of
from ragserve.server.http.wire import json_response, read_chunks

T = TypeVar("T")


@dataclass(frozen=True)
class Document(DocumentInfo):
    """`name` is what PUT and DELETE call an upload. It is null for a document ingested on the server itself."""

    name: str | None


@dataclass(frozen=True)
class Removal:
    removed: int


def _on_new_thread(change: Callable[[], T]) -> asyncio.Future[T]:
    """torch keeps about 4 MiB for each thread that has embedded, for as long as it lives. So none is kept."""
    thread = ThreadPoolExecutor(1, thread_name_prefix="ragserve-upload")
    future = thread.submit(change)
    thread.shutdown(wait=False)
    return asyncio.wrap_future(future)


class DocumentRoutes:
    def __init__(self, pipeline: RagPipeline) -> None:
        self._pipeline = pipeline
        self._folder = pipeline.settings.index.expanduser().resolve() / UPLOADS_FOLDER
        self._tags: dict[Scope, tuple[str, str]] = {}  # The index's version, and the ETag of the list in it.

    async def documents(self, request: web.Request) -> web.Response:
        """The documents in the index. With If-None-Match, 304 while the list is the same."""
        known = {tag.value for tag in request.if_none_match or ()}
        return await asyncio.to_thread(self._listing, caller_of(request), known)

    async def upload(self, request: web.Request) -> web.Response:
        """Store the body as a file of this name, and ingest it. With If-None-Match: *, 412 if the name is in use."""
        name, may_replace = self._name(request), request.headers.get("If-None-Match", "").strip() != "*"
        if hidden := next(filter(is_hidden, name.split("/")), None):
            raise HttpError(422, f"{hidden} is a program's own file or folder, and no document", code="hidden")
        if not may_replace:
            await asyncio.to_thread(self._refuse_namesake, name, caller_of(request).scope)
        try:
            self._folder.parent.mkdir(parents=True, exist_ok=True)
            # A file with no name, so that neither a lost client nor a crash leaves it behind.
            with tempfile.TemporaryFile(dir=self._folder.parent) as body:
                async for chunk in read_chunks(request, limits.UPLOAD_BYTES):
                    await asyncio.to_thread(body.write, chunk)
                await asyncio.to_thread(body.flush)
                return await self._store(name, body, may_replace, caller_of(request).scope)
        except ConnectionError:
            raise
        except OSError as error:
            raise HttpError(507, f"the upload could not be stored: {error.strerror}") from error

    async def remove(self, request: web.Request) -> web.Response:
        """Remove an upload from the index and from the disk."""
        name = self._name(request)
        if not await _on_new_thread(lambda: self._pipeline.remove_upload(name)):
            raise HttpError(404, f"there is no upload named {name!r}; `ragserve remove` drops other documents")
        return json_response(Removal(1))

    def _listing(self, caller: Caller, known: set[str]) -> web.Response:
        """The tag is the list's own digest, so it says nothing of changes outside the scope."""
        version, scope = self._pipeline.version(), caller.scope
        tagged_version, tag = self._tags.get(scope, (None, ""))
        if tagged_version != version or tag not in known:
            listed = map(self._described, self._pipeline.documents(scope=scope))
            response = json_response([replace(each, source=caller.shown_path(each.source)) for each in listed])
            tag = sha256((response.text or "").encode()).hexdigest()[:32]
            self._tags[scope] = (version, tag)
        if tag in known:
            response = web.Response(status=304)
        response.etag = tag
        return response

    async def _store(self, name: str, body: IO[bytes], may_replace: bool, scope: Scope) -> web.Response:
        left = threading.Event()

        def store() -> IngestReport:
            report = self._pipeline.upload(name, body, replace=may_replace, cancelled=left)
            if scope.is_everything:
                return report
            return replace(report, passages=sum(each.passages for each in self._pipeline.documents(scope=scope)))

        try:
            return json_response(await _on_new_thread(store))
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

    def _refuse_namesake(self, name: str, scope: Scope) -> None:
        """A file on the server counts if its path ends with the name, since both would then answer."""
        ends_alike = [d for d in self._pipeline.documents(scope=scope) if f"/{d.path}".endswith(f"/{name}")]
        namesakes = {self._described(document).name: document for document in ends_alike}
        if name in namesakes:
            raise HttpError(412, f"there is already an upload called {name}", param="name", code="upload_exists")
        if None in namesakes:
            message = f"the server already has {namesakes[None].path}, which an upload would not replace"
            raise HttpError(412, message, param="name", code="document_exists")

    def _described(self, document: DocumentInfo) -> Document:
        is_upload = document.source.startswith(str(self._folder)) and self._folder in Path(document.source).parents
        name = Path(document.source).relative_to(self._folder).as_posix() if is_upload else None
        return Document(**vars(document), name=name)

    def _name(self, request: web.Request) -> str:
        if self._pipeline.settings.read_only:
            raise HttpError(403, "this server is read_only; change documents with `ragserve ingest` on its machine")
        try:
            check_name(name := request.match_info["name"])
        except UsageError as error:
            raise HttpError(400, str(error), param="name") from None
        return name
