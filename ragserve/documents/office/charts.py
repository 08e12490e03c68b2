"""An Office chart as its titles and a table of the values that it draws."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from zipfile import ZipFile

from ragserve.documents.blocks import Block, Paragraph, Row, Warn
from ragserve.documents.limits import MAX_PIECE_CHARS, check_size
from ragserve.documents.markup.archive import events, integer
from ragserve.documents.office.number_formats import show_number

_ROLES = {"tx": "name", "cat": "label", "xVal": "label", "val": "value", "yVal": "value"}
_NOT_SHOWN = {"extLst", "dLbls", "errBars", "trendline", "Fallback"}


@dataclass
class _Series:
    """The text of each point by its index, for the series' name, labels and values."""

    points: dict[str, dict[int, str]] = field(default_factory=lambda: defaultdict(dict))

    @property
    def name(self) -> str:
        return " ".join(self.points["name"].values())


def read_chart(archive: ZipFile, part: str, page: int | None, warn: Warn | None) -> Iterator[Block]:
    """`warn` is told if the chart keeps no copy of its values."""
    check_size("a chart", archive.getinfo(part).file_size, 8 * MAX_PIECE_CHARS)
    titles, all_series = _parse(archive, part)
    yield from (Paragraph(title, page) for title in titles if title.strip())
    drawn = [series for series in all_series if series.points["value"]]
    if warn and not drawn:
        warn("a chart's values could not be read; add them to the file as a table")
    sharing_labels: dict[tuple[tuple[int, str], ...], list[_Series]] = defaultdict(list)
    for series in drawn:
        sharing_labels[tuple(series.points["label"].items())].append(series)
    for pairs, group in sharing_labels.items():
        labels = dict(pairs)
        yield Row(["Category", *(series.name or "Value" for series in group)], page, is_header=True)
        for index in sorted({index for series in group for index in series.points["value"]}):
            values = (series.points["value"].get(index, "") for series in group)
            yield Row([labels.get(index, str(index + 1)), *values], page)
        yield Paragraph("", page)


def _parse(archive: ZipFile, part: str) -> tuple[list[str], list[_Series]]:
    titles, all_series = [""], []
    series: _Series | None = None
    role = element = number_format = text = ""
    index = 0
    for event in events(archive, part, _NOT_SHOWN):
        match event:
            case "start", "ser", _:
                all_series.append(series := _Series())
            case "end", "ser", _:
                series = None
            case "start", name, _ if name in _ROLES:
                role, number_format, index = _ROLES[name], "", 0
            case "end", name, _ if name in _ROLES:
                role = ""
            case "start", "pt", attributes:
                index = integer(attributes, "idx")
            case "start", name, _:
                element, text = name, ""
            case "text", data, _ if element in ("v", "t", "formatCode"):
                text += data
            case "end", "formatCode", _:
                number_format = text
            case "end", "v" | "t", _ if series is None:
                titles[-1] += text
            case "end", "v", _ if series and role:
                with suppress(ValueError):
                    text = show_number(float(text), number_format, from_1904=False) if number_format else text
                inner = series.points[role].get(index)  # Labels on several levels are listed from the innermost.
                series.points[role][index] = f"{text} {inner}" if inner else text
            case "end", "p" | "title", _:
                titles.append("")
    return titles, all_series
