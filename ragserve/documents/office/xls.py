"""Excel 97-2003 workbooks, a sheet at a time."""

import io
import re
from collections.abc import Iterator
from itertools import pairwise

import xlrd

from ragserve.documents.blocks import Block, SourceFile
from ragserve.documents.limits import MAX_HELD_BYTES, check_size, locked
from ragserve.documents.markup.archive import is_encrypted_ole
from ragserve.documents.markup.flow import PLAIN, Look
from ragserve.documents.office.sheets import BUILT_IN_FORMATS, RawRow, Sheet, Style, Value, under_name
from ragserve.documents.visibility import report_covered, report_doubtful, report_hidden

_SHAPE = re.compile(rb"(?s)\x5d\0..\x15\0\x12\0[\x02\x03\x06\x1e]\0")  # The record of one, which xlrd passes over.
_BACKGROUND = re.compile(rb"(?s)\xe9\0..\x09\0\x01\0.{4}\x0c\0\0\0")  # And that of a sheet's picture.


def read(source: SourceFile) -> Iterator[Block]:
    check_size("the file", source.size_bytes(), MAX_HELD_BYTES)
    content, options = source.file.read(), {"formatting_info": True, "on_demand": True, "ragged_rows": True}
    try:
        book = xlrd.open_workbook(file_contents=content, logfile=io.StringIO(), **options)
    except xlrd.XLRDError as error:
        if "encrypted" in str(error) or is_encrypted_ole(source):
            raise locked() from error
        raise
    if _SHAPE.search(content):
        report_covered("on a sheet", source.warn)
    if _BACKGROUND.search(content):
        report_doubtful(source.warn)
    with book:
        fonts = {index: _font(book, font) for index, font in enumerate(book.font_list)}
        styles = {index: _style(book, style, fonts) for index, style in enumerate(book.xf_list)}
        for index in range(book.nsheets):
            if (cells := book.sheet_by_index(index)).visibility:
                report_hidden(f"sheet {index + 1} was", source.warn)
            else:
                sheet = Sheet(index + 1, source.warn, bool(book.datemode))
                sheet.merged = [(range(top, end), range(left, right)) for top, end, left, right in cells.merged_cells]
                sheet.hidden_columns = {column for column, info in cells.colinfo_map.items() if _is_hidden(info)}
                sheet.is_filtered = ("_FilterDatabase", index) in ((one.name, one.scope) for one in book.name_obj_list)
                yield from under_name(cells.name, index + 1, sheet.shown_rows(_rows(cells, sheet, fonts, styles)))
            book.unload_sheet(index)


def _font(book: xlrd.Book, font: xlrd.formatting.Font) -> Look:
    look = Look(font.name, None, 0, font.weight >= 700, bool(font.struck_out), book.colour_map.get(font.colour_index))
    return look._replace(script="super" if font.escapement == 1 else "sub") if font.escapement else look


def _style(book: xlrd.Book, style: xlrd.formatting.XF, fonts: dict[int, Look]) -> Style:
    fill, code = style.background, getattr(book.format_map.get(style.format_key), "format_str", None)
    behind = {0: (), 1: (book.colour_map.get(fill.pattern_colour_index),)}.get(fill.fill_pattern, (None,))
    look = fonts.get(style.font_index, PLAIN)._replace(behind=behind)
    return Style(look, code or BUILT_IN_FORMATS.get(style.format_key, ""))


def _is_hidden(line: xlrd.sheet.Rowinfo | xlrd.sheet.Colinfo | None) -> bool:
    return bool(line and line.hidden and not line.outline_level)


def _rows(cells: xlrd.sheet.Sheet, sheet: Sheet, fonts: dict[int, Look], styles: dict[int, Style]) -> Iterator[RawRow]:
    for row in range(cells.nrows):
        texts, is_bold = [], True
        for column, cell in enumerate(cells.row(row)):
            value: Value = ""
            if cell.ctype == xlrd.XL_CELL_TEXT:
                changes = [(0, -1), *cells.rich_text_runlist_map.get((row, column), ()), (len(cell.value), -1)]
                value = [(cell.value[start:end], fonts.get(font)) for (start, font), (end, _) in pairwise(changes)]
            elif cell.ctype == xlrd.XL_CELL_ERROR:
                value = str(xlrd.error_text_from_code.get(cell.value, ""))
            elif cell.value != "":
                value = bool(cell.value) if cell.ctype == xlrd.XL_CELL_BOOLEAN else float(cell.value)
            style, link = styles.get(cell.xf_index, Style()), cells.hyperlink_map.get((row, column))
            texts.append(sheet.show(value, style, link.url_or_path if link and link.type == "url" else ""))
            is_bold &= style.look.is_bold or not texts[-1]
        yield row, _is_hidden(cells.rowinfo_map.get(row)), is_bold, texts
