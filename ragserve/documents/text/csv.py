"""Tables of separated values. The separator is found from the content, whatever the suffix says."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial

from ragserve.documents.blocks import Block, Row, SourceFile
from ragserve.documents.limits import CHUNK, MAX_PIECE_CHARS, check_columns, check_size
from ragserve.documents.text.plain import decoded

_SEPARATORS = "\t;,|"  # A tie goes to the earlier: commas also turn up inside values.
_EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;\t]*\n', re.IGNORECASE)
_FENCE = re.compile(r"```\w*\s*")  # Around a table that was copied from a chat.

csv.field_size_limit(max(csv.field_size_limit(), MAX_PIECE_CHARS))


def read(source: SourceFile) -> Iterator[Block]:
    row_chars = 0
    exhausted = False

    def lines() -> Iterator[str]:
        nonlocal row_chars, exhausted
        while line := file.readline(MAX_PIECE_CHARS + 1):
            row_chars += len(line)
            check_size("one row (is a quote left open?)", row_chars, MAX_PIECE_CHARS)
            yield line
        exhausted = True

    with decoded(source) as file:
        sample = file.read(CHUNK)
        file.seek(0)
        if hint := _EXCEL_HINT.match(sample):
            file.readline()
        separator = hint[1] if hint else max(_SEPARATORS, key=partial(_regularity, sample))
        reader = csv.reader(lines(), delimiter=separator, skipinitialspace=True)
        first_line, above, width = 1, 0, _regularity(sample, separator)[1]
        for cells in reader:
            check_columns(len(cells))
            if exhausted:  # Only inside quotes does the parser ask for a line past its row.
                first_line += bool(hint)
                source.warn(f"a quote on line {first_line} is never closed, so the rest was read as one cell")
            if 1 < above == width < len(cells) and cells[-1].strip():
                source.warn("a row has more cells than the others, so values may be under the wrong names; quote them")
            above = len(cells) * any(cells)
            if not (len(cells) == 1 and _FENCE.fullmatch(cells[0])):
                yield Row(cells)
            row_chars, first_line = 0, reader.line_num + 1


def _regularity(sample: str, separator: str) -> tuple[float, int]:
    """The share of rows that agree on their number of cells, and that number. Zeros if few rows are split."""
    if separator not in sample:
        return 0, 0
    rows = csv.reader(sample.splitlines(keepends=True), delimiter=separator, skipinitialspace=True)
    widths = Counter(len(cells) for cells in rows if "".join(cells).strip())
    tabular = Counter({width: count for width, count in widths.items() if width > 1})
    if not tabular or tabular.total() * 3 < widths.total():
        return 0, 0
    width, count = tabular.most_common(1)[0]
    return count / widths.total(), width
