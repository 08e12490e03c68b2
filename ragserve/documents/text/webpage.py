"""HTML pages as a reader sees them, with closed panels opened. No tree is built."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, cast
from urllib.parse import unquote

from lxml import etree

from ragserve.documents import limits
from ragserve.documents.blocks import Block, Kind, SourceFile, Warn
from ragserve.documents.limits import MAX_PIECE_CHARS, check_depth, check_size
from ragserve.documents.markup import marks
from ragserve.documents.markup.flow import Flow, Look
from ragserve.documents.markup.marks import BULLET, equation, numeral
from ragserve.documents.markup.tree import Attributes, TreeBuilder
from ragserve.documents.text.plain import decoded, pieces
from ragserve.documents.visibility import BLACK, UNREAD, Behind, Colour, Picture, parse_colour

_MAX_SPAN = 1000
_NOT_SHOWN = {"datalist", "iframe", "nav", "rp", "rt", "script", "style", "svg", "template", "xml"}
_WITH_LOOKS = {"a", "b", "blockquote", "strong", "sub", "sup"}
_STRUCK = {"s", "strike", "del"}
_HEADINGS = {"title": 0} | {f"h{level}": level for level in range(1, 7)}
_PARAGRAPHS = {
    *("address", "article", "aside", "blockquote", "body", "button", "caption", "center", "dd", "details", "div"),
    *("dl", "dt", "fieldset", "figcaption", "figure", "footer", "form", "header", "hr", "legend", "li", "main"),
    *("ol", "p", "pre", "section", "summary", "ul"),
}
_NUMERALS = {"lower-alpha": "a", "upper-alpha": "A", "lower-roman": "i", "upper-roman": "I", "none": ""}
_NUMERALS |= {"lower-latin": "a", "upper-latin": "A", "a": "a", "A": "A", "i": "i", "I": "I"}
_FONT_SIZES = {"4": "large", "5": "x-large", "6": "xx-large", "7": "xx-large", "+1": "large", "+2": "x-large"}
_GAPS = ("", " ", "\n")
_SPACES = re.compile(r"[ \t\n\f]+")
_PANEL_NAME = re.compile(r"accordion|collaps|answer|faq|spoiler|(?<![a-z])(tab(?!l)|pane|slide)")
_TARGETS = ("aria-controls", "data-target", "data-bs-target", "data-tab", "onclick")
# A link to another page of the same site is navigation, and there may be one on every other word.
_WORTH_SHOWING = re.compile(r"(?i)(https?|ftp|mailto|tel|file):|//|[^:?#]*\.(pdf|(doc|xls|ppt)x?|od[tsp]|csv|zip)\b")
_VALUELESS_INPUTS = {"hidden", "password", "submit", "reset", "button", "image", "file", "search"}
_DECLARATION = re.compile(
    r"(?<![\w-])(display|visibility|opacity|vertical-align|text-decoration|list-style-type|font-(?:size|weight|family)|"
    r"color|background|float|position|(?:margin|padding)-(?:left|right))(?:-line|-color|-image)?\s*:\s*([^;!]*)"
)
_FONT = re.compile(r"(?<![\w-])font\s*:[^;]{0,40}?([\d.]{1,9}(?:px|pt|r?em|%))(?:\s*/\s*[\w.%]+)?\s+")
_HIDING = {"display", "visibility", "opacity", "text-decoration", "color", "background"}
_IMPORT = re.compile(r"""@import\s*(?:url\(\s*)?["']?([^"')\s;]*)["')\s]*([^;{}]*);?""", re.IGNORECASE)
_NO_TEXT = re.compile(r"::|:(before|after|empty|hover|focus|active|checked|-webkit|-moz)")
_CONDITION = re.compile(r":[\w-]+(\([^()]*\))?|(?<=\[)([\w-]+)[^\]]*\]")
_ON_ANY_SCREEN = re.compile(r"\s*@media(?:.*,)?\s*+(only )?(all|screen)\s*(,|$)", re.IGNORECASE)
_COMMENT = re.compile(r"/\*.*?(\*/|$)|<!--|-->", re.DOTALL)
_SIMPLE_SELECTOR = re.compile(r"[.#\[]?[\w-]+|>")
_PLAIN_SELECTOR = re.compile(r"[\w\s.#>-]+")
_LENGTH = re.compile(r"(\d*\.?\d+)(px|pt|r?em|%)?")
_POINTS = {"px": 0.75, "pt": 1, "rem": 12, "small": 10, "medium": 12, "large": 14, "x-large": 18, "xx-large": 24}
_FADING = {"visibility", "opacity"}
_MAX_STEPS = 30
_SIDES = ("margin-left", "margin-right", "padding-left", "padding-right")

_Ancestry = Sequence[set[str]]
Rules = list[tuple[str, dict[str, str], bool]]
"""Each selector of a style sheet, its declarations, and whether they hold only on some screens or on paper."""


def read(source: SourceFile) -> Iterator[Block]:
    return parse(pieces(decoded(source)), source.warn)


def parse(
    chunks: Iterable[str],
    warn: Warn,
    all_links: bool = False,
    is_own_file: bool = True,
    sheets: Mapping[str, Rules] = {},
) -> Iterator[Block]:
    """A page that is part of a message or a book has no title of its own, and may have `sheets`, by `sheet_name`.

    No other style sheet is opened: it would be a file that the user did not give.
    """
    page = _PageParser(Flow(warn), _StyleSheet(dict(sheets)), all_links, is_own_file)
    parser = etree.HTMLParser(target=page, encoding="utf-8", huge_tree=True)  # type: ignore[arg-type]
    parser.feed(b" ")  # An empty page is no error.
    for chunk in chunks:
        page.unparsed_chars += len(chunk)
        parser.feed(chunk.replace("\0", "").encode(errors="replace"))
        check_size("one HTML tag or comment", page.unparsed_chars, limits.MAX_HTML_TAG_CHARS)
        yield from page.flow.drain()
    parser.close()
    if any(error.type_name == "ERR_NO_MEMORY" for error in parser.feed_error_log):
        raise MemoryError  # libxml2 only stops, as if the page had ended.
    yield from page.flow.drain()


def sheet_name(address: str) -> str:
    return unquote(address.partition("?")[0]).rpartition("/")[2]


def hiding_rules(sheet: bytes) -> Rules:
    """All that counts of a linked sheet. Its layout would part a book's drop caps from their words."""
    rules: Rules = []
    for selector, declarations, is_conditional in _rules(sheet.decode("utf-8-sig", "replace")):
        if kept := {name: declarations[name] for name in declarations if name in _HIDING or selector == "@import"}:
            only_shows = len(kept) == 1 and kept.get("display", "none") != "none"  # It need not be matched.
            rules.append((selector, kept, is_conditional or only_shows))
    return rules


