"""Asks a running ragserve server. It loads no model and opens no index. Any thread may call it."""

import asyncio
import json
import logging
import sys
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import Future
from contextlib import asynccontextmanager
from http import HTTPStatus
from typing import Any, Self

import aiohttp
from pydantic import TypeAdapter

from ragserve.errors import GeneratorError, RagserveError, UsageError
from ragserve.records import Answer, Extracted, Progress, Source, Task
from ragserve.threads import LoopThread

log = logging.getLogger(__name__)

_ANSWER, _SOURCES, _ROW = TypeAdapter(Answer), TypeAdapter(list[Source]), TypeAdapter(Extracted)
_CONNECT_TIMEOUT_S = 30
# An overloaded server with a streamed model can be silent for many minutes and still answer.
_SILENCE_TIMEOUT_S = 3600


class Client:
    """Entering it reaches the server, so that a wrong address or key fails once and before any work."""

    def __init__(self, url: str, api_key: str | None) -> None:
        url = (url if "://" in url else f"http://{url}").rstrip("/")
        self.url = url.removesuffix("/query").removesuffix("/v1").removesuffix("/mcp")
        self.headers = {"Authorization": f"Bearer {api_key.strip()}"} if api_key else {}

    def __enter__(self) -> Self:
        self._loop = LoopThread("the client")
        try:
            self._session = self._loop.run(self._connect())
        except BaseException:
            self._loop.close()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self._loop.run(self._session.close())
        self._loop.close()

    def submit(self, question: str, on_text: Callable[[str], None], settings: Mapping[str, Any]) -> Future[Answer]:
        return self._loop.submit(self._ask(question, on_text, settings))

    def ask(self, question: str, on_text: Callable[[str], None], settings: Mapping[str, Any]) -> Answer:
        return self._loop.run(self._ask(question, on_text, settings))

    def search(self, question: str, **options: Any) -> list[Source]:
        return self._loop.run(self._search({"question": question, **options}))

    def extract(self, body: Mapping[str, Any], progress: Progress) -> list[Extracted]:
        return self._loop.run(self._extract(body, progress))

    def gpu_energy_j(self) -> float | None:
        """What the server's GPU has used since it started. None if it cannot say, or does not say it to this key."""
        return self._loop.run(self._gpu_energy_j())

    async def _gpu_energy_j(self) -> float | None:
        try:
            async with asyncio.timeout(_CONNECT_TIMEOUT_S), self._session.get(f"{self.url}/status") as response:
                return float((await response.json())["counters"]["gpu_energy_j"])
        except (aiohttp.ClientError, TimeoutError, ValueError, KeyError, TypeError):
            return None

    async def call_tool(self, name: str, arguments: Mapping[str, Any]) -> str:
        """Runs one of the server's MCP tools. Any event loop may await it."""
        return await asyncio.wrap_future(self._loop.submit(self._call_tool({"name": name, "arguments": arguments})))

    async def _connect(self) -> aiohttp.ClientSession:
        url = self.url
        session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),  # With a cap, a replay of load would wait for answers.
            headers=self.headers | {"Accept": "application/json, text/event-stream"},
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT_S, sock_read=_SILENCE_TIMEOUT_S),
        )
        try:
            async with asyncio.timeout(_CONNECT_TIMEOUT_S), session.get(f"{url}/status") as response:
                if response.ok:
                    return session
                if response.status == HTTPStatus.UNAUTHORIZED:
                    problem: RagserveError = UsageError(f"{url} wants its key; give the right api_key")
                else:
                    problem = UsageError(
                        f"{url}/status answered {await _refusal(response)}; give a ragserve server's URL"
                    )
        except ValueError:
            problem = UsageError(f"cannot send to {url}; give a URL such as http://127.0.0.1:8000, and a one-line key")
        except (aiohttp.ClientError, TimeoutError) as error:
            problem = RagserveError(f"cannot reach {url} ({str(error) or 'timed out'}); start it with `ragserve serve`")
        await session.close()
        raise problem

    @asynccontextmanager
    async def _post(self, path: str, body: Mapping[str, Any]) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with self._session.post(self.url + path, json=body) as response:
                if not response.ok:
                    kind = UsageError if response.status == HTTPStatus.BAD_REQUEST else GeneratorError
                    raise kind(await _refusal(response))
                yield response
        except aiohttp.ClientError as error:
            raise GeneratorError(f"{self.url} broke off its reply ({type(error).__name__}); see its log") from error
        except (ValueError, KeyError) as error:
            raise GeneratorError(f"{self.url} does not answer as ragserve does; check the URL") from error

    async def _call_tool(self, call: Mapping[str, Any]) -> str:
        async with self._post("/mcp", {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": call}) as response:
            result = (await response.json())["result"]
            text = str(result["content"][0]["text"])
        if result.get("isError"):
            raise UsageError(text)
        return text

    async def _search(self, body: Mapping[str, Any]) -> list[Source]:
        async with self._post("/search", body) as response:
            if warning := response.headers.get("Ragserve-Warning"):
                log.warning("%s", warning)
            return _SOURCES.validate_json(await response.read())

    async def _extract(self, body: Mapping[str, Any], progress: Progress) -> list[Extracted]:
        rows, documents = list[Extracted](), 0
        async with self._post("/extract", {**body, "stream": True}) as response:
            async for event, data in _events(response.content):
                if event == "start":
                    progress("Reading the documents", 0, documents := json.loads(data)["documents"])
                elif event == "row":
                    rows.append(_ROW.validate_python(row := json.loads(data)))
                    progress(Task("Reading the documents", row["name"], row["left_s"]), row["done"], documents)
                elif event == "error":
                    raise GeneratorError(_message(data))
                elif event == "done":
                    return rows
        raise GeneratorError("the stream ended before the last row; run it again, and it goes on from there")

    async def _ask(self, question: str, on_text: Callable[[str], None], settings: Mapping[str, Any]) -> Answer:
        answer = None
        async with self._post("/query", {"question": question, "stream": True, **settings}) as response:
            # Reading to the end, and not just to the answer, leaves the connection fit for the next request.
            async for event, data in _events(response.content):
                if event == "text":
                    on_text(json.loads(data)["text"])
                elif event == "answer":
                    answer = _ANSWER.validate_json(data)
                elif event == "error":
                    raise GeneratorError(_message(data))
        if answer is None:
            raise GeneratorError("the stream ended without an answer")
        return answer


async def _events(stream: aiohttp.StreamReader) -> AsyncIterator[tuple[str, str]]:
    """The name and data of each server-sent event. The server writes each one's data on a line, however long."""
    event = ""
    while line := await stream.readline(max_line_length=sys.maxsize):
        field, _, value = line.decode().partition(":")
        if field == "event":
            event = value.strip()
        elif field == "data" and value.endswith("\n"):
            yield event, value


async def _refusal(response: aiohttp.ClientResponse) -> str:
    return f"HTTP {response.status}: {_message(await response.text(errors='replace'))}"


def _message(body: str) -> str:
    try:
        return str(json.loads(body)["error"]["message"])
    except (ValueError, KeyError, TypeError):
        return " ".join(body.split())[:200]
