"""Requests to another server, with every failure put in words that name its cure."""

import json
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import aiohttp

from ragserve.errors import GeneratorError, UsageError

CONNECT_S = 10.0


@dataclass(frozen=True)
class Endpoint:
    url: str
    key: str | None

    def __str__(self) -> str:
        return re.sub(r"//[^/]*@", "//", self.url)

    @asynccontextmanager
    async def request(self, path: str, body: object, silence_s: float) -> AsyncIterator[aiohttp.ClientResponse]:
        """GET, or POST when there is a body. Leaving closes the connection, which tells the server to stop."""
        try:
            async with aiohttp.request(
                "GET" if body is None else "POST",
                self.url + path,
                json=body,
                headers={"Authorization": f"Bearer {self.key}"} if self.key else None,
                timeout=aiohttp.ClientTimeout(connect=CONNECT_S, sock_read=silence_s),
                allow_redirects=False,
            ) as response:
                if response.status != 200:
                    raise self._refusal(response.status, await response.content.read(4096))
                yield response
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, aiohttp.InvalidURL) as error:
            raise GeneratorError(f"cannot reach {self}; check generator_url, and that its server runs") from error
        except TimeoutError as error:
            raise GeneratorError(f"{self} sent nothing for {silence_s:g} s; it may be overloaded") from error
        except aiohttp.ClientError as error:
            raise GeneratorError(f"{self} broke off its reply ({type(error).__name__}); see its log") from error
        except (ValueError, LookupError, TypeError, AttributeError, aiohttp.http.HttpProcessingError) as error:
            raise GeneratorError(f"{self} does not follow OpenAI's protocol; check generator_url") from error

    def _refusal(self, status: int, body: bytes) -> Exception:
        if status in (401, 403):  # The server's own words may quote the key.
            return GeneratorError(f"{self} refused access (HTTP {status}); check generator_key")
        try:
            reason = error_message(json.loads(body))
        except ValueError:
            reason = "no reason given"
        if status in (400, 413, 422):
            return UsageError(f"{self} refused the request: {reason}")
        hint = "; generator_url usually ends in /v1" if status == 404 else ""
        return GeneratorError(f"{self} answered HTTP {status}: {reason}{hint}")


def error_message(body: Any) -> str:
    """The words in `{"error": {"message": ...}}`, or in one of its flatter forms."""
    for key in ("error", "message", "detail"):
        if isinstance(body, dict) and key in body:
            body = body[key]
    return str(body)[:500]
