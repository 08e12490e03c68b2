"""PowerPoint slides in the order they are shown, each with its diagrams, charts and speaker's notes."""

from collections.abc import Iterator

from ragserve.documents.blocks import Block, Heading
from ragserve.documents.markup.archive import elements, open_archive
from ragserve.documents.office.charts import read_chart
from ragserve.documents.office.drawing import read_drawing
from ragserve.documents.office.package import is_on, linked, links, main_part
from ragserve.documents.office.sheets import report_hidden
from ragserve.documents.source import SourceFile


def read(source: SourceFile) -> Iterator[Block]:
    with open_archive(source) as archive:
        presentation = main_part(archive, "ppt/presentation.xml")
        targets = links(archive, presentation)
        ids = dict.fromkeys(slide["r:id"] for slide in elements(archive, presentation, "sldId") if "r:id" in slide)
        for number, link in enumerate(map(targets.get, ids), start=1):
            if link is None:
                source.warn(f"slide {number} is missing from the file; save or copy the file again")
                continue
            if not is_on(next(elements(archive, link.part, "sld"), {}), "show"):
                report_hidden(f"slide {number} was", source.warn)
                continue
            # Shapes are stored back to front, so the title need not come first.
            titles = (block for block in read_drawing(archive, link.part, number) if isinstance(block, Heading))
            title = next(titles, Heading("", 1, number))
            yield title
            for part in (link.part, *linked(archive, link.part, "diagramData")):
                yield from (block for block in read_drawing(archive, part, number) if block != title)
            for part in linked(archive, link.part, "chart", "chartEx"):
                yield from read_chart(archive, part, number, source.warn)
            for part in linked(archive, link.part, "notesSlide"):
                yield from read_drawing(archive, part, number)
