"""What an OpenDocument file's styles say about its text: what is struck, hidden or large, and how lists count."""

from collections import defaultdict
from itertools import takewhile
from zipfile import ZipFile

from ragserve.documents.markup.archive import Attributes, events, integer
from ragserve.documents.markup.marks import Script
from ragserve.documents.markup.numbering import ListLevel
from ragserve.documents.visibility import WHITE, Colour, is_lost, parse_colour

OUTLINE = " outline"
"""The list style that numbers headings. No style's name can hold a space."""
_MAX_INHERITANCE = 20
_PROPERTIES = {
    *("text-line-through-style", "text-line-through-type", "text-position", "display", "font-name", "font-weight"),
    *("visibility", "font-size", "color", "background-color", "use-window-font-color", "fill"),
}


class OpenStyles:
    def __init__(self, archive: ZipFile, content: str) -> None:
        self.lists: dict[str, dict[int, ListLevel]] = defaultdict(dict)
        self.paper: Colour = WHITE
        self._own: dict[str, dict[str, str]] = defaultdict(dict)
        self._parents: dict[str, str] = {}
        self._resolved: dict[str, Attributes] = {}
        if "styles.xml" in archive.NameToInfo:  # Its automatic styles serve page headers, under names that recur.
            self._read(archive, "styles.xml", {"automatic-styles", "master-styles", "default-style"})
            self._read_paper(archive, "styles.xml")
        self._read_paper(archive, content)
        self._read(archive, content, set())

    def of(self, name: str, depth: int = 0) -> Attributes:
        if name not in self._resolved:
            inherits = name in self._parents and depth < _MAX_INHERITANCE
            inherited = self.of(self._parents[name], depth + 1) if inherits else {}
            self._resolved[name] = {**inherited, **self._own.get(name, {})}
        return self._resolved[name]

    def _read_paper(self, archive: ZipFile, part: str) -> None:
        """If any page or master is not plain white, what lies behind text is not known."""
        for _, name, attributes in takewhile(lambda event: event[1] != "body", events(archive, part, {"styles"})):
            colour = attributes.get("background-color") or attributes.get("fill-color", "transparent")
            is_tinted = colour not in ("transparent", "#ffffff") or attributes.get("fill") in ("bitmap", "gradient")
            is_page = name in ("page-layout-properties", "drawing-page-properties")
            if (is_page and is_tinted) or name in ("image", "custom-shape", "rect", "polygon"):
                self.paper = None

    def _read(self, archive: ZipFile, part: str, skip: set[str]) -> None:
        style, list_style = " ", ""
        for event in events(archive, part, skip):
            match event:
                case "start", "body", _:
                    return
                case "start", "style", {"name": style} as attributes:
                    self._parents[style] = attributes.get("parent-style-name", "")
                case "start", "list-style", attributes:
                    style, list_style = " ", attributes.get("name", "")
                case "start", "outline-style", _:
                    style, list_style = " ", OUTLINE
                case "start", "list-level-style-number" | "outline-level-style", attributes:
                    depth = integer(attributes, "level", 1) - 1
                    self.lists[list_style][depth] = _level(attributes, depth)
                case "start", name, attributes if name.endswith("-properties"):
                    own = attributes.items()
                    self._own[style] |= {
                        key: value for key, value in own if key in _PROPERTIES and value != "transparent"
                    }
                case "end", "style", _:
                    style = " "


def _level(attributes: Attributes, depth: int) -> ListLevel:
    style = attributes.get("num-format", "")
    shown = range(max(depth + 2 - integer(attributes, "display-levels", 1), 1), min(depth, 9) + 2)
    numbers = ".".join(f"%{level}" for level in shown) if style else ""
    pattern = attributes.get("num-prefix", "") + numbers + attributes.get("num-suffix", "")
    style = style if style in ("", "a", "A", "i", "I") else "1"
    return ListLevel(pattern.strip()[:100], style, integer(attributes, "start-value", 1))


def is_shown(properties: Attributes, paper: Colour) -> bool:
    if "color" in properties and properties.get("use-window-font-color", "fill") != "true":
        fill = properties.get("background-color")
        if is_lost(parse_colour(properties["color"]), parse_colour(fill) if fill else paper):
            return False
    strike = properties.get("text-line-through-style") or properties.get("text-line-through-type", "none")
    return strike == "none" and properties.get("display") != "none"


def script_of(properties: Attributes) -> Script:
    position = properties.get("text-position", "0").partition(" ")[0]
    if position == "sub" or position.startswith("-"):
        return "sub"
    return "super" if position.strip("0.%") else None
