"""Rich Text Format. The libraries that strip its markup run struck, hidden and raised text into the rest.

In its tree, a control word is an element, and so is a group, which is named by a brace and its first word.
"""

import codecs
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import IO

from ragserve.documents.blocks import Block, SourceFile, Warn
from ragserve.documents.limits import CHUNK, check_columns, corrupt
from ragserve.documents.markup import marks
from ragserve.documents.markup.flow import Flow, Look
from ragserve.documents.markup.marks import BULLET, equation
from ragserve.documents.markup.tree import ABSENT, Node, TreeBuilder
from ragserve.documents.text import webpage
from ragserve.documents.visibility import WHITE, Colour, Picture, letterhead, report_covered

_TOKEN = re.compile(rb"\\([a-zA-Z]{1,32})(-?\d{1,10})? ?|\\'([0-9a-fA-F]{2})|\\(.)|([{}])|([^\\{}\r\n]+)|[\r\n]+", re.S)
_OPENING = re.compile(rb"\s{0,4}(\\\*\s{0,4})?\\([a-zA-Z]{1,32})")
_LONGEST_TOKEN, _STEP_TOKENS = 64, 64
_SYMBOLS = {b"~": b" ", b"_": b"-", b"\\": b"\\", b"{": b"{", b"}": b"}"}
_SYMBOL_WORDS = {b"\n": b"par", b"\r": b"par", b"\t": b"tab"}
_CHARACTER_SETS = {77: 10000, 128: 932, 129: 949, 134: 936, 136: 950, 161: 1253, 162: 1254, 163: 1258, 177: 1255}
_CHARACTER_SETS |= {178: 1256, 186: 1257, 204: 1251, 222: 874, 238: 1250}
_CODE_PAGES = {"mac": 10000, "pc": 437, "pca": 850}

_CHARACTERS = {"line": "\n", "tab": "\t", "emdash": "—", "endash": "–", "bullet": "•", "emspace": " ", "enspace": " "}
_CHARACTERS |= {"lquote": "‘", "rquote": "’", "ldblquote": "“", "rdblquote": "”", "nestcell": " | ", "nestrow": "\n"}
_NOT_SHOWN = """* info stylesheet fonttbl nonshppict nonesttables xe tc txe listtable mmathPict annotation atnid
    atnauthor shprslt ftnsep ftnsepc aftnsep aftnsepc objdata"""
_WORTH_ENTERING = re.compile(  # Of the groups that are marked as optional.
    r"shp(pict|inst|txt)?|picprop|formfield|ffl|nesttableprops|ud|fldinst|htmltag|(foot|head)\w*|(list|pn)text|m[a-z]\w*"
)
_HIDING = ("strike", "striked", "v", "deleted")
_FILLS = ("highlight", "chcbpat", "cb", "cbpat")  # From the front.
_OF_PARAGRAPHS = {"cbpat", "outlinelevel", "intbl", "in margin", "in note"}
_IN_FORCE = {"fs", "b", "cf", "shpwr", "shptop", "shpbottom", *_HIDING, *_FILLS, *_OF_PARAGRAPHS}
_HEIGHTS = {"super": 1, "up": 1, "sub": -1, "dn": -1, "nosupersub": 0}
_TWIPS_PER_POINT, _TWIPS_APART = 20, 100
_UNSET = 25  # A form field's result that stands for its default.

_State = dict[str, int]
"""The number of each word that is in force."""


def read(source: SourceFile) -> Iterator[Block]:
    head = source.head(512)
    if not head.lstrip(b"\xef\xbb\xbf \r\n").startswith(b"{\\rtf"):
        raise corrupt("it does not start as an RTF file does")
    source.file.seek(head.index(b"{"))
    root = TreeBuilder(_Parser(source).parse, {"{" + word for word in _NOT_SHOWN.split()}).root
    if b"\\fromhtml" in head:
        yield from webpage.parse(_wrapped_html(root, False), source.warn, is_own_file=False)
    else:
        yield from (text := _RtfText(source.warn)).read(root, {})
        text.flow.table_edge()
        yield from text.flow.drain()


