"""Turns HTML into blocks as a reader of the page sees it, with its closed panels opened. No tree is built."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from lxml import etree

from ragserve.documents.blocks import Block, Kind
from ragserve.documents.limits import MAX_HTML_DEPTH, MAX_HTML_TAG_CHARS, MAX_PIECE_CHARS, check_depth, check_size
from ragserve.documents.markup import marks
from ragserve.documents.markup.equations import Equation
from ragserve.documents.markup.flow import Flow
from ragserve.documents.markup.numbering import BULLET, numeral
from ragserve.documents.source import SourceFile
from ragserve.documents.text import css
from ragserve.documents.text.decoding import decoded, pieces
from ragserve.documents.visibility import BLACK, WHITE, Colour, is_lost, parse_colour

Attributes = Mapping[str, str]

_MAX_SPAN = 1000
_NOT_SHOWN = {"datalist", "iframe", "nav", "rp", "rt", "script", "style", "svg", "template", "xml"}
_STRUCK = {"s", "strike", "del"}
_HEADINGS = {"title": 0} | {f"h{level}": level for level in range(1, 7)}
_PARAGRAPHS = {
    *("address", "article", "aside", "blockquote", "body", "button", "caption", "center", "dd", "details", "div"),
    *("dl", "dt", "fieldset", "figcaption", "figure", "footer", "form", "header", "hr", "legend", "li", "main"),
    *("ol", "p", "pre", "section", "summary", "ul"),
}
_SCRIPTS: dict[str, marks.Script] = {"sup": "super", "super": "super", "sub": "sub"}
_NUMERALS = {"lower-alpha": "a", "upper-alpha": "A", "lower-roman": "i", "upper-roman": "I", "none": ""}
_NUMERALS |= {"lower-latin": "a", "upper-latin": "A", "a": "a", "A": "A", "i": "i", "I": "I"}
_FONT_SIZES = {"4": "large", "5": "x-large", "6": "xx-large", "7": "xx-large", "+1": "large", "+2": "x-large"}
_GAPS = ("", " ", "\n")
_SPACES = re.compile(r"[ \t\n\f]+")
_PANEL_NAME = re.compile(r"accordion|collaps|answer|faq|spoiler|(?<![a-z])(tab(?!l)|pane|slide)")
_TARGETS = ("aria-controls", "data-target", "data-bs-target", "data-tab", "onclick")
# A link to another page of the same site is navigation, and there may be one on every other word.
_WORTH_SHOWING = re.compile(
    r"(https?|ftp|mailto|tel|file):|//|[^:?#]*\.(pdf|docx?|xlsx?|pptx?|od[tsp]|csv|zip)\b", re.I
)
_VALUELESS_INPUTS = {"hidden", "password", "submit", "reset", "button", "image", "file", "search"}


def read(source: SourceFile) -> Iterator[Block]:
    return parse(pieces(decoded(source)))


def parse(chunks: Iterable[str], all_links: bool = False) -> Iterator[Block]:
    page = _PageParser(all_links)
    parser = etree.HTMLParser(target=page, encoding="utf-8", huge_tree=True)  # type: ignore[arg-type]
    parser.feed(b" ")  # An empty page is no error.
    for chunk in chunks:
        page.unparsed_chars += len(chunk)
        parser.feed(chunk.replace("\0", "").encode(errors="replace"))
        check_size("one HTML tag or comment", page.unparsed_chars, MAX_HTML_TAG_CHARS)
        yield from page.flow.drain()
    parser.close()
    if any(error.type_name == "ERR_NO_MEMORY" for error in parser.feed_error_log):
        raise MemoryError  # libxml2 only stops, as if the page had ended.
    yield from page.flow.drain()


@dataclass
class _List:
    style: str | None
    number: int = 1
    step: int = 1


class _Inherited(NamedTuple):
    """What an element passes on to those inside it."""

    is_hidden: bool = False
    is_struck: bool = False
    size: float = 12
    is_bold: bool = False
    ink: Colour = BLACK
    paper: Colour = WHITE
    quotes: int = 0
    gap: str = ""
    """What sets this element apart from its neighbours: nothing, a space or a line break."""
    has_boxes: bool = False
    """It lays out its children as boxes."""
    in_heading: bool = False
    script: marks.Script = None
    kind: Kind = "prose"
    numbers: _List | None = None


class _PageParser:
    """lxml's parser target. The parser supplies the end tags that the page leaves out."""

    def __init__(self, all_links: bool) -> None:
        self.flow = Flow()
        self.unparsed_chars = 0
        self._all_links = all_links
        self._open: list[tuple[str, Attributes, _Inherited]] = [("", {}, _Inherited())]
        self._styles = css.StyleSheet()
        self._path: list[set[str]] = []
        self._sheet = self._gap = ""
        self._controlled: set[str] = set()
        self._equation: Equation | None = None
        self._after_space, self._after_control, self._only_names = True, False, True

    def start(self, tag: str, attributes: Attributes) -> None:
        self.unparsed_chars = 0
        check_depth(len(self._open), MAX_HTML_DEPTH)
        attributes = dict(attributes)  # lxml's mapping for an element with none is slow.
        self._path.append(css.names(tag, attributes))
        self._styles.has_unread_fills |= tag == "link" and "stylesheet" in attributes.get("rel", "").lower()
        style = self._styles.of(self._path, attributes)
        context = self._context(tag, attributes, style)
        self._open.append((tag, attributes, context))
        self._note_targets(attributes)
        if self._equation:
            self._equation.feed(("start", tag, attributes))
        elif not context.is_hidden:
            self._start_shown(tag, attributes, context)
        elif tag == "li" and context.numbers and _is_struck(tag, style):
            context.numbers.number += context.numbers.step

    def end(self, tag: str) -> None:
        tag, attributes, context = self._open.pop()
        self._path.pop()
        if tag == "style":
            self._styles.add_sheet(self._sheet)
            self._sheet = ""
        elif self._equation:
            if (written := self._equation.feed(("end", tag, {}))) is not None:
                self._equation = None
                self._write_apart(written)
        elif not context.is_hidden:
            self._end_shown(tag, attributes)
            self._gap = max(self._gap, context.gap, key=_GAPS.index)
            self._after_control |= tag in ("button", "summary", "dt") or "onclick" in attributes

    def data(self, text: str) -> None:
        self.unparsed_chars = 0
        tag, _, context = self._open[-1]
        if tag == "style":
            self._sheet += text[: MAX_PIECE_CHARS - len(self._sheet)]
        elif self._equation:
            self._equation.feed(("text", text, {}))
        elif not (context.is_hidden or context.is_struck or not context.size or self._is_lost(context)):
            if text.strip():
                if self._gap and not self._after_space:
                    self.flow.write(self._gap)
                    self._after_space = True
                self._gap = ""
            if context.kind != "code":
                text = _SPACES.sub(" ", text).removeprefix(" " if self._after_space else "")
            if text:
                self.flow.mark_kind(context.kind)
                self.flow.mark_quotes(context.quotes)
                self.flow.write(text, context.script, context.size, context.is_bold)
                self._after_space = text.endswith(" ")
            if text.strip():
                self._after_control = text.rstrip().endswith(("?", "？"))

    def comment(self, text: str) -> None:
        self.unparsed_chars = 0

    def close(self) -> None:
        self.flow.table_edge()

    def _context(self, tag: str, attributes: Attributes, style: Attributes) -> _Inherited:
        context = self._open[-1][2]
        if context.is_hidden:
            return context
        context = _with_looks(context, tag, attributes, style)
        if tag in ("html", "body"):  # These are hidden only until a script has run.
            return context
        is_closed = attributes.get("hidden", "until-found") != "until-found" or css.is_invisible(style)
        if (
            tag in _NOT_SHOWN
            or (_is_struck(tag, style) and tag != "td")
            or attributes.get("role") in ("navigation", "search")
            or (is_closed and not self._is_panel(tag, attributes))
            or (tag == "option" and "selected" not in attributes)
        ):
            return context._replace(is_hidden=True)
        if _is_struck(tag, style):  # A struck cell keeps its place.
            context = context._replace(is_struck=True)
        if script := _SCRIPTS.get(tag) or _SCRIPTS.get(style.get("vertical-align", "")):
            context = context._replace(script=script)
        if tag in _HEADINGS:
            return context._replace(in_heading=True)
        if tag in ("ol", "ul"):
            return context._replace(numbers=_new_list(tag, attributes, style))
        return context._replace(kind="item" if tag == "li" else "code") if tag in ("li", "pre") else context

    def _is_lost(self, context: _Inherited) -> bool:
        return not self._styles.has_unread_fills and is_lost(context.ink, context.paper)

    def _is_panel(self, tag: str, attributes: Attributes) -> bool:
        """Whether a hidden element is one that the reader can open: a tab, or the answer under a question."""
        names = f"{attributes.get('class', '')} {attributes.get('id', '')}".lower()
        return (
            attributes.get("role") in ("tabpanel", "region")
            or attributes.get("id") in self._controlled
            or bool(_PANEL_NAME.search(names))
            or tag == "dd"
            or (self._after_control and tag in _PARAGRAPHS)
        )

    def _note_targets(self, attributes: Attributes) -> None:
        targets = [attributes[name] for name in _TARGETS if name in attributes]
        if attributes.get("href", "").startswith("#"):
            targets.append(attributes["href"])
        if targets and len(self._controlled) < 100_000:
            self._controlled.update(re.findall(r"[\w-]+", " ".join(targets)[:500]))

    def _start_shown(self, tag: str, attributes: Attributes, context: _Inherited) -> None:
        self._gap = max(self._gap, context.gap, key=_GAPS.index)
        if tag in _HEADINGS or tag in _PARAGRAPHS:
            self._end_paragraph(self._open[-2][2], keep_label=True)
        match tag:
            case "li":
                self.flow.mark_item(_next_label(context.numbers, attributes))
            case "br":
                self.flow.write("\n")
                self._after_space = True
            case "a" if self._all_links or _WORTH_SHOWING.match(attributes.get("href", "")):
                address = attributes.get("href", "")
                self.flow.begin_link("" if context.in_heading or address.startswith("data:") else address)
            case "img" if not context.in_heading:
                self._write_apart(marks.picture(attributes.get("alt", "")), then=" ")
            case "input":
                self._write_apart(_input_text(attributes), then=" ")
            case "option" | "textarea" | "label" if not self._after_space:
                self.data(" ")
            case "math":
                self._equation = Equation()
            case "table":
                self.flow.table_edge()
            case "tr":
                self.flow.begin_row()
                self._only_names = True

    def _end_shown(self, tag: str, attributes: Attributes) -> None:
        if tag in _HEADINGS:
            self.flow.mark_heading(_HEADINGS[tag])
        if tag in _HEADINGS or tag in _PARAGRAPHS:
            self._end_paragraph(self._open[-1][2], keep_label=tag != "li")
        elif tag == "a":
            self.flow.end_link()
        elif tag == "table":
            self.flow.table_edge()
        elif tag == "tr":
            self.flow.mark_header(self._only_names or self._open[-1][0] == "thead")
            self.flow.end_row()
        elif tag in ("td", "th"):
            self._only_names &= tag == "th"
            self.flow.end_cell(_span(attributes.get("colspan")), _span(attributes.get("rowspan")))

    def _write_apart(self, text: str, then: str = "") -> None:
        if text:
            self.flow.write_apart(text + then)
            self._after_space = bool(then)

    def _end_paragraph(self, outside: _Inherited, keep_label: bool) -> None:
        if outside.in_heading:
            self.flow.write(" ")
        else:
            self.flow.end_paragraph(keep_label)
        self._after_space = True


