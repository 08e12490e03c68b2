"""PowerPoint's slides in the order they are shown, each with its diagrams, charts and speaker's notes."""

from collections.abc import Iterator
from functools import cache

from ragserve.documents import visibility
from ragserve.documents.blocks import Block, SourceFile
from ragserve.documents.markup.archive import Member, open_archive
from ragserve.documents.markup.tree import Node, is_on
from ragserve.documents.office.drawing import NOT_SHOWN, Drawing, Theme, read_chart, under_title
from ragserve.documents.pdf.geometry import Box


def read(source: SourceFile) -> Iterator[Block]:
    with open_archive(source) as archive:
        presentation = archive.main("ppt/presentation.xml")
        size = (root := presentation.xml({"defaultTextStyle", "extLst"})).find("sldSz")
        blank = Drawing(frame=Box(0, 0, size.number("cx"), size.number("cy")) if size else None)

        def begin(part: Member, root: Node, *kinds: str) -> Drawing:
            """What a slide has from its layout, or a layout from its master, with its own colours."""
            drawing = next((drawn(parent, *kinds[1:]) for parent in part.linked(*kinds[:1])), blank).copy()
            theme = drawing.theme.under(part)
            roles = (own := root.child("clrMap", "clrMapOvr")).child("overrideClrMapping") or own
            drawing.theme = Theme(theme | {role: theme.get(name) for role, name in roles.attributes.items()})
            return drawing

        @cache
        def drawn(part: Member, *kinds: str) -> Drawing:
            root = part.xml({"p", "cNvPr", "timing", *NOT_SHOWN})
            (drawing := begin(part, root, *kinds)).read(part, None, root)
            return drawing

        slides = {slide.get("r:id"): presentation.target(slide) for slide in root.all("sldId") if slide.get("r:id")}
        for number, slide in enumerate(slides.values(), start=1):
            if not slide:
                source.warn(f"slide {number} is missing from the file; save or copy the file again")
            elif not is_on((root := slide.xml(NOT_SHOWN)).get("show", "1")):
                visibility.report_hidden(f"slide {number} was", source.warn)
            else:
                drawing = begin(slide, root, "slideLayout", "slideMaster")
                yield from under_title(drawing.read(slide, number, root), number)
                for part in _shown(slide, "diagramData"):
                    yield from Drawing().read(part, number)
                for part in _shown(slide, "chart", "chartEx"):
                    yield from read_chart(part, number)
                for part in slide.linked("notesSlide"):
                    yield from Drawing().read(part, number)


def _shown(slide: Member, *kinds: str) -> list[Member]:
    """The slide's parts of these kinds, but for those whose frame or group is hidden."""

    def hidden(group: Node) -> Iterator[Member]:
        for shape in group.all("graphicFrame", "grpSp"):
            is_hidden = shape.find("cNvPr").is_on("hidden")
            yield from map(slide.target, shape.all("chart", "relIds")) if is_hidden else hidden(shape)

    parts = slide.linked(*kinds)
    left_out = set(hidden(slide.xml({"sp", "tbl"}))) if parts else ()
    return [part for part in parts if part not in left_out]