class _List:
    def __init__(self, tag: str, attributes: Attributes, style: Attributes) -> None:
        start, self.step = _number(attributes.get("start")), -1 if "reversed" in attributes else 1
        self.number = 1 if start is None else start
        # A reversed list starts from its length, which comes later, so it gets bullets.
        is_numbered = tag == "ol" and (self.step > 0 or start is not None)
        self.style = _NUMERALS.get(style.get("list-style-type") or attributes.get("type", ""), "1") * is_numbered

    def next_label(self, attributes: Attributes) -> str:
        self.number = (_number(attributes.get("value")) or self.number) + self.step
        return f"{numeral(self.number - self.step, self.style)}." if self.style else BULLET


class _Inherited(NamedTuple):
    """What an element passes on to those inside it."""

    is_hidden: bool = False
    may_be_hidden: bool = False
    look: Look = Look(size=12, ink=BLACK)
    quotes: int = 0
    gap: str = ""
    """What sets this element apart from its neighbours: nothing, a space or a line break."""
    has_boxes: bool = False
    """It lays out its children as boxes."""
    in_heading: bool = False
    kind: Kind = "prose"
    numbers: _List | None = None


class _PageParser:
    """lxml's parser target. The parser supplies the end tags that the page leaves out."""

    def __init__(self, flow: Flow, styles: "_StyleSheet", all_links: bool, is_own_file: bool) -> None:
        self.flow, self._styles, self.unparsed_chars = flow, styles, 0
        self._all_links, self._is_own_file = all_links, is_own_file
        self._open: list[tuple[str, Attributes, _Inherited]] = [("", {}, _Inherited())]
        self._path: list[set[str]] = []
        self._sheet = self._gap = ""
        self._controlled: set[str] = set()
        self._equation: TreeBuilder | None = None
        self._after_space, self._after_control, self._only_names = True, False, True

    def start(self, tag: str, attributes: Attributes) -> None:
        self.unparsed_chars = 0
        check_depth(len(self._open), limits.MAX_HTML_DEPTH)
        attributes = dict(attributes)  # lxml's mapping for an element with none is slow.
        self._path.append(_selectors(tag, attributes))
        if tag == "link" and "stylesheet" in attributes.get("rel", "").lower():
            self._styles.add_link(attributes)
        style = self._styles.of(self._path, attributes)
        context = self._context(tag, attributes, style)
        self._open.append((tag, attributes, context))
        self._note_targets(attributes)
        if self._equation:
            self._equation.start(tag, attributes)
        elif not context.is_hidden:
            self._start_shown(tag, attributes, context)
        elif tag == "li" and context.numbers and _is_struck(tag, style):
            context.numbers.next_label({})

    def end(self, tag: str) -> None:
        tag, attributes, context = self._open.pop()
        self._path.pop()
        if tag == "style":
            self._styles.add_sheet(self._sheet, attributes)
            self._sheet = ""
        elif self._equation and len(self._equation.open) > 1:
            self._equation.end()
        elif self._equation:
            self._write_apart(equation(self._equation.root))
            self._equation = None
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
            self._equation.text(text)
        elif not context.is_hidden and (look := context.look).size:
            look = look.over((UNREAD,) * (self._styles.has_unread_fills or self._styles.has_links))
            text = text.replace("\xa0", " ") if look.font.lower() in marks.SYMBOL_FONTS else text
            text, look = look.shown(text, self.flow.warn), look._replace(font="")
            if text.strip():
                if context.may_be_hidden:
                    cure = "save the page as a PDF"
                    self.flow.warn(f"a style that was not applied may hide text, which was read all the same; {cure}")
                if self._gap and not self._after_space:
                    self.flow.write(self._gap)
                    self._after_space = True
                self._gap = ""
            if context.kind != "code":
                text = _SPACES.sub(" ", text).removeprefix(" " if self._after_space else "")
            if text:
                self.flow.mark_kind(context.kind, context.quotes)
                self.flow.write(text, look)
                self._after_space = text.endswith(" ")
            if text.strip():
                self._after_control = text.rstrip().endswith(("?", "？"))

    def comment(self, text: str) -> None:
        self.unparsed_chars = 0

    def close(self) -> None:
        self.flow.table_edge()
        if self._is_own_file and self._styles.lacks_sheet:  # Nor do mail programs and e-readers fetch one.
            cure = "save the page as one file (.mhtml) or as a PDF"
            self.flow.warn(f"a style sheet in another file may hide text, which was read all the same; {cure}")

    def _context(self, tag: str, attributes: Attributes, style: Attributes) -> _Inherited:
        context = self._open[-1][2]
        if context.is_hidden:
            return context
        context = _with_looks(context, tag, attributes, style)
        if tag in ("html", "body", "br"):  # A page is hidden only until a script has run, and a break parts words.
            return context
        is_closed = attributes.get("hidden", "until-found") != "until-found" or _is_invisible(style)
        if tag in ("td", "th") and (_is_struck(tag, style) or style.get("visibility") == "hidden"):
            return context._replace(look=context.look._replace(is_hidden=True))  # The cell keeps its place.
        if (
            tag in _NOT_SHOWN
            or (tag == "title" and not self._is_own_file)
            or _is_struck(tag, style)
            or attributes.get("role") in ("navigation", "search")
            or (is_closed and not self._is_panel(tag, attributes))
            or (tag == "option" and "selected" not in attributes)
        ):
            return context._replace(is_hidden=True)
        if "may hide" in style and not self._is_panel(tag, attributes):
            context = context._replace(may_be_hidden=True)
        if tag in _HEADINGS:
            return context._replace(in_heading=True)
        if tag in ("ol", "ul"):
            return context._replace(numbers=_List(tag, attributes, style))
        return context._replace(kind="item" if tag == "li" else "code") if tag in ("li", "pre") else context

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
                self.flow.mark_item(context.numbers.next_label(attributes) if context.numbers else BULLET)
            case "br":
                self.flow.write("\n")
                self._after_space = True
            case "a" if self._all_links or _WORTH_SHOWING.match(attributes.get("href", "")):
                address = attributes.get("href", "")
                self.flow.link("" if context.in_heading or address.startswith("data:") else address)
            case "img" if not context.in_heading:
                self._write_apart(marks.picture(attributes.get("alt", "")), then=" ")
            case "input":
                self._write_apart(_input_text(attributes), then=" ")
            case "option" | "textarea" | "label" if not self._after_space:
                self.data(" ")
            case "math":
                self._equation = TreeBuilder()
            case "table":
                self.flow.table_edge()
            case "tr" | "thead":
                self.flow.begin_row()
                self._only_names = True

    def _end_shown(self, tag: str, attributes: Attributes) -> None:
        if tag in _HEADINGS:
            self.flow.mark_heading(_HEADINGS[tag])
        if tag in _HEADINGS or tag in _PARAGRAPHS:
            self._end_paragraph(self._open[-1][2], keep_label=tag != "li")
        elif tag == "a":
            self.flow.link("")
        elif tag == "table":
            self.flow.table_edge()
        elif tag in ("tr", "thead"):
            self.flow.end_row(tag == "thead" or self._only_names or self._open[-1][0] == "thead")
        elif tag in ("td", "th"):
            self._only_names &= tag == "th"
            self.flow.end_cell(_span(attributes.get("colspan")), _span(attributes.get("rowspan")))

    def _write_apart(self, text: str, then: str = "") -> None:
        if text:
            self.flow.write_apart(text, then=then)
            self._after_space = bool(then)

    def _end_paragraph(self, outside: _Inherited, keep_label: bool) -> None:
        if outside.in_heading:
            self.flow.write(" ")
        else:
            self.flow.end_paragraph(keep_label)
        self._after_space = True


