"""Writes an equation on one line, from Office's markup or MathML: (a+b)/2, x^2, √(n)."""

from dataclasses import dataclass, field

from ragserve.documents.limits import MAX_PIECE_CHARS, check_size
from ragserve.documents.markup.archive import Attributes, Event
from ragserve.documents.markup.marks import grouped

_TOKENS = {"t", "mi", "mn", "mo", "ms", "mtext"}
_NOT_SHOWN = {"annotation", "annotation-xml", "mphantom", "del"}
_SETTINGS = {"chr", "begChr", "endChr", "sepChr", "type"}
# MathML tells the parts of a construct by their order, and Office by their names.
_MATHML_PARTS = {
    "mfrac": ("num", "den"),
    "mroot": ("e", "deg"),
    **dict.fromkeys(("msup", "mover"), ("e", "sup")),
    **dict.fromkeys(("msub", "munder"), ("e", "sub")),
    **dict.fromkeys(("msubsup", "munderover"), ("e", "sub", "sup")),
}
_JOINTS = {"m": "; ", "mtable": "; ", "eqArr": "; ", "mr": ", ", "mtr": ", ", "func": " "}


@dataclass
class _Node:
    name: str
    settings: dict[str, str] = field(default_factory=dict)
    parts: list[tuple[str, str]] = field(default_factory=list)


class Equation:
    """Takes the events inside one equation's element."""

    def __init__(self) -> None:
        self._open = [_Node("")]
        self._chars = 0

    def feed(self, event: Event) -> str | None:
        """The equation's text, once `event` has closed it."""
        kind, name, attributes = event
        self._chars += len(name)
        check_size("one equation", self._chars, MAX_PIECE_CHARS)
        if kind == "start":
            self._start(name, attributes)
        elif kind == "text":
            if self._open[-1].name in _TOKENS:
                self._open[-1].parts.append(("", name))
        else:
            node = self._open.pop()
            if not self._open:
                return _write(node)
            if node.name not in _NOT_SHOWN and not node.name.endswith("Pr"):
                self._open[-1].parts.append((node.name, _write(node)))
        return None

    def _start(self, name: str, attributes: Attributes) -> None:
        if name in _SETTINGS and len(self._open) > 1:  # They stand in the construct's properties.
            self._open[-2].settings[name] = attributes.get("val", "")
        fences = {"begChr": attributes.get("open", "("), "endChr": attributes.get("close", ")"), "sepChr": ","}
        self._open.append(_Node(name, fences if name == "mfenced" else {}))


def _write(node: _Node) -> str:
    texts = [text for _, text in node.parts]
    named = dict(zip(_MATHML_PARTS[node.name], texts, strict=False) if node.name in _MATHML_PARTS else node.parts)
    base = named.get("e", "")
    lower = named.get("sub") or (node.name == "limLow" and named.get("lim"))
    upper = named.get("sup") or (node.name == "limUpp" and named.get("lim"))
    scripts = (f"_{grouped(lower)}" if lower else "") + (f"^{grouped(upper)}" if upper else "")
    match node.name:
        case "f" | "mfrac":
            bar = ", " if node.settings.get("type") == "noBar" else "/"
            return f" {_factor(named.get('num', ''))}{bar}{_factor(named.get('den', ''))} "
        case "rad" | "mroot" | "msqrt":
            radicand = "".join(texts) if node.name == "msqrt" else base
            return f" root({named['deg']}, {radicand})" if named.get("deg") else f"√({radicand.strip()})"
        case "d" | "mfenced":
            inner = node.settings.get("sepChr", "|").join(text.strip() for text in texts)
            return node.settings.get("begChr", "(") + inner + node.settings.get("endChr", ")")
        case "nary":
            return f"{node.settings.get('chr', '∫')}{scripts} {base}"
        case "sPre":
            return f" {scripts} {base}"
        case "acc" | "bar":
            return base + node.settings.get("chr", "\u0302" if node.name == "acc" else "\u0305")
    if scripts:
        return f"{grouped(base) if '/' in base else base.strip()}{scripts} "
    text = _JOINTS.get(node.name, "").join(texts)
    return text if node.name else " ".join(text.split())


def _factor(text: str) -> str:
    """2a below a bar needs brackets, or it would be read as a half of a."""
    text = text.strip()
    return f"({text})" if text[:1].isdigit() and text[-1:].isalpha() else grouped(text)
