"""Asks a running ragserve server. It loads no model, opens no index and has no state, so any event loop may use it."""

import json
import logging
import sys
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from http import HTTPStatus
from typing import Any

import aiohttp
from pydantic import TypeAdapter

from ragserve.errors import GeneratorError, RagserveError, UsageError
from ragserve.records import Answer, Extracted, Progress, Source, Task

log = logging.getLogger(__name__)

_ANSWER, _SOURCES, _ROW = TypeAdapter(Answer), TypeAdapter(list[Source]), TypeAdapter(Extracted)
_CONNECT_TIMEOUT_S = 30
# An overloaded server with a streamed model can be silent for many minutes and still answer.
_SILENCE_TIMEOUT_S = 3600


class Client:
    """Each request has a connection of its own, so a replay of load never waits for a free one."""

    def __init__(self, url: str, api_key: str | None) -> None:
        url = (url if "://" in url else f"http://{url}").rstrip("/")
        self._url = url.removesuffix("/query").removesuffix("/v1").removesuffix("/mcp")
        self._headers = {"Accept": "application/json, text/event-stream"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key.strip()}"

    async def status(self) -> dict[str, Any]:
        """Call it first, so that a wrong address or key fails once and before any work."""
        async with self._request("/status", None, _CONNECT_TIMEOUT_S) as response:
            return dict(await response.json())

    async def ask(self, question: str, on_text: Callable[[str], None], **settings: Any) -> Answer:
        answer = None
        async with self._request("/query", {"question": question, "stream": True, **settings}) as response:
            # To the end, and not just to the answer, or the server would count this client as one that left.
            async for event, data in _events(response):
                if event == "text":
                    on_text(json.loads(data)["text"])
                elif event == "answer":
                    answer = _ANSWER.validate_json(data)
        if answer is None:
            raise GeneratorError("the stream ended without an answer")
        return answer

    async def search(self, question: str, **options: Any) -> list[Source]:
        async with self._request("/search", {"question": question, **options}) as response:
            if warning := response.headers.get("Ragserve-Warning"):
                log.warning("%s", warning)
            return _SOURCES.validate_json(await response.read())

    async def extract(self, progress: Progress, **body: Any) -> list[Extracted]:
        rows, documents = list[Extracted](), 0
        async with self._request("/extract", {**body, "stream": True}) as response:
            async for event, data in _events(response):
                if event == "start":
                    progress("Reading the documents", 0, documents := json.loads(data)["documents"])
                elif event == "row":
                    rows.append(_ROW.validate_python(row := json.loads(data)))
                    progress(Task("Reading the documents", row["name"], row["left_s"]), row["done"], documents)
                elif event == "done":
                    return rows
        raise GeneratorError("the stream ended before the last row; run it again, and it goes on from there")

    async def call_tool(self, name: str, arguments: Mapping[str, Any]) -> str:
        """Runs one of the server's MCP tools."""
        call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": name, "arguments": arguments}}
        async with self._request("/mcp", call) as response:
            result = (await response.json())["result"]
            text = str(result["content"][0]["text"])
        if result.get("isError"):
            raise UsageError(text)
        return text

    @asynccontextmanager
    async def _request(
        self, path: str, body: object, silence_s: float = _SILENCE_TIMEOUT_S
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """GET, or POST when there is a body."""
        url, method = self._url, "GET" if body is None else "POST"
        timeout = aiohttp.ClientTimeout(connect=_CONNECT_TIMEOUT_S, sock_read=silence_s)
        try:
            async with aiohttp.request(method, url + path, json=body, headers=self._headers, timeout=timeout) as reply:
                if reply.status == HTTPStatus.UNAUTHORIZED:
                    raise UsageError(f"{url} wants its key; give the right api_key")
                if not reply.ok:
                    refusal = f"HTTP {reply.status}: {_message(await reply.text(errors='replace'))}"
                    if path == "/status":
                        raise UsageError(f"{url}/status answered {refusal}; give a ragserve server's URL")
                    raise UsageError(refusal) if reply.status == HTTPStatus.BAD_REQUEST else GeneratorError(refusal)
                yield reply
        except (aiohttp.InvalidURL, aiohttp.NonHttpUrlClientError) as error:
            raise UsageError(f"cannot send to {url}; give a URL such as http://127.0.0.1:8000") from error
        except (aiohttp.ClientConnectorError, TimeoutError) as error:
            cause = str(error) or "timed out"
            raise RagserveError(f"cannot reach {url} ({cause}); start it with `ragserve serve`") from error
        except (ValueError, KeyError, TypeError, aiohttp.ContentTypeError) as error:
            raise GeneratorError(f"{url} does not answer as ragserve does; check the URL") from error
        except aiohttp.ClientError as error:
            raise GeneratorError(f"{url} broke off its reply ({type(error).__name__}); see its log") from error


async def _events(response: aiohttp.ClientResponse) -> AsyncIterator[tuple[str, str]]:
    """The name and data of each server-sent event. The server writes each one's data on a line, however long."""
    event = ""
    while line := await response.content.readline(max_line_length=sys.maxsize):
        field, _, value = line.decode().partition(":")
        if field == "event":
            event = value.strip()
        elif field == "data" and value.endswith("\n"):
            if event == "error":
                raise GeneratorError(_message(value))
            yield event, value


def _message(body: str) -> str:
    try:
        return str(json.loads(body)["error"]["message"])
    except (ValueError, KeyError, TypeError):
        return " ".join(body.split())[:200]
