"""Reads the small text files that evaluation takes: questions, relevance judgements and traces."""

import csv
from pathlib import Path

from ragserve.documents import UnreadableError
from ragserve.documents.text.plain import open_text
from ragserve.errors import UsageError


def read_text(path: Path) -> str:
    """The file's text, whatever its encoding and line ends."""

    def refuse(doubt: str) -> None:
        raise UsageError(f"{path}: {doubt}")

    try:
        with open_text(path, warn=refuse) as file:
            return file.read()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror or 'give a regular file'}") from error
    except UnreadableError as error:
        raise UsageError(f"{path} is not a text file; save it as UTF-8 text") from error


def read_rows(path: Path) -> list[tuple[int, list[str]]]:
    """Each row that holds anything, with its line number. Cells may be separated by tabs, semicolons or commas."""
    lines = read_text(path).split("\n")
    separator = next((mark for mark in "\t;|" if 2 * sum(mark in line for line in lines) > sum(map(bool, lines))), ",")
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise UsageError(f"{path}, line {reader.line_num}: {error}; save the file as CSV") from error
    return [(line, cells) for line, cells in rows if any(cells)]
