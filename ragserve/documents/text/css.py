"""The part of a page's CSS that changes what its text says: what is hidden, struck, raised, large or set apart."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

_DECLARATION = re.compile(
    r"(?<![\w-])(display|visibility|opacity|vertical-align|text-decoration|list-style-type|font-size|font-weight|"
    r"color|background|float|position|(?:margin|padding)-(?:left|right))(?:-line|-color|-image)?\s*:\s*([^;!]*)"
)
_COMMENT = re.compile(r"/\*.*?(\*/|$)|<!--|-->", re.DOTALL)
_SIMPLE_SELECTOR = re.compile(r"[.#]?[\w-]+|>")
_PLAIN_SELECTOR = re.compile(r"[\w\s.#>-]+")
_LENGTH = re.compile(r"(\d*\.?\d+)(px|pt|r?em|%)?")
_POINTS = {"px": 0.75, "pt": 1, "rem": 12, "small": 10, "medium": 12, "large": 14, "x-large": 18, "xx-large": 24}
_MAX_STEPS = 30
SIDES = ("margin-left", "margin-right", "padding-left", "padding-right")

Path = Sequence[set[str]]


class StyleSheet:
    """Rules that select by tag, class, id and ancestry, and each element's own `style`. `@media` rules never apply."""

    def __init__(self) -> None:
        self.has_unread_fills = False
        """A rule that is not applied, or a sheet in another file, may paint behind any text."""
        self._rules: dict[str, list[tuple[tuple[int, ...], Path, dict[str, str]]]] = defaultdict(list)
        self._count = 0
        self._showing: set[str] = set()  # Named in a rule that shows things, and that may apply at some time.

    def add_sheet(self, sheet: str) -> None:
        depth = 0
        selectors = ""
        self.has_unread_fills |= "@import" in sheet
        for text, brace in re.findall(r"([^{}]*)([{}]|$)", _COMMENT.sub("", sheet)):
            if brace == "{":
                depth, selectors = depth + 1, text.rpartition(";")[2]
            elif brace:
                depth = max(depth - 1, 0)
                declarations = _declarations(text)
                for selector in selectors[:4096].split(",") if declarations else ():
                    self._add_rule(selector, dict(declarations), is_conditional=depth > 0)

    def of(self, path: Path, attributes: Mapping[str, str]) -> dict[str, str]:
        """`path` holds the `names` of each open element, from the outermost to this one."""
        style: dict[str, str] = {}
        rules = (rule for name in path[-1] & self._rules.keys() for rule in self._rules[name][-_MAX_STEPS:])
        for _, _, declarations in sorted([rule for rule in rules if _selects(rule[1], path[-_MAX_STEPS:])]):
            style |= declarations
        if style.get("display") == "none" and not self._showing.isdisjoint(path[-1]):
            del style["display"]
        return style | _declarations(attributes["style"]) if "style" in attributes else style

    def _add_rule(self, selector: str, declarations: dict[str, str], is_conditional: bool) -> None:
        steps = [set(_SIMPLE_SELECTOR.findall(step)) for step in selector.replace(">", " > ").split()]
        if declarations.get("display", "none") != "none" and steps:
            self._showing.update(name for name in steps[-1] if name[0] in ".#" or len(steps[-1]) == 1 < len(steps))
        if is_conditional or not (steps and _PLAIN_SELECTOR.fullmatch(selector) and all(steps)):
            self.has_unread_fills |= "background" in declarations and ":hover" not in selector
            return
        for fading in ("visibility", "opacity"):  # In a sheet, these start animations.
            declarations.pop(fading, None)
        self._count += 1
        weights = Counter(name[0] for step in steps for name in step)
        rank = (weights["#"], weights["."], weights.total(), self._count)
        self._rules[min(steps[-1])].append((rank, steps, declarations))


def names(tag: str, attributes: Mapping[str, str]) -> set[str]:
    """The simple selectors that an element answers to."""
    return {tag, f"#{attributes.get('id', '')}", *(f".{name}" for name in attributes.get("class", "").split())}


def _selects(steps: Path, path: Path) -> bool:
    if not (path and steps[-1] <= path[-1]):
        return False
    depth, is_child = len(path) - 1, False
    for step in reversed(steps[:-1]):
        if step == {">"}:
            is_child = True
            continue
        candidates = range(depth - 1, max(depth - 2, -1) if is_child else -1, -1)
        depth, is_child = next((above for above in candidates if step <= path[above]), -1), False
        if depth < 0:
            return False
    return True


def is_invisible(style: Mapping[str, str]) -> bool:
    return style.get("display") == "none" or style.get("visibility") == "hidden" or style.get("opacity") == "0"


def points(size: str, inherited: float) -> float:
    if match := _LENGTH.fullmatch(size):
        return float(match[1]) * {"em": inherited, "%": inherited / 100}.get(match[2], _POINTS.get(match[2], 1))
    return _POINTS.get(size, inherited or _POINTS["medium"])


def _declarations(text: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for name, value in _DECLARATION.findall(text.lower()):
        found[name] = found[name] if "url(" in found.get(name, "") else value.strip()  # A picture covers a colour.
    return found