def _with_looks(outer: _Inherited, tag: str, attributes: Attributes, style: Attributes) -> _Inherited:
    if not (style or attributes or outer.gap or outer.has_boxes or tag in _WITH_LOOKS):
        return outer
    look, gap, has_boxes = outer.look, " " * outer.has_boxes, False
    if display := style.get("display", "inline").removeprefix("inline"):
        is_line = display in ("block", "flex", "grid", "list-item", "table", "table-row") and not outer.has_boxes
        gap, has_boxes = _GAPS[1 + is_line] * (display != "contents"), display.endswith(("flex", "grid"))
    elif "float" in style or any(_points(style[side], 12) > 2 for side in style if side in _SIDES):
        gap = " "
    size = style.get("font-size") or (tag == "font" and _FONT_SIZES.get(attributes.get("size", "")))
    weight = style.get("font-weight", "bold" * (tag in ("b", "strong")))
    ink = style.get("color") or attributes.get("color") or attributes.get("text") or "link" * (tag == "a")
    fill = style.get("background") or ("url()" if attributes.get("background") else attributes.get("bgcolor", "none"))
    is_filled = fill not in ("none", "transparent") or style.get("position") in ("absolute", "fixed")
    is_clear = ink == "transparent" and not is_filled and isinstance(look.behind[0], tuple)
    font = style.get("font-family") or attributes.get("face") or look.font
    look = Look(
        font=font.partition(",")[0].strip("\"' "),
        script=marks.SCRIPTS.get(tag) or marks.SCRIPTS.get(style.get("vertical-align", "")) or look.script,
        size=_points(size, look.size) if size else look.size,
        is_bold=weight in ("bold", "bolder", "600", "700", "800", "900") if weight else look.is_bold,
        is_hidden=look.is_hidden,
        ink=cast(Colour, look.behind[0]) if is_clear else parse_colour(ink) if ink else look.ink,
        behind=_colours(fill) if is_filled else look.behind,
    )
    return outer._replace(look=look, gap=gap, has_boxes=has_boxes, quotes=outer.quotes + (tag == "blockquote"))


