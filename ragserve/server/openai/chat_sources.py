"""An answer's sources and warnings as Markdown, for clients that show nothing but a reply's text."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import PurePath
from urllib.parse import quote

from aiohttp import web

from ragserve.config import Settings
from ragserve.records import Answer, Message, Source

_MOST_LISTED = 20
_MARKUP = re.compile(r"[\\`*<>&~$|]|(?<![^\W_])_|_(?![^\W_])")
_BRACKETS = {ord("["): "&#91;", ord("]"): "&#93;"}  # Front ends take a backslash and a bracket for mathematics.


def link_to(source: Source, request: web.Request, settings: Settings) -> str:
    """A browser sends no key with a link, so where one is needed the link leads to the page, which asks for it."""
    scheme = "https" if request.headers.get("X-Forwarded-Proto") == "https" else request.scheme
    base = (settings.public_url or f"{scheme}://{quote(request.host, safe=':[]')}").rstrip("/")
    document = quote(source.document, safe="")
    if settings.needs_key:
        return f"{base}/#document={document}{f'&page={source.page}' if source.page else ''}"
    return f"{base}/documents/{document}{f'#page={source.page}' if source.page else ''}"


def ending_of(answer: Answer, link: Callable[[Source], str] | None) -> str:
    """The warnings. With `link`, then a line for each page of a document, with the numbers that the model saw."""
    numbers: dict[str, list[str]] = {}
    for number, source in enumerate(answer.sources, 1):
        if link:
            page = f", page {source.page}" if source.page else ""
            place = f"[{_as_text(source.name or PurePath(source.source).name)}{page}]({link(source)})"
            numbers.setdefault(place, []).append(str(number))
    lines = [f"\n- {place} ({', '.join(own)})" for place, own in numbers.items()]
    if len(lines) > _MOST_LISTED:
        lines[_MOST_LISTED:] = [f"\n- and {len(lines) - _MOST_LISTED} more"]
    notes = "".join(f"\n\nNote: {_as_text(warning)}" for warning in answer.warnings)
    ending = notes + ("".join(["\n\nSources:\n", *lines]) if lines else "")
    is_in_code = len(re.findall(r"(?m)^ {0,3}```", answer.text)) % 2  # The answer was cut off there.
    return f"\n```{ending}" if ending and is_in_code else ending


def without_ending(turn: Message) -> Message:
    """A model that reads such endings in its earlier answers soon writes its own."""
    if turn.role != "assistant":
        return turn
    blocks = turn.content.rstrip().split("\n\n")
    if blocks[-2:-1] == ["Sources:"]:
        del blocks[-2:]
    while len(blocks) > 1 and blocks[-1].startswith("Note: "):
        blocks.pop()
    return replace(turn, content="\n\n".join(blocks))


def _as_text(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", " ".join(text.split())).translate(_BRACKETS)
