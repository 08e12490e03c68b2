"""PowerPoint slides in the order they are shown, each with its diagrams, charts and speaker's notes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from zipfile import ZipFile

from ragserve.documents.blocks import Block, Heading
from ragserve.documents.markup.archive import elements, integer, open_archive
from ragserve.documents.office.charts import read_chart
from ragserve.documents.office.drawing import Backdrop, read_drawing
from ragserve.documents.office.package import is_on, linked, links, main_part, theme_colours
from ragserve.documents.office.sheets import report_hidden
from ragserve.documents.pdf.geometry import Box
from ragserve.documents.source import SourceFile
from ragserve.documents.visibility import WHITE


def read(source: SourceFile) -> Iterator[Block]:
    with open_archive(source) as archive:
        presentation = main_part(archive, "ppt/presentation.xml")
        targets = links(archive, presentation)
        ids = dict.fromkeys(slide["r:id"] for slide in elements(archive, presentation, "sldId") if "r:id" in slide)
        backdrops = _Backdrops(archive, presentation)
        for number, link in enumerate(map(targets.get, ids), start=1):
            if link is None:
                source.warn(f"slide {number} is missing from the file; save or copy the file again")
                continue
            if not is_on(next(elements(archive, link.part, "sld"), {}), "show"):
                report_hidden(f"slide {number} was", source.warn)
                continue
            backdrop = replace(backdrops.under(link.part), warn=source.warn)
            blocks = list(read_drawing(archive, link.part, number, backdrop))
            title = next((block for block in blocks if isinstance(block, Heading)), Heading("", 1, number))
            yield title
            yield from (block for block in blocks if block != title)
            for part in linked(archive, link.part, "diagramData"):
                yield from read_drawing(archive, part, number)
            for part in linked(archive, link.part, "chart", "chartEx"):
                yield from read_chart(archive, part, number, source.warn)
            for part in linked(archive, link.part, "notesSlide"):
                yield from read_drawing(archive, part, number)


class _Backdrops:
    """Reads each layout and master once."""

    def __init__(self, archive: ZipFile, presentation: str) -> None:
        size = next(elements(archive, presentation, "sldSz"), None)
        self._archive = archive
        frame = Box(0, 0, integer(size, "cx"), integer(size, "cy")) if size else None
        self._read = {"": Backdrop(paper=WHITE, frame=frame)}

    def under(self, part: str, kinds: Sequence[str] = ("slideLayout", "slideMaster")) -> Backdrop:
        """A copy of what a slide has from its layout, or a layout from its master, with its own colours."""
        archive, parent = self._archive, next(iter(linked(self._archive, part, *kinds[:1])), "")
        if parent not in self._read:
            self._read[parent] = self.under(parent, kinds[1:])
            read_drawing(archive, parent, None, self._read[parent])
        shared = self._read[parent]
        colours = shared.colours | theme_colours(archive, part)
        name = "overrideClrMapping" if kinds else "clrMap"
        if name.encode() in archive.read(part):  # It comes after the shapes, and few parts have it.
            colours |= {role: colours.get(key) for role, key in next(elements(archive, part, name), {}).items()}
        return replace(shared, colours=colours, shapes=list(shared.shapes), placeholders=dict(shared.placeholders))