def _colours(fill: str) -> Behind:
    """Those of a gradient, or its one colour. A picture that is shown once at its own size is mostly an icon."""
    if "url(" in fill and ("no-repeat" not in fill or "cover" in fill):
        return (Picture(),)
    stops = re.findall(r"#\w+|rgba?\([^)]*\)|white|black", fill) if "gradient(" in fill else ()
    return tuple(map(parse_colour, stops if len(stops) > 1 else [fill]))


def _is_struck(tag: str, style: Attributes) -> bool:
    return tag in _STRUCK or "line-through" in style.get("text-decoration", "")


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


class _StyleSheet:
    """The CSS that changes what text says: by tag, class, id, ancestry and `style`, as on a screen of any size."""

    def __init__(self, at_hand: dict[str, Rules]) -> None:
        self._at_hand, self.has_links, self.lacks_sheet = at_hand, False, False
        self.has_unread_fills = False
        """A rule that is not applied may paint behind any text."""
        self._rules: dict[str, list[tuple[tuple[int, ...], _Ancestry, dict[str, str]]]] = defaultdict(list)
        self._count = 0
        self._showing: set[str] = set()  # Named in a rule that shows things, and that may apply at some time.
        self._fading_in: set[str] = set()

    def add_link(self, attributes: Attributes) -> None:
        self.has_links, name = True, sheet_name(attributes.get("href", ""))
        if "alternate" not in attributes.get("rel", "").lower() and attributes.get("media", "").strip() != "print":
            self.lacks_sheet |= name not in self._at_hand
            self._add(self._at_hand.pop(name, []), attributes)

    def add_sheet(self, sheet: str, attributes: Attributes) -> None:
        self._add(_rules(sheet), attributes)

    def of(self, path: _Ancestry, attributes: Attributes) -> dict[str, str]:
        """`path` holds the selectors of each open element, from the outermost to this one."""
        style: dict[str, str] = {}
        rules = (rule for name in path[-1] & self._rules.keys() for rule in self._rules[name][-_MAX_STEPS:])
        for _, _, declarations in sorted([rule for rule in rules if _selects(rule[1], path[-_MAX_STEPS:])]):
            style |= declarations
        if style.get("display") == "none" and not self._showing.isdisjoint(path[-1]):
            del style["display"]
        if "may hide" in style and any(name in self._showing or name in self._fading_in for name in path[-1]):
            del style["may hide"]
        return style | _declarations(attributes["style"]) if "style" in attributes else style

    def _add(self, rules: Rules, attributes: Attributes) -> None:
        is_for_screens = _ON_ANY_SCREEN.match(f"@media {attributes.get('media') or 'all'}")
        for selector, declarations, is_conditional in rules:
            if selector == "@import":
                self.add_link(declarations)
                continue
            steps = _steps(selector)
            named = [name for step in steps[-1:] for name in step if name[0] in ".#" or len(step) == 1 < len(steps)]
            if declarations.get("display", "none") != "none":
                self._showing.update(named)
            if not _FADING.isdisjoint(declarations) and not _is_invisible(declarations):
                self._fading_in.update(named)
            is_plain = bool(_PLAIN_SELECTOR.fullmatch(selector))
            if is_conditional or not (is_for_screens and is_plain):
                self.has_unread_fills |= "background" in declarations and ":hover" not in selector
            if is_conditional or not (is_for_screens and steps) or _NO_TEXT.search(selector):
                continue
            # A condition that is not followed may not hold, and fading text out may only start an animation.
            may_hide = _is_invisible(declarations) or _is_struck("", declarations)
            declarations = {name: declarations[name] for name in declarations.keys() - _FADING if is_plain}
            if may_hide and not (_is_invisible(declarations) or _is_struck("", declarations)):
                declarations["may hide"] = "yes"
            if not declarations:
                continue
            self._count += 1
            weights = Counter(name[0] for step in steps for name in step)
            rank = (weights["#"], weights["."], weights.total(), self._count)
            self._rules[min(steps[-1])].append((rank, steps, declarations))


