"""Excel 97-2003 workbooks, a sheet at a time."""

import io
from collections.abc import Iterator
from itertools import pairwise

import xlrd

from ragserve.documents.blocks import Block, Heading, Row, Warn
from ragserve.documents.errors import locked
from ragserve.documents.limits import MAX_HELD_BYTES, check_size
from ragserve.documents.markup import marks
from ragserve.documents.markup.archive import is_encrypted_ole
from ragserve.documents.office.number_formats import BUILT_IN_FORMATS, show_number, show_truth
from ragserve.documents.office.sheets import SheetSettings, report_hidden, shown_rows
from ragserve.documents.source import SourceFile
from ragserve.documents.visibility import WHITE, is_lost

_SCRIPTS: dict[int, marks.Script] = {1: "super", 2: "sub"}


def read(source: SourceFile) -> Iterator[Block]:
    check_size("the file", source.size_bytes(), MAX_HELD_BYTES)
    try:
        book = xlrd.open_workbook(
            file_contents=source.file.read(),
            logfile=io.StringIO(),
            formatting_info=True,
            on_demand=True,
            ragged_rows=True,
        )
    except xlrd.XLRDError as error:
        if "encrypted" in str(error) or is_encrypted_ole(source):
            raise locked() from error
        raise
    with book:
        for index in range(book.nsheets):
            sheet = book.sheet_by_index(index)
            if sheet.visibility:
                report_hidden(f"sheet {index + 1} was", source.warn)
            elif sheet.nrows:
                yield Heading(sheet.name, 1, index + 1)
                yield from _rows(sheet, index + 1, source.warn)
            book.unload_sheet(index)


def _rows(sheet: xlrd.sheet.Sheet, page: int, warn: Warn) -> Iterator[Row]:
    def cells(row: int) -> tuple[bool, list[str]]:
        texts = [_show(sheet, row, column) for column in range(sheet.row_len(row))]
        is_bold = all(_font(sheet, row, column).weight >= 700 for column, text in enumerate(texts) if text)
        return is_bold, texts

    settings = SheetSettings(
        [(top, bottom - 1, left, right - 1) for top, bottom, left, right in sheet.merged_cells],
        {column for column, info in sheet.colinfo_map.items() if _is_hidden(info)},
        any(name.name == "_FilterDatabase" and name.scope == sheet.number for name in sheet.book.name_obj_list),
    )
    rows = ((row, _is_hidden(sheet.rowinfo_map.get(row)), *cells(row)) for row in range(sheet.nrows))
    return shown_rows(rows, settings, page, warn)


def _is_hidden(line: xlrd.sheet.Rowinfo | xlrd.sheet.Colinfo | None) -> bool:
    return bool(line and line.hidden and not line.outline_level)


def _font(sheet: xlrd.sheet.Sheet, row: int, column: int, index: int | None = None) -> xlrd.formatting.Font:
    if index is None:
        styles, style = sheet.book.xf_list, sheet.cell_xf_index(row, column)
        index = styles[style].font_index if style < len(styles) else 0
    return sheet.book.font_list[index] if index < len(sheet.book.font_list) else xlrd.formatting.Font()


def _show(sheet: xlrd.sheet.Sheet, row: int, column: int) -> str:
    cell, book = sheet.cell(row, column), sheet.book
    if cell.xf_index < len(book.xf_list):
        fill = book.xf_list[cell.xf_index].background
        behind = {0: WHITE, 1: book.colour_map.get(fill.pattern_colour_index)}.get(fill.fill_pattern)
        is_plain = (row, column) not in sheet.rich_text_runlist_map
        if is_plain and is_lost(book.colour_map.get(_font(sheet, row, column).colour_index), behind):
            return ""
    if cell.ctype == xlrd.XL_CELL_TEXT:
        text = _rich_text(sheet, row, column)
        link = sheet.hyperlink_map.get((row, column))
        return text + marks.address_after(text, link.url_or_path) if text and link and link.type == "url" else text
    if _font(sheet, row, column).struck_out:
        return ""
    if cell.ctype in (xlrd.XL_CELL_NUMBER, xlrd.XL_CELL_DATE):
        key = book.xf_list[cell.xf_index].format_key if cell.xf_index < len(book.xf_list) else 0
        number_format = book.format_map[key].format_str if key in book.format_map else ""
        return show_number(float(cell.value), number_format or BUILT_IN_FORMATS.get(key, ""), bool(book.datemode))
    if cell.ctype == xlrd.XL_CELL_BOOLEAN:
        return show_truth(bool(cell.value))
    if cell.ctype == xlrd.XL_CELL_ERROR:
        return str(xlrd.error_text_from_code.get(cell.value, ""))
    return ""


def _rich_text(sheet: xlrd.sheet.Sheet, row: int, column: int) -> str:
    value = sheet.cell_value(row, column)
    changes = [(0, None), *sheet.rich_text_runlist_map.get((row, column), ()), (len(value), None)]
    runs = ((value[start:end], _font(sheet, row, column, index)) for (start, index), (end, _) in pairwise(changes))
    shown = ((text, font) for text, font in runs if text and not font.struck_out)
    return marks.joined((marks.symbols(text, font.name), _SCRIPTS.get(font.escapement)) for text, font in shown)
