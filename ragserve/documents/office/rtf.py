"""Rich Text Format. The libraries that strip its markup run struck, hidden and raised text into the rest."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from ragserve.documents.blocks import Block
from ragserve.documents.errors import corrupt
from ragserve.documents.limits import check_columns
from ragserve.documents.mail import layout
from ragserve.documents.markup import marks
from ragserve.documents.markup.equations import Equation
from ragserve.documents.markup.flow import Flow
from ragserve.documents.markup.numbering import BULLET
from ragserve.documents.office.rtf_syntax import Token, tokens
from ragserve.documents.source import SourceFile
from ragserve.documents.visibility import WHITE, Colour, is_lost

_CHARACTERS = {"line": "\n", "tab": "\t", "emdash": "—", "endash": "–", "bullet": "•", "emspace": " ", "enspace": " "}
_CHARACTERS |= {"lquote": "‘", "rquote": "’", "ldblquote": "“", "rdblquote": "”", "nestcell": " | ", "nestrow": "\n"}
_NOT_SHOWN = {"info", "stylesheet", "nonshppict", "nonesttables", "xe", "tc", "txe", "listtable", "mmathPict"}
_NOT_SHOWN |= {"annotation", "atnid", "atnauthor", "shprslt", "ftnsep", "ftnsepc", "aftnsep", "aftnsepc", "objdata"}
_ASIDES = {"footnote", "shptxt", "header", "headerl", "headerr", "headerf", "footer", "footerl", "footerr", "footerf"}
_GATHERED = {"colortbl", "fldinst", "listtext", "pntext", "ffl", "sn", "sv"}
_CONTAINERS = {"shppict", "shpinst", "picprop", "formfield", "nesttableprops", "ud"}  # Optional, but worth entering.
_SWITCHES = {"strike", "striked", "v", "deleted"}
_FILLS = ("highlight", "chcbpat", "cb", "cbpat")  # From the front. The last is the paragraph's.
_LOOKS = {"fs", "b", "cf", "red", "green", "blue", *_FILLS}
_TWIPS_APART = 100
_UNSET = 25  # A form field's result that stands for its default.


def read(source: SourceFile) -> Iterator[Block]:
    head = source.head(512)
    if not head.lstrip(b"\xef\xbb\xbf \r\n").startswith(b"{\\rtf"):
        raise corrupt("it does not start as an RTF file does")
    source.file.seek(head.index(b"{"))
    if b"\\fromhtml" in head:
        yield from layout.html_body(_wrapped_html(tokens(source.file, source.warn)))
        return
    text = _RtfText()
    for token in tokens(source.file, source.warn):
        text.feed(token)
        yield from text.flow.drain()
    text.flow.table_edge()
    yield from text.flow.drain()


def _wrapped_html(stream: Iterator[Token]) -> Iterator[str]:
    """Outlook keeps an HTML message inside RTF, between parts that only RTF readers are meant to show."""
    groups, previous = [(False, False)], ""  # Whether each is for RTF readers only, and whether it is for none.
    for kind, value, number in stream:
        rtf_only, is_skipped = groups[-1]
        if kind == "{":
            groups.append(groups[-1])
        elif kind == "}":
            groups = groups[:-1] or groups
        elif kind == "text":
            yield "" if rtf_only or is_skipped else value
        elif value == "htmlrtf":
            groups[-1] = (number != 0, is_skipped)
        elif value == "htmltag":
            groups[-1] = (False, is_skipped)
        elif previous == "*" or value in _NOT_SHOWN or value == "colortbl":
            groups[-1] = (rtf_only, True)
        elif not (rtf_only or is_skipped):
            yield "\n" if value == "par" else _CHARACTERS.get(value, "")
        previous = value if kind == "word" else ""


@dataclass
class _Group:
    destination: str = ""
    opened: str = ""
    """The destination that this very group began, which ends with it."""
    hiding: frozenset[str] = frozenset()
    script: marks.Script = None
    level: int | None = None
    in_table: bool = False
    numbers: Mapping[str, int] = field(default_factory=dict)
    """The number of each word in `_LOOKS` that is in force."""


@dataclass
class _RtfField:
    instruction: str = ""
    numbers: dict[str, int] = field(default_factory=dict)
    choices: list[str] = field(default_factory=list)


class _RtfText:
    def __init__(self) -> None:
        self.flow = Flow()
        self._groups = [_Group()]
        self._field = _RtfField()
        self._equation: Equation | None = None
        self._gathered = [""]  # A form's choices lie inside its field's instruction.
        self._property = ""
        self._is_optional = self._in_row = self._is_header = False
        self._cells: list[tuple[int, set[str]]] = []  # The right edge of each cell in the row, and how it is merged.
        self._merges: set[str] = set()
        self._edges: set[int] = set()
        self._is_shaded = False
        self._colours: list[Colour] = []
        self._paper: Colour = WHITE
        self._column = self._notes = 0

    def feed(self, token: Token) -> None:
        kind, value, number = token
        if kind == "{":
            self._groups.append(replace(self._groups[-1], opened=""))
        elif kind == "}" and len(self._groups) > 1:
            self._close(self._groups[-1].opened)
            self._groups.pop()
        elif kind == "text":
            self._write(value)
        elif self._groups[-1].destination != "skip":
            self._word(value, number)
        self._is_optional = value == "*" and kind == "word"

    def _word(self, word: str, number: int | None) -> None:
        group = self._groups[-1]
        if word in _CHARACTERS:
            self._write(_CHARACTERS[word])
        elif word in _SWITCHES:
            group.hiding = group.hiding - {word} if number == 0 else group.hiding | {word}
        elif word in ("super", "up", "sub", "dn", "nosupersub"):
            group.script = (
                None if number == 0 or word == "nosupersub" else "super" if word in ("super", "up") else "sub"
            )
        elif word.startswith("ff") and number is not None:
            self._field.numbers[word] = number
        elif word in _LOOKS:
            group.numbers = {**group.numbers, word: 1 if number is None else number}
        elif word == "plain":
            group.hiding, group.script, group.numbers = frozenset(), None, {"cbpat": group.numbers.get("cbpat", 0)}
        elif word == "chftn":
            self._notes += not any(outer.opened == "footnote" for outer in self._groups)
            self._write(f"[{self._notes}]")
        elif not self._open(word, group):
            self._paragraph_word(word, number, group)

    def _open(self, word: str, group: _Group) -> bool:
        """Begins the destination that `word` names, if it names one."""
        if word in _NOT_SHOWN or word == "pict":
            group.destination = "picture" if word == "pict" else "skip"
        elif not group.opened and (word == "moMath" or (self._equation and word[0] == "m")):
            group.opened = word
            if self._equation:
                self._equation.feed(("start", "t" if word == "mr" else word[1:], {}))
            else:
                self._equation = Equation()
        elif word in _GATHERED and not group.opened:
            group.destination, group.opened = "gather", word
            self._gathered.append("")
        elif word in _ASIDES and not group.opened:
            group.destination, group.opened, group.script = "", word, None
            self.flow.begin_aside()
        elif word == "field" and not group.opened:
            group.opened, self._field = word, _RtfField()
        elif word == "fldrslt":
            is_replaced = re.match(r"\s*(PAGE|NUMPAGES|FORMCHECKBOX|FORMDROPDOWN)\b", self._field.instruction)
            group.destination = "skip" if is_replaced else group.destination
        elif word == "upr":  # The same text twice, first without Unicode.
            group.destination = "picture"
        elif word in _CONTAINERS:
            group.destination = "" if word == "ud" else "picture" if word == "formfield" else group.destination
        elif self._is_optional and word != "moMathPara":
            group.destination = "skip"
        else:
            return False
        return True

    def _close(self, opened: str) -> None:
        gathered = self._gathered.pop().strip() if opened in _GATHERED else ""
        if opened in _ASIDES:
            self.flow.end_aside()
        elif opened in ("listtext", "pntext"):
            self.flow.mark_item(gathered if re.search(r"\w[.)]|\d|\w\w", gathered) else BULLET if gathered else "")
        elif opened == "fldinst":
            self._field.instruction = gathered
            self.flow.begin_link(marks.field_address(gathered))
        elif opened == "ffl":
            self._field.choices.append(gathered)
        elif opened == "sn":
            self._property = gathered
        elif opened == "sv" and self._property == "wzDescription" and (text := marks.picture(gathered)):
            self.flow.write_apart(f"{text} ")
        elif opened == "field":
            self.flow.end_link()
            self.flow.write_apart("" if self._groups[-1].hiding else _form_value(self._field))
            self._field = _RtfField()
        elif opened.startswith("m") and self._equation:
            written = self._equation.feed(("end", opened, {}))
            if written is not None:
                self._equation = None
                self.flow.write_apart(written)

    def _paragraph_word(self, word: str, number: int | None, group: _Group) -> None:
        match word:
            case "pard":
                group.level, group.in_table, group.numbers = None, False, {**group.numbers, "cbpat": 0}
            case "shp" | "background":  # It may lie behind any text.
                self._paper = None
            case "clcbpat":
                self._is_shaded = True
            case "outlinelevel" if number is not None and 0 <= number < 9:
                group.level = number + 1
            case "intbl":
                group.in_table = True
            case "par" | "sect" | "page" if not group.destination:
                self.flow.mark_heading(group.level)
                self.flow.end_paragraph()
                self._edges = self._edges if group.in_table else set()
            case "trowd":
                self._cells, self._is_header, self._is_shaded = [], False, False
            case "trhdr":
                self._is_header = True
            case "clvmrg" | "clmrg":
                self._merges.add(word)
            case "cellx":
                self._cells.append((number or 0, self._merges))
                self._merges = set()
                self._edges.add(number or 0)
                check_columns(len(self._cells))
            case "cell":
                self._enter_row()
                self._end_cell()
            case "row":
                self.flow.mark_header(self._is_header)
                self.flow.end_row()
                self._in_row = False

    def _end_cell(self) -> None:
        """A wide cell spans the columns of the rows above it."""
        right, merges = self._cells[self._column] if self._column < len(self._cells) else (0, set())
        left = max((edge for edge, _ in self._cells[: self._column]), default=0)
        if "clmrg" in merges:
            self.flow.skip_cells(1)
        else:
            inner = sum(left + _TWIPS_APART < edge < right - _TWIPS_APART for edge in self._edges)
            self.flow.end_cell(1 + inner, merged_up="clvmrg" in merges)
        self._column += 1

    def _enter_row(self) -> None:
        if not self._in_row:
            self.flow.begin_row(keep_text=True)
            self._in_row, self._column = True, 0

    def _write(self, text: str) -> None:
        group = self._groups[-1]
        if group.opened == "colortbl":
            red, green, blue = (group.numbers.get(name, 0) for name in ("red", "green", "blue"))
            self._colours += [(red, green, blue) if "red" in group.numbers else None] * text.count(";")
        elif group.destination == "gather":
            self._gathered[-1] = (self._gathered[-1] + text)[:4096]
        elif group.destination or group.hiding:
            return
        elif self._equation:
            self._equation.feed(("text", text, {}))
        else:
            if group.in_table:
                self._enter_row()
            if any(outer.opened.startswith(("header", "footer")) for outer in self._groups):
                self.flow.mark_kind("margin")
            if not self._is_lost(group):
                self.flow.write(text, group.script, group.numbers.get("fs", 24) / 2, bool(group.numbers.get("b")))

    def _is_lost(self, group: _Group) -> bool:
        colours = [group.numbers.get(word, 0) for word in ("cf", *_FILLS)]
        if not all(0 <= index < len(self._colours) for index in colours) or (group.in_table and self._is_shaded):
            return False
        return is_lost(
            self._colours[colours[0]], next((self._colours[index] for index in colours[1:] if index), self._paper)
        )


def _form_value(form: _RtfField) -> str:
    result = form.numbers.get("ffres", _UNSET)
    result = form.numbers.get("ffdefres", 0) if result == _UNSET else result
    if "FORMCHECKBOX" in form.instruction:
        return marks.TICKED if result else marks.UNTICKED
    return form.choices[result] if 0 <= result < len(form.choices) else ""