def _with_looks(outer: _Inherited, tag: str, attributes: Attributes, style: Attributes) -> _Inherited:
    if not (style or attributes or outer.gap or outer.has_boxes or tag in ("a", "b", "blockquote", "strong")):
        return outer
    looks: dict[str, Any] = {"gap": " " * outer.has_boxes, "has_boxes": False} if outer.gap or outer.has_boxes else {}
    if display := style.get("display", "inline").removeprefix("inline"):
        is_line = display in ("block", "flex", "grid", "list-item", "table", "table-row") and not outer.has_boxes
        looks |= {"gap": _GAPS[1 + is_line] * (display != "contents"), "has_boxes": display.endswith(("flex", "grid"))}
    elif "float" in style or any(css.points(style[side], 12) > 2 for side in style if side in css.SIDES):
        looks["gap"] = " "
    if size := style.get("font-size") or (tag == "font" and _FONT_SIZES.get(attributes.get("size", ""))):
        looks["size"] = css.points(size, outer.size)
    if weight := style.get("font-weight", "bold" * (tag in ("b", "strong"))):
        looks["is_bold"] = weight in ("bold", "bolder", "600", "700", "800", "900")
    if ink := style.get("color") or attributes.get("color") or attributes.get("text") or "link" * (tag == "a"):
        looks["ink"] = outer.paper if ink == "transparent" and "background" not in style else parse_colour(ink)
    fill = style.get("background") or attributes.get("background") or attributes.get("bgcolor", "none")
    if fill not in ("none", "transparent") or style.get("position") in ("absolute", "fixed"):
        looks["paper"] = parse_colour(fill)
    if tag == "blockquote":
        looks["quotes"] = outer.quotes + 1
    return outer._replace(**looks) if looks else outer


