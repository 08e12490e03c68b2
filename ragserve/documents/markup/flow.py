"""Builds blocks from the events that all markup shares: text and its marks, paragraph ends, headings, cells, rows."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from ragserve.documents.blocks import Block, Heading, Kind, Paragraph, Row, Warn
from ragserve.documents.limits import CHUNK, MAX_PIECE_CHARS, check_columns, check_size
from ragserve.documents.markup import marks
from ragserve.documents.markup.marks import Script
from ragserve.documents.visibility import WHITE, Behind, Colour, is_seen

_Typed = Callable[[str], str]
_MAX_SCRIPT_CHARS = 200  # Anything longer is small print.
_MAX_ROW_COPIES = 1000


class Look(NamedTuple):
    """How a run of text is set. `size` is in points, and 0 if it says nothing of headings."""

    font: str = ""
    script: Script = None
    size: float = 0
    is_bold: bool = False
    is_hidden: bool = False
    """Or struck out."""
    ink: Colour = None
    behind: Behind = (WHITE,)

    def shown(self, text: str, warn: Warn) -> str:
        """What a person sees of it."""
        is_lost = text.strip() and not is_seen(self.ink, self.behind, warn)
        return "" if self.is_hidden or is_lost else marks.symbols(text, self.font)

    def over(self, more: Behind) -> "Look":
        return self._replace(behind=self.behind + more) if more else self


PLAIN = Look()


@dataclass
class _Pending:
    """A paragraph, and the row that it is in, if any. `cells` holds the filled ones by column."""

    text: str = ""
    script: Script = None
    script_text: str = ""
    label: str = ""
    level: int | None = None
    kind: Kind = "prose"
    quotes: int = 0
    size: float = 0
    is_bold: bool = True
    """Of all the text so far, in the paragraph or else in its row."""
    cells: dict[int, str] | None = None
    cells_above: dict[int, str] = field(default_factory=dict)
    merged: set[int] = field(default_factory=set)
    column: int = 0
    row_chars: int = 0
    spans: dict[int, tuple[str, int]] = field(default_factory=dict)


class Flow:
    """A reader calls these methods in document order, and `drain`s the finished blocks as it goes.

    A row that holds another table, or pages of text, only lays out the page: it is read as running text.
    """

    def __init__(self, warn: Warn, page: int | None = None) -> None:
        self.warn, self.page = warn, page
        self._blocks: list[Block] = []
        self._now = _Pending()
        self._address = self._link_text = ""

    def drain(self) -> list[Block]:
        blocks, self._blocks = self._blocks, []
        return blocks

    def write(self, text: str, look: Look = PLAIN) -> None:
        now, script, size = self._now, look.script, look.size
        if not (text := look.shown(text, self.warn)):
            return
        if not (script or text.isspace()):
            now.size, now.is_bold = min(now.size or size, size or now.size), now.is_bold and look.is_bold
        if now.label and not text.isspace():
            now.text = f"{now.text.rstrip()} {now.label} " if now.text.strip() else f"{now.label} "
            now.label, text = "", text.lstrip()
        if self._address:
            self._link_text = self._link_text[-CHUNK:] + text
        if now.script and (script != now.script or len(now.script_text) > _MAX_SCRIPT_CHARS):
            self._end_script()
            text = text if script else marks.resume(now.text, text)
        if script:
            now.script, now.script_text = script, now.script_text + text
        else:
            now.text += text
        if len(now.text) > CHUNK:
            self._give_up_row()
            # The last letter stays behind, so that there is still a paragraph to end.
            kept = now.text.rstrip()[-1:] + now.text[-1] * now.text[-1].isspace()
            self._blocks.append(Paragraph(now.text.rstrip()[:-1], self.page, "", now.kind))
            now.text, now.level = kept, None

    def write_apart(self, text: str, look: Look = PLAIN, then: str = "") -> None:
        """Writes something that is not part of the word before it, such as a tick box or an equation."""
        if text and look.shown(text, self.warn):
            last = (self._now.script_text or self._now.text)[-1:]
            self.write(" " * (last.isalnum() or last == "]") + text + then)

    def link(self, address: str) -> None:
        """Says where the text from here on leads. One link may be spread over several runs, and "" ends it."""
        if address == self._address:
            return
        if self._link_text.strip():  # It may have been struck out.
            self._end_script()
            now, stripped = self._now, self._now.text.rstrip()
            now.text = stripped + marks.address_after(self._link_text, self._address) + now.text[len(stripped) :]
        self._address, self._link_text = address, ""

    def mark_heading(self, level: int | None) -> None:
        """Makes the paragraph in progress a heading of `level`, or with None, body text."""
        self._now.level = level

    def mark_kind(self, kind: Kind, quotes: int = 0) -> None:
        """Inside `quotes` quotations, the lines of the paragraph in progress are marked as a mail's are."""
        self._now.kind, self._now.quotes = kind, quotes

    def mark_item(self, label: str) -> None:
        """Puts a number or bullet before the next text. An item that turns out to be empty shows none."""
        self._now.label, self._now.kind = label, "item"

    def end_paragraph(self, keep_label: bool = False) -> None:
        self._end_script()
        now = self._now
        if now.cells is not None and not (keep_label or now.text.strip()) and now.label != marks.BULLET:
            now.text = now.label  # A cell may hold nothing but its number.
        now.label = now.label if keep_label else ""
        if now.cells is not None:
            self.write(" ")
            return
        if now.text.strip():
            if now.quotes and now.level is None:
                now.text = "\n".join(f"{'>' * now.quotes} {line}" for line in now.text.strip().split("\n"))
            paragraph = Paragraph(now.text, self.page, kind=now.kind, size=now.size, is_bold=now.is_bold)
            self._blocks.append(paragraph if now.level is None else Heading(now.text, now.level, self.page))
        now.text, now.level, now.kind, now.size, now.is_bold = "", None, "prose", 0, True

    @contextmanager
    def aside(self) -> Iterator[None]:
        """A text box or footnote, which must not break the sentence that it is anchored in."""
        interrupted = self._now
        if interrupted.cells is None:
            self._now = _Pending()
        else:
            self.write(" ")
        yield
        self.end_paragraph()
        self._now = interrupted

    def table_edge(self) -> None:
        """The start or the end of a table."""
        self._give_up_row()
        self.end_paragraph()
        self._blocks.append(Paragraph("", self.page))
        self._now.spans, self._now.cells_above = {}, {}

    def begin_row(self, keep_text: bool = False) -> None:
        """With `keep_text`, the paragraph in progress turns out to be the row's first cell."""
        self._give_up_row()
        if not keep_text:
            self.end_paragraph()
        now = self._now
        now.cells = {column: text for column, (text, _) in now.spans.items()}
        now.merged = now.merged & now.cells.keys()
        now.spans = {column: (text, rows - 1) for column, (text, rows) in now.spans.items() if rows > 1}
        now.column, now.row_chars = 0, sum(map(len, now.cells.values()))

    def end_cell(
        self, columns: int = 1, rows: int = 1, copies: int = 1, merged_up: bool = False, typed: _Typed = str
    ) -> None:
        """A cell that spans `rows` is repeated in each. It may span `columns`, or fill that many with its `copies`."""
        self._end_script()
        now = self._now
        if now.cells is None:
            self.end_paragraph()
            return
        while now.column in now.cells:
            now.column += 1
        text = now.cells_above.get(now.column, "") if merged_up else now.text.strip() and typed(now.text.strip())
        now.text, now.label, now.level, now.kind = "", "", None, "prose"
        if text or rows > 1:
            now.row_chars += len(text) * copies
            check_size("one table row", now.row_chars, MAX_PIECE_CHARS)
            check_columns(now.column + columns)
            for column in range(now.column, now.column + columns):
                now.cells[column] = text if column < now.column + copies else ""
                if column >= now.column + copies:
                    now.merged.add(column)
                if rows > 1:
                    now.spans[column] = (now.cells[column], rows - 1)
        now.column += columns

    def skip_cells(self, columns: int) -> None:
        """Passes over places that a merged cell covers, in formats that list them."""
        now = self._now
        check_columns(now.column + columns)
        now.merged |= set(range(now.column, now.column + columns)).difference(now.cells or ())
        now.text, now.column = "", now.column + columns

    def end_row(self, is_header: bool, copies: int = 1) -> None:
        now = self._now
        cells, now.cells = now.cells, None
        if cells is not None:
            now.cells_above = cells
            texts = [cells.get(column, "") for column in range(max(cells, default=-1) + 1)]
            if now.quotes and texts and not any(map(str.isdigit, texts[0][:2])):  # "> 10" would be more than 10.
                texts[0] = f"{'>' * now.quotes} {texts[0]}"
            row = Row(texts, self.page, is_header or now.is_bold, frozenset(now.merged))
            self._blocks += [row] * min(copies, _MAX_ROW_COPIES if texts else 2)
            if texts and copies > _MAX_ROW_COPIES:
                self.warn(f"only {_MAX_ROW_COPIES:,} of {copies:,} equal rows were read; save the sheet as CSV or XLSX")
            now.size, now.is_bold = 0, True

    def _end_script(self) -> None:
        now = self._now
        if now.script:
            script = now.script if len(now.script_text) <= _MAX_SCRIPT_CHARS else None
            now.text, now.script, now.script_text = marks.attach(now.text, now.script_text, script), None, ""

    def _give_up_row(self) -> None:
        cells, self._now.cells = self._now.cells or {}, None
        self._blocks += (Paragraph(text, self.page) for text in dict.fromkeys(cells.values()))