def _rules(sheet: str) -> Rules:
    sheet = _COMMENT.sub("", sheet)
    rules: Rules = [("@import", {"href": address, "media": media}, False) for address, media in _IMPORT.findall(sheet)]
    around: list[str] = []  # What stands before each open brace.
    for text, brace in re.findall(r"([^{}]*)([{}]|$)", sheet):
        if brace == "{":
            around.append(text.rpartition(";")[2][:4096])
        elif brace and around:
            selectors, declarations = around.pop().split(","), _declarations(text)
            is_conditional = len(around) > 1 or not all(map(_ON_ANY_SCREEN.match, around))
            rules += ((selector, declarations, is_conditional) for selector in selectors if declarations)
    return rules


def _steps(selector: str) -> _Ancestry:
    """The simple selectors of each element that it names. Siblings go, and of conditions only `[name` stays."""
    plain = re.split(r"[+~]", _CONDITION.sub(lambda match: match[2] or "*", selector))[-1]
    return [set(_SIMPLE_SELECTOR.findall(step) or "*") for step in plain.replace(">", " > ").split()]


def _selectors(tag: str, attributes: Attributes) -> set[str]:
    """The simple selectors that an element answers to."""
    classes = (f".{name}" for name in attributes.get("class", "").split())
    return {"*", tag, f"#{attributes.get('id', '')}", *classes, *(f"[{name}" for name in attributes)}


def _selects(steps: _Ancestry, path: _Ancestry) -> bool:
    if not (path and steps[-1] <= path[-1]):
        return False
    depth, is_child = len(path) - 1, False
    for step in reversed(steps[:-1]):
        if step == {">"}:
            is_child = True
            continue
        candidates = range(depth - 1, max(depth - 2, -1) if is_child else -1, -1)
        depth, is_child = next((above for above in candidates if step <= path[above]), -1), False
        if depth < 0:
            return False
    return True


def _is_invisible(style: Attributes) -> bool:
    return style.get("display") == "none" or style.get("visibility") == "hidden" or style.get("opacity") == "0"


def _points(size: str, inherited: float) -> float:
    if match := _LENGTH.fullmatch(size):
        return float(match[1]) * {"em": inherited, "%": inherited / 100}.get(match[2], _POINTS.get(match[2], 1))
    return _POINTS.get(size, inherited or _POINTS["medium"])


def _declarations(text: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for name, value in _DECLARATION.findall(_FONT.sub(r"font-size:\1;font-family:", text.lower())):
        found[name] = found[name] if "url(" in found.get(name, "") else value.strip()  # A picture covers a colour.
    return found