def _wrapped_html(group: Node, is_rtf_only: bool) -> Iterator[str]:
    """Outlook keeps an HTML message inside RTF, between parts that only RTF readers are meant to show."""
    for node in group.stream():
        if node.name == "htmlrtf":
            is_rtf_only = node.number("n", 1) != 0
        elif node.name.startswith("{") and node.name != "{colortbl":
            yield from _wrapped_html(node, is_rtf_only and node.name != "{htmltag")
        elif not is_rtf_only:
            yield node.data or ("\n" if node.name == "par" else _CHARACTERS.get(node.name, ""))


class _RtfText:
    def __init__(self, warn: Warn) -> None:
        self.flow = Flow(warn)
        self._colours: dict[int, Colour] = {}
        self._paper: set[Colour | Picture] = {WHITE}
        self._cells: list[_State] = [{}]  # What the row says of each cell, up to its right edge, and then of itself.
        self._edges: set[int] = set()
        self._column: int | None = None
        self._notes = 0

    def read(self, group: Node, state: _State) -> Iterator[Block]:
        for node in group.stream():
            if node.name.startswith("{"):
                yield from self._group(node, dict(state))
            elif node and node.name not in _CHARACTERS:
                self._word(node.name, node.number("n", 1), state)
            else:
                self._write(node.data or _CHARACTERS[node.name], state)
            yield from self.flow.drain()

    def _group(self, group: Node, state: _State) -> Iterator[Block]:
        flow = self.flow
        match name := group.name[1:]:
            case "colortbl":
                for node in group:
                    state[node.name] = node.number("n")
                    colour = (state["red"], state.get("green", 0), state.get("blue", 0)) if "red" in state else None
                    self._colours |= {len(self._colours) + more: colour for more in range(node.data.count(";"))}
            case "listtext" | "pntext":
                label = group.text.strip()
                flow.mark_item(label if re.search(r"\w[.)]|\d|\w\w", label) else BULLET if label else "")
            case "field":
                yield from self._field(group, state)
            case "sp" if group.child("{sn").text.strip() == "wzDescription":
                flow.write_apart(marks.picture(group.child("{sv").text), then=" ")
            case "sp" if group.child("{sn").text.strip() in ("pib", "fillBlip") and state.get("is behind"):
                top, bottom = (state.get(edge, 0) / _TWIPS_PER_POINT for edge in ("shptop", "shpbottom"))
                self._paper.update(letterhead((Picture(),), top, (bottom - top) * ("in margin" in state)))
            case "moMath":
                flow.write_apart(equation(_as_equation(group)), self._look(state))
            case "pict" | "upr":  # The second has the same text twice, first without Unicode.
                for inner in group.walk("{sp", "{ud"):
                    yield from self._group(inner, state)
            case _ if re.fullmatch(r"footnote|shptxt|(header|footer)[lrf]?", name):
                state |= {"height": 0, "in note" if name in ("footnote", "shptxt") else "in margin": 1}
                with flow.aside():
                    yield from self.read(group, state)
            case _ if name not in ("sp", "htmltag"):
                yield from self.read(group, state)

    def _field(self, group: Node, state: _State) -> Iterator[Block]:
        instruction = ABSENT
        for part in group.walk("{fldinst", "{fldrslt"):
            if part.name == "{fldinst":
                instruction = part
                self.flow.link(marks.field_address(part.text[:4096]))
            elif not re.match(r"\s*(PAGE|NUMPAGES|FORMCHECKBOX|FORMDROPDOWN)\b", instruction.text):
                yield from self.read(part, state)
        self.flow.link("")
        result, choices = instruction.find("ffres").number("n", _UNSET), instruction.all("{ffl")
        result = instruction.find("ffdefres").number("n") if result == _UNSET else result
        if "FORMCHECKBOX" in instruction.text:
            self.flow.write_apart(marks.TICKED if result else marks.UNTICKED, self._look(state))
        elif 0 <= result < len(choices):
            self.flow.write_apart(choices[result].text.strip(), self._look(state))

    def _word(self, word: str, number: int, state: _State) -> None:
        match word:
            case _ if word in _IN_FORCE:
                state[word] = number
            case _ if word in _HEIGHTS:
                state["height"] = _HEIGHTS[word] * bool(number)
            case "plain" | "pard":
                for key in [key for key in state if (key in _OF_PARAGRAPHS) == (word == "pard") and key[:3] != "in "]:
                    del state[key]
            case "chftn":
                self._notes += "in note" not in state
                self._write(f"[{self._notes}]", state)
            case "shp" | "background":  # It may lie behind any text.
                self._paper.add(None)
                state["is behind"] = word == "background" or state.get("is behind", 0)
            case "shpfblwtxt" if number:
                state["is behind"] = True
            case "shpfblwtxt" if state.get("shpwr") == 3 and "in margin" not in state:
                report_covered("that it floats over", self.flow.warn)  # Text neither wraps round it nor lies on it.
            case "par" | "sect" | "page":
                level = state.get("outlinelevel", -1)
                self.flow.mark_heading(level + 1 if 0 <= level < 9 else None)
                self.flow.end_paragraph()
                self._edges = self._edges if "intbl" in state else set()
            case "trowd":
                self._cells = [{}]
            case "trhdr" | "clvmrg" | "clmrg" | "clcbpat" | "cellx":
                self._cells[-1][word] = number
                if word == "cellx":
                    self._edges.add(number)
                    self._cells.append({})
                    check_columns(len(self._cells))
            case "cell":
                self._end_cell(self._enter_row())
            case "row":
                self.flow.end_row(any("trhdr" in cell for cell in self._cells))
                self._column = None

    def _enter_row(self) -> int:
        if self._column is None:
            self.flow.begin_row(keep_text=True)
            self._column = 0
        return self._column

    def _end_cell(self, column: int) -> None:
        """A wide cell spans the columns of the rows above it."""
        cell, self._column = self._cells[min(column, len(self._cells) - 1)], column + 1
        left, right = max((one.get("cellx", 0) for one in self._cells[:column]), default=0), cell.get("cellx", 0)
        inner = sum(left + _TWIPS_APART < edge < right - _TWIPS_APART for edge in self._edges)
        self.flow.skip_cells(1) if "clmrg" in cell else self.flow.end_cell(1 + inner, merged_up="clvmrg" in cell)

    def _write(self, text: str, state: _State) -> None:
        if "intbl" in state:
            self._enter_row()
        if "in margin" in state:
            self.flow.mark_kind("margin")
        self.flow.write(text, self._look(state))

    def _look(self, state: _State) -> Look:
        cell = self._cells[min(self._column or 0, len(self._cells) - 1)] if "intbl" in state else {}
        fill, height = next(filter(None, [*map(state.get, _FILLS), cell.get("clcbpat")]), 0), state.get("height", 0)
        script: marks.Script = "super" if height > 0 else "sub" if height else None
        is_hidden, ink = any(map(state.get, _HIDING)), self._colours.get(state.get("cf", 0))
        behind = (self._colours.get(fill),) if fill else tuple(self._paper)
        return Look("", script, state.get("fs", 24) / 2, bool(state.get("b")), is_hidden, ink, behind)


