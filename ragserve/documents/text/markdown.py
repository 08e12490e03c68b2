"""Markdown, rendered to HTML and read as a page is.

Emphasis, code marks and backslashes stay as they are written.
"""

import html
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.token import Token

from ragserve.documents.blocks import Block, Heading, Paragraph, SourceFile, Warn
from ragserve.documents.limits import CHUNK, MAX_DEPTH, check_depth
from ragserve.documents.text import webpage
from ragserve.documents.text.plain import decoded, pieces

WINDOW_CHARS = 2 * CHUNK
_FRONT_MATTER = re.compile(r"---[ \t]*\n((?:[\w\"'#-].*\n)(?:.*\n){0,100}?)---[ \t]*(?:\n|$)")
_FRONT_TITLE = re.compile(r"^title:[ \t]*(\S.*)\n", re.MULTILINE)
_PICTURE_DATA = re.compile(r"(data:[\w/+.-]{1,100};base64,)[A-Za-z0-9+/=]*")
_MORE_DATA = re.compile(r"^[A-Za-z0-9+/=]+")
_ANCHOR = re.compile(r" \{#[\w-]+\}$| \^[a-z0-9]{6,8}$", re.MULTILINE | re.IGNORECASE)  # Pandoc's and Obsidian's.
# Anything else between angle brackets is far more likely a placeholder or a type, as in List<T>, than markup.
_MARKUP = re.compile(
    r"\s*<(!--|/?(a|b|br|center|code|del|details|div|d[ldt]|em|fig\w+|font|h[1-6r]|i|img|input|ins|kbd|li|mark|"
    r"[ou]l|p|picture|pre|s|script(?=[^>]*>.*</script>)|section|small|source|span|strike|strong|"
    r"style(?=[^>]*>.*</style>)|su[bp]|summary|table|t[dhr]|tbody|thead|u)[\s/>])",
    re.IGNORECASE | re.DOTALL,
)


def read(source: SourceFile) -> Iterator[Block]:
    chunks = _without_pictures(pieces(decoded(source)))
    start = next(chunks, "")
    if front := _FRONT_MATTER.match(start):
        if title := _FRONT_TITLE.search(front[1]):
            yield Heading(title[1].strip("\"' "), 0)
        yield Paragraph(_FRONT_TITLE.sub("", front[1], count=1))
        start = start[front.end() :]
    yield from parse(chain([start], chunks), source.warn)


def parse(chunks: Iterable[str], warn: Warn) -> Iterator[Block]:
    return webpage.parse(_rendered(chunks), warn, all_links=True)


def _without_pictures(chunks: Iterator[str]) -> Iterator[str]:
    """Editors export pictures as base64, on lines so long that they arrive in several chunks."""
    in_data = False
    for chunk in chunks:
        if text := _MORE_DATA.sub("", chunk) if in_data else chunk:
            text = _PICTURE_DATA.sub(r"\1", text)
            in_data = text.endswith(";base64,")
            yield text


def _rendered(chunks: Iterable[str]) -> Iterator[str]:
    """The parser takes a whole text, so a long one is given to it a window at a time, cut between blocks."""
    state: dict[str, Any] = {}
    window = ""
    for chunk in chunks:
        window += chunk.replace("\0", "")
        if len(window) > WINDOW_CHARS:
            state["is_long"] = True
            done, window = _cut(window, state)
            yield _render(done, state)
    yield _render(_PARSER.parse(window, state), state)


def _cut(window: str, state: dict[str, Any]) -> tuple[list[Token], str]:
    """The tokens that are final, and the text to parse again with what follows."""
    tokens, lines = _PARSER.parse(window, state), window.split("\n")
    starts = [(index, token.map[0]) for index, token in enumerate(tokens) if token.level == 0 and token.map]
    if not starts:
        return [], ""
    index, line = starts[-1]
    if index and len(rest := "\n".join(lines[line:])) < WINDOW_CHARS:
        return tokens[:index], rest
    # One block fills the window. Its opening lines start it again, unless it has ended.
    opening = {"fence": 1, "table_open": 2}.get(tokens[index].type, 0)
    has_ended = tokens[index].type == "fence" and tokens[index].content.count("\n") < len(lines) - line - 2
    return tokens, "" if has_ended else "".join(f"{text}\n" for text in lines[line : line + opening])


def _render(tokens: Sequence[Token], state: dict[str, Any]) -> str:
    check_depth(max((token.level for token in tokens), default=0) + 2)
    return str(_PARSER.renderer.render(list(_uncommented(tokens, state)), _PARSER.options, state))


def _uncommented(tokens: Sequence[Token], state: dict[str, Any]) -> Iterator[Token]:
    """Obsidian hides what stands between two lines of `%%`. Its drawings keep their data there."""
    for token in tokens:
        is_hidden = state.get("in_comment", False)
        if token.type == "inline" and (marks := token.content.split("\n").count("%%")):
            state["in_comment"] = is_hidden != bool(marks % 2)
            outside = re.split(r"(?m)^%%$", token.content)[is_hidden::2]
            yield from _PARSER.parseInline("".join(outside), state)
        elif not is_hidden or token.nesting:
            yield token


def _text(_: object, tokens: Sequence[Token], index: int, *rest: object) -> str:
    ends_line = index + 1 == len(tokens) or tokens[index + 1].type == "softbreak"
    return html.escape(_ANCHOR.sub("", tokens[index].content) if ends_line else tokens[index].content)


def _code(_: object, tokens: Sequence[Token], index: int, *rest: object) -> str:
    token = tokens[index]
    written = html.escape(f"{token.markup}{token.info}{chr(10) * (token.type == 'fence')}{token.content}{token.markup}")
    return f"<pre>{written}</pre>" if token.block else written


def _markup(_: object, tokens: Sequence[Token], index: int, *rest: object) -> str:
    token = tokens[index]
    if _MARKUP.match(token.content):
        return token.content
    return f"<pre>{html.escape(token.content)}</pre>" if token.block else html.escape(token.content)


def _definition(_: object, tokens: Sequence[Token], index: int, options: object, state: dict[str, Any]) -> str:
    """A link in an earlier window could not be given this address."""
    label, address = tokens[index].meta["label"], tokens[index].meta["url"]
    return f"<p>{html.escape(f'[{label}]: {address}')}</p>" if state.get("is_long") else ""


_PARSER = MarkdownIt("commonmark", {"breaks": True, "maxNesting": MAX_DEPTH, "inline_definitions": True})
_PARSER.enable(["table", "strikethrough"]).disable(["emphasis", "escape"])
_PARSER.normalizeLink = lambda url: url  # type: ignore[method-assign]
_PARSER.add_render_rule("text", _text)
_PARSER.add_render_rule("definition", _definition)
for _name in ("fence", "code_inline"):
    _PARSER.add_render_rule(_name, _code)
for _name in ("html_block", "html_inline"):
    _PARSER.add_render_rule(_name, _markup)
