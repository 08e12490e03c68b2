"""What a Word document's styles and numbering say about its text: headings, clause numbers, type and colours."""

import re
from collections import defaultdict
from dataclasses import replace
from zipfile import ZipFile

from ragserve.documents.markup.archive import Attributes, events, integer
from ragserve.documents.markup.numbering import BULLET, ListCounter, ListLevel
from ragserve.documents.office.package import is_on, linked

Properties = dict[str, Attributes]
"""The attributes of each element in `PROPERTIES` that a style, paragraph or run has."""

PROPERTIES = {"outlineLvl", "numId", "ilvl", "strike", "dstrike", "vanish", "vertAlign", "rFonts", "position"}
PROPERTIES |= {"b", "sz", "color", "shd", "highlight"}
_HEADING_NAME = re.compile(r"heading ([1-9])|title", re.IGNORECASE)
_BODY_OUTLINE_LEVEL = 9
_MAX_INHERITANCE = 20
_NUMERALS = {"lowerLetter": "a", "upperLetter": "A", "lowerRoman": "i", "upperRoman": "I", "decimalZero": "01"}
_NUMERALS["none"] = ""
_NOT_IN_FORCE = {"pPrChange", "rPrChange", "latentStyles", "Choice"}


def heading_level(properties: Properties) -> int | None:
    level = integer(properties.get("outlineLvl", {}), "val", _BODY_OUTLINE_LEVEL)
    return level + 1 if level < _BODY_OUTLINE_LEVEL else None


def read_styles(archive: ZipFile, document: str) -> dict[str, Properties]:
    """Each style's properties, inherited ones included, by its id. The id "" stands for a paragraph with no style."""
    own: dict[str, Properties] = defaultdict(dict)
    parents: dict[str, str] = {}
    style = usual = ""
    is_table = False
    for part in linked(archive, document, "styles"):
        for event in events(archive, part, _NOT_IN_FORCE):
            match event:
                case "start", "style", attributes:
                    style = attributes.get("styleId", "")
                    if attributes.get("type") == "paragraph" and is_on(attributes, "default", default=False):
                        usual = style
                    is_table = attributes.get("type") == "table"
                case "start", "shd", attributes if is_table:  # It may shade any part of the table.
                    own[style]["shd"] = {"fill": "varies"}
                # Word translates the ids (`berschrift1`) but never the names. The title is one level above heading 1.
                case "start", "name", {"val": name} if match := _HEADING_NAME.fullmatch(name):
                    own[style]["outlineLvl"] = {"val": str(int(match[1] or 0) - 1)}
                case "start", "basedOn", {"val": parent}:
                    parents[style] = parent
                case "start", name, attributes if name in PROPERTIES and not is_table:
                    own[style][name] = attributes

    def resolved(style: str, depth: int = 0) -> Properties:
        inherited = resolved(parents[style], depth + 1) if style in parents and depth < _MAX_INHERITANCE else {}
        if heading_level(inherited) == 0:  # A subtitle is no second title.
            del inherited["outlineLvl"]
        return inherited | own.get(style, {})

    styles = {style: resolved(style) for style in {*own, *parents}}
    return styles | {"": own[""] | styles.get(usual, {})}


class Numbering:
    """Counts a document's numbered paragraphs as they go by. Lists that share a definition share one count."""

    def __init__(self, archive: ZipFile, document: str) -> None:
        self._definitions: dict[str, dict[int, ListLevel]] = defaultdict(dict)
        self._definition_of: dict[str, str] = {}
        self._overrides: dict[str, dict[int, ListLevel]] = defaultdict(dict)
        self._restarts: dict[str, dict[int, int]] = defaultdict(dict)
        self._depth_of_style: dict[str, int] = {}
        self._counters: dict[str, ListCounter] = defaultdict(ListCounter)
        for part in linked(archive, document, "numbering"):
            self._read(archive, part)

    def next_label(self, properties: Properties, style: str) -> str | None:
        """The number or bullet of a paragraph, if it is in a list."""
        number = properties.get("numId", {}).get("val", "0")
        if number == "0":
            return None
        depth = integer(properties.get("ilvl", {}), "val", self._depth_of_style.get(style, 0))
        definition = self._definition_of.get(number, "")
        counter = self._counters[definition]
        if (start := self._restarts[number].pop(depth, None)) is not None:
            counter.restart(depth, start)
        return counter.next_label(self._definitions[definition] | self._overrides[number], depth)

    def _read(self, archive: ZipFile, part: str) -> None:
        levels: dict[int, ListLevel] = {}
        level, owner, depth, is_bullet = ListLevel(), "", 0, False
        defined_by: dict[str, str] = {}  # A definition may only name a list style, which another one defines.
        refers_to: dict[str, str] = {}
        for event in events(archive, part, _NOT_IN_FORCE):
            match event:
                case "start", "abstractNum", {"abstractNumId": owner}:
                    levels = self._definitions[owner]
                case "start", "num", {"numId": owner}:
                    levels = self._overrides[owner]
                case "start", "styleLink", {"val": name}:
                    defined_by[name] = owner
                case "start", "numStyleLink", {"val": name}:
                    refers_to[owner] = name
                case "start", "abstractNumId", {"val": definition}:
                    self._definition_of[owner] = defined_by.get(refers_to.get(definition, ""), definition)
                case "start", "lvlOverride", attributes:
                    depth = integer(attributes, "ilvl")
                case "start", "startOverride", attributes:
                    self._restarts[owner][depth] = integer(attributes, "val")
                case "start", "lvl", attributes:
                    level, depth, is_bullet = ListLevel(), integer(attributes, "ilvl"), False
                case "start", "start", attributes:
                    level.start = integer(attributes, "val")
                case "start", "numFmt", {"val": name}:
                    level.style, is_bullet = _NUMERALS.get(name, "1"), name == "bullet"
                case "start", "lvlText", attributes:
                    level.pattern = attributes.get("val", "")[:100]
                case "start", "isLgl", _:
                    level.all_decimal = True
                case "start", "lvlRestart", {"val": "0"}:
                    level.restarts = False
                case "start", "pStyle", {"val": style}:
                    self._depth_of_style[style] = depth
                case "end", "lvl", _:
                    levels[depth] = replace(level, pattern=BULLET) if is_bullet else level
