"""PowerPoint slides in the order they are shown, each with its diagrams, charts and speaker's notes."""

from collections.abc import Iterator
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
        backdrops: dict[str, Backdrop] = {}
        for number, link in enumerate(map(targets.get, ids), start=1):
            if link is None:
                source.warn(f"slide {number} is missing from the file; save or copy the file again")
                continue
            if not is_on(next(elements(archive, link.part, "sld"), {}), "show"):
                report_hidden(f"slide {number} was", source.warn)
                continue
            layout = next(iter(linked(archive, link.part, "slideLayout")), "")
            if layout not in backdrops:
                backdrops[layout] = _backdrop(archive, presentation, layout)
            shared = backdrops[layout]
            backdrop = replace(shared, shapes=list(shared.shapes), placeholders=dict(shared.placeholders))
            backdrop.warn = lambda text: source.warn(f"slide {number}: {text}")  # noqa: B023 (it is used at once)
            if next(elements(archive, link.part, "overrideClrMapping"), None):
                backdrop.colours, backdrop.paper = {}, None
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


def _backdrop(archive: ZipFile, presentation: str, layout: str) -> Backdrop:
    backdrop = Backdrop(paper=WHITE)
    if size := next(elements(archive, presentation, "sldSz"), None):
        backdrop.frame = Box(0, 0, integer(size, "cx"), integer(size, "cy"))
    for master in linked(archive, layout, "slideMaster") if layout else ():
        backdrop.colours = theme_colours(archive, master)
        roles = next(elements(archive, master, "clrMap"), {})
        roles = next(elements(archive, layout, "overrideClrMapping"), roles)
        backdrop.colours |= {role: backdrop.colours.get(name) for role, name in roles.items()}
        for part in (master, layout):
            read_drawing(archive, part, None, backdrop)
    for shape in (*backdrop.shapes, *backdrop.placeholders.values()):
        shape.blocks = []
    return backdrop