def _as_equation(group: Node) -> Node:
    """Its groups are Office's elements, with an m before each name."""
    node = Node("t" if group.name == "{mr" else group.name[2:] or "group")
    node.children = [_as_equation(one) if one else one for one in group if one.name[:1] in ("", "{")]
    return node


@dataclass
class _Decoding:
    font: int = 0
    fallback_bytes: int = 1
    in_fonts: bool = False


class _Parser:
    """Decodes text by the font that it is set in."""

    def __init__(self, source: SourceFile) -> None:
        self._source, self._groups = source, [_Decoding()]
        self._names, self._code_pages = defaultdict[int, str](str), dict[int, int | None]()
        self._code_page, self._default_font = 1252, 0
        self._text, self._bytes, self._to_skip = "", b"", 0

    def parse(self, tree: TreeBuilder) -> Iterator[bool]:
        for count, match in enumerate(_matches(self._source.file), start=1):
            word, number, byte, symbol, brace, plain = match.groups()
            if data := bytes.fromhex(byte.decode()) if byte else plain or _SYMBOLS.get(symbol):
                self._bytes, self._to_skip = self._bytes + data[self._to_skip :], max(self._to_skip - len(data), 0)
            elif word == b"u" and number:  # It is followed by a stand-in for older programs.
                self._text = self._decoded() + chr(int(number) % 0x10000)
                self._to_skip = self._groups[-1].fallback_bytes
            elif word := word or brace or _SYMBOL_WORDS.get(symbol):
                self._take(tree)
                self._follow(word.decode(), (number or b"").decode(), tree, match)
                if len(self._groups) == 1:
                    break
            if count % _STEP_TOKENS == 0 or len(self._bytes) + len(self._text) > CHUNK:
                self._take(tree, is_final=False)
                yield True
        else:
            self._take(tree)
            self._source.warn("it ends in the middle, so the file may be cut short; copy it again")
        yield True

    def _follow(self, word: str, number: str, tree: TreeBuilder, match: re.Match[bytes]) -> None:
        group, self._to_skip = self._groups[-1], 0
        if word == "{":
            opening = _OPENING.match(match.string, match.end())
            name = opening[2].decode() if opening else ""
            is_unknown = bool(opening and opening[1]) and not _WORTH_ENTERING.fullmatch(name)
            self._groups.append(replace(group, in_fonts=name == "fonttbl" or (group.in_fonts and not is_unknown)))
            tree.start("{*" if is_unknown else word + name)
            return
        if word == "}":
            self._groups.pop()
        else:
            tree.start(word, {"n": number} if number else {})
        tree.end()
        match word, int(number or 0):
            case "f", font:
                group.font = font
            case "deff", font:
                group.font = self._default_font = font
            case "plain", _:
                group.font = self._default_font
            case "fcharset", charset:
                self._code_pages[group.font] = _CHARACTER_SETS.get(charset)
            case "ansicpg" | "mac" | "pc" | "pca", code_page:
                self._code_page = _CODE_PAGES.get(word) or code_page or 1252
            case "uc", count:
                group.fallback_bytes = max(count, 0)

    def _take(self, tree: TreeBuilder, is_final: bool = True) -> None:
        text, self._text, group = self._decoded(is_final), "", self._groups[-1]
        if group.in_fonts:
            self._names[group.font] = (self._names[group.font] + text.rstrip(";"))[:40]
        elif text:
            paired = text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
            tree.text(marks.symbols(paired, self._names[group.font].strip()))

    def _decoded(self, is_final: bool = True) -> str:
        if not self._bytes:
            return self._text
        font = self._groups[-1].font
        # Many programs mark every font as Western, and mean the document's code page.
        code_page = self._code_pages.get(font) or self._code_page
        encoding = {10000: "mac_roman", 65001: "utf-8"}.get(code_page, f"cp{code_page}")
        is_symbol = self._names[font].strip().lower() in marks.SYMBOL_FONTS
        decoder = codecs.getincrementaldecoder("latin-1" if is_symbol else encoding)("replace")
        text = self._text + decoder.decode(self._bytes, is_final)
        self._bytes = decoder.getstate()[0]
        return text


def _matches(file: IO[bytes]) -> Iterator[re.Match[bytes]]:
    """Passes over the bytes that follow `\\bin`, which may look like anything."""
    start = 0
    while data := file.read(CHUNK):
        is_last = len(data) < CHUNK
        consumed = len(data)
        for match in _TOKEN.finditer(data):
            if not is_last and match.start() > len(data) - _LONGEST_TOKEN:
                consumed = match.start()
                break
            consumed = len(data) if is_last else match.end()
            if match[1] == b"bin":
                consumed = match.end() + max(int(match[2] or 0), 0)
                break
            yield match
        start += consumed
        file.seek(start)
