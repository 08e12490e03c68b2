"""The web page's files, the two things that it has the server work out, and the headers that fence a browser in."""

import asyncio
from functools import lru_cache
from hashlib import pbkdf2_hmac
from importlib.resources import files
from typing import Any

from aiohttp import web
from markdown_it import MarkdownIt
from pydantic import BaseModel

from ragserve.server.http import limits
from ragserve.server.http.wire import HttpError
from ragserve.server.routes.query import Text
from ragserve.server.service import Service

_FOLDER = files("ragserve.server") / "web"
_TYPES = {"css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}

FILES = {"/": ("index.html", "text/html")} | {
    f"/web/{file.name}": (file.name, _TYPES[suffix])
    for file in _FOLDER.iterdir()
    if (suffix := file.name.rpartition(".")[2]) in _TYPES
}

_HEADERS = {
    # With Trusted Types required and no policy defined, assigning any string as markup throws.
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}

# Links, pictures and HTML stay text, since a document could have put them in the model's mouth.
_MARKDOWN = MarkdownIt("js-default", {"maxNesting": 20}).disable(["link", "image", "autolink", "reference", "entity"])
_CHAR_BYTES, _SIGN_BYTES = 32, 2048  # While it is parsed. A sign, such as | or *, can make several tokens.


class Markdown(BaseModel):
    text: Text


async def send_file(request: web.Request) -> web.Response:
    name, content_type = FILES[request.path]
    body = (_FOLDER / name).read_bytes()
    return web.Response(body=body, content_type=content_type, charset="utf-8")


async def session(service: Service, request: web.Request) -> dict[str, Any]:
    """The secret with which the browser locks this key's chats. Only a key in force gets it, and nothing stores it."""
    name = service.caller.name
    key = request.headers["Authorization"].partition(" ")[2].strip() if name else ""
    return {"name": name, "secret": await asyncio.to_thread(_secret_of, key)}


async def markdown(service: Service, body: Markdown) -> list[Any]:
    """An answer's Markdown as a tree of strings and [tag, properties, *children]."""
    text = body.text.replace("\r\n", "\n").replace("\r", "\n")
    cells = text.count("\n") * max(line.count("|") for line in text.split("\n"))  # Short rows are filled up.
    service.hold(len(text) * _CHAR_BYTES + (cells + sum(map(text.count, "\n*_`~>-+#.)\\"))) * _SIGN_BYTES)
    return await asyncio.to_thread(_tree, text)


async def add_protective_headers(request: web.Request, response: web.StreamResponse) -> None:
    for name, value in _HEADERS.items():
        response.headers.setdefault(name, value)


@lru_cache(256)
def _secret_of(key: str) -> list[int]:
    """Slow, so that the chats left in a browser are no quick test of guesses at a key that a person made up."""
    return list(pbkdf2_hmac("sha512", key.encode(errors="surrogateescape"), b"ragserve chats", 210_000 if key else 1))


def _tree(text: str) -> list[Any]:
    open_nodes: list[list[Any]] = [[]]
    for token in (each for block in _MARKDOWN.parse(text) for each in block.children or [block]):
        if len(open_nodes) > limits.JSON_DEPTH:
            raise HttpError(400, "text: it nests too deeply; show it as it is", param="text")
        if token.nesting < 0:
            open_nodes.pop()
        elif token.tag in ("", "br"):
            open_nodes[-1].append("\n" if token.tag else token.content)
        elif token.tag == "code":
            open_nodes[-1].append(["pre" if token.block else "code", {}, token.content.removesuffix("\n")])
        else:
            open_nodes[-1].append(
                node := [token.tag, {"start": token.attrs["start"]} if "start" in token.attrs else {}]
            )
            open_nodes += [node] * token.nesting
    return open_nodes[0]
