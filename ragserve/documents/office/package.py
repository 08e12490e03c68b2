"""What DOCX, PPTX and XLSX share: parts linked by relationships."""

import posixpath
from dataclasses import dataclass
from itertools import pairwise
from zipfile import ZipFile

from ragserve.documents.errors import corrupt
from ragserve.documents.markup.archive import Attributes, elements, events, resolve
from ragserve.documents.visibility import Colour, parse_colour


@dataclass(frozen=True)
class Link:
    """`kind` is the last word of the relationship's type, such as `slide` or `styles`."""

    kind: str
    part: str


def _relationships(archive: ZipFile, part: str) -> list[Attributes]:
    folder, name = posixpath.split(part)
    listing = posixpath.join(folder, "_rels", f"{name}.rels")
    found = elements(archive, listing, "Relationship") if listing in archive.NameToInfo else ()
    return [link for link in found if link.keys() >= {"Id", "Type", "Target"}]


def links(archive: ZipFile, part: str) -> dict[str, Link]:
    """The parts that `part` refers to, by relationship id."""
    found = {
        link["Id"]: Link(link["Type"].rpartition("/")[2], resolve(part, link["Target"]))
        for link in _relationships(archive, part)
    }
    return {key: link for key, link in found.items() if link.part in archive.NameToInfo}


def addresses(archive: ZipFile, part: str) -> dict[str, str]:
    """Where the hyperlinks in `part` lead, by relationship id."""
    return {link["Id"]: link["Target"] for link in _relationships(archive, part) if link["Type"].endswith("/hyperlink")}


def linked(archive: ZipFile, part: str, *kinds: str) -> list[str]:
    """The parts of these kinds that `part` refers to."""
    return sorted({link.part for link in links(archive, part).values() if link.kind in kinds})


def main_part(archive: ZipFile, usual: str) -> str:
    part = next(iter(linked(archive, "", "officeDocument")), usual)
    if posixpath.dirname(part) != posixpath.dirname(usual) or part not in archive.NameToInfo:
        raise corrupt(f"it has no {usual}, so its suffix may be wrong")
    return part


def is_on(attributes: Attributes, name: str = "val", default: bool = True) -> bool:
    """An element such as `<strike/>` switches its property on, unless its value says otherwise."""
    return attributes[name] not in ("0", "false", "off", "none") if name in attributes else default


def theme_colours(archive: ZipFile, part: str) -> dict[str, Colour]:
    """Those of the theme that `part` uses, by name."""
    colours: dict[str, Colour] = {}
    for theme in linked(archive, part, "theme"):
        tags = (event for event in events(archive, theme, {"extraClrSchemeLst", "fmtScheme"}) if event[0] == "start")
        for (_, name, _), (_, inner, attributes) in pairwise(tags):
            if inner in ("srgbClr", "sysClr") and name.startswith(("dk", "lt", "accent")):
                colours[name] = parse_colour(attributes.get("lastClr") or attributes.get("val", ""))
    return colours
