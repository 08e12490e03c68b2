"""The little of a page's CSS that changes what its text says: what is hidden, struck out or raised."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping

_DECLARATION = re.compile(
    r"(?<![\w-])(display|visibility|vertical-align|text-decoration|list-style-type|font-size)"
    r"(?:-line)?\s*:\s*([^;!]*)"
)
_COMMENT = re.compile(r"/\*.*?(\*/|$)|<!--|-->", re.DOTALL)
_CLASS_SELECTOR = re.compile(r"(\w*)\.([\w-]+)")
_ZERO = re.compile(r"0(\.0*)?(px|pt|em|%)?")


class StyleSheet:
    """Rules for a single class, and each element's own `style`. Other selectors and `@media` rules never apply."""

    def __init__(self) -> None:
        self._rules: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
        self._display_rules: Counter[str] = Counter()

    def add_sheet(self, sheet: str) -> None:
        depth = 0
        selectors = ""
        for text, brace in re.findall(r"([^{}]*)([{}]|$)", _COMMENT.sub("", sheet)):
            if brace == "{":
                depth, selectors = depth + 1, text.rpartition(";")[2]
            elif brace:
                depth = max(depth - 1, 0)
                self._add_rule(selectors, _declarations(text), is_conditional=depth > 0)

    def of(self, tag: str, attributes: Mapping[str, str]) -> dict[str, str]:
        style: dict[str, str] = {}
        names = attributes.get("class", "").split() if self._rules else []
        for name in names:
            style |= self._rules.get(("", name), {}) | self._rules.get((tag, name), {})
        if sum(self._display_rules[name] for name in names) > 1:  # Another rule may well show it.
            style.pop("display", None)
        return style | _declarations(attributes["style"]) if "style" in attributes else style

    def _add_rule(self, selectors: str, declarations: dict[str, str], is_conditional: bool) -> None:
        if "display" in declarations:
            self._display_rules.update({name for _, name in _CLASS_SELECTOR.findall(selectors[:4096])})
        for fading in ("visibility", "font-size"):  # In a sheet, these start animations or tidy layouts.
            declarations.pop(fading, None)
        for selector in selectors.split(",") if declarations and not is_conditional else ():
            if match := _CLASS_SELECTOR.fullmatch(selector.strip()):
                self._rules[match[1].lower(), match[2]] |= declarations


def is_invisible(style: Mapping[str, str]) -> bool:
    return style.get("display") == "none" or style.get("visibility") == "hidden"


def has_no_size(style: Mapping[str, str]) -> bool:
    return bool(_ZERO.fullmatch(style["font-size"]))


def _declarations(text: str) -> dict[str, str]:
    return {name: value.strip() for name, value in _DECLARATION.findall(text.lower())}