def _is_struck(tag: str, style: Attributes) -> bool:
    return tag in _STRUCK or "line-through" in style.get("text-decoration", "")


def _new_list(tag: str, attributes: Attributes, style: Attributes) -> _List:
    if tag == "ul":
        return _List(None)
    start = _number(attributes.get("start"))
    if "reversed" in attributes and start is None:  # Its first number is its length, which is not known yet.
        return _List(None)
    numerals = _NUMERALS.get(style.get("list-style-type") or attributes.get("type", ""), "1")
    return _List(numerals, 1 if start is None else start, -1 if "reversed" in attributes else 1)


def _next_label(numbers: _List | None, attributes: Attributes) -> str:
    if not (numbers and numbers.style):
        return BULLET
    number = _number(attributes.get("value")) or numbers.number
    numbers.number = number + numbers.step
    return f"{numeral(number, numbers.style)}."


def _input_text(attributes: Attributes) -> str:
    kind = attributes.get("type", "text").lower()
    if kind in ("checkbox", "radio"):
        return marks.TICKED if "checked" in attributes else marks.UNTICKED
    return "" if kind in _VALUELESS_INPUTS else attributes.get("value", "")


def _number(attribute: str | None) -> int | None:
    digits = re.match(r"\s*(-?[0-9]{1,9})", attribute or "")
    return int(digits[1]) if digits else None


def _span(attribute: str | None) -> int:
    return min(max(_number(attribute) or 1, 1), _MAX_SPAN)
