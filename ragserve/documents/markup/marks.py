"""How marks are spelt in plain text, the same in every format: scripts, symbols, links, list numbers and equations."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from ragserve.documents.markup.tree import Node

Script = Literal["super", "sub"] | None

TICKED, UNTICKED = "☒", "☐"
SCRIPTS: dict[str, Script] = dict.fromkeys(("sup", "super", "superscript"), "super")
SCRIPTS |= dict.fromkeys(("sub", "subscript"), "sub")

_ORDINAL_ENDINGS = {"st", "nd", "rd", "th", "er", "re", "ère", "ème", "e", "o", "a", "º", "ª"}
_ONE_TERM = re.compile(r"[-+−]?[\w.,]+[-+−]?|[-+−]|\([^()]*\)")
_STANDS_APART = re.compile(r"[^\w\s+−-]+|\[.*\]|TM|SM")  # ®, *, [12]
_NUMERATOR = re.compile(r"(\d?)\^(\d+)[/⁄]$")
_MAX_ADDRESS_CHARS = 300
_SCHEME = re.compile(r"^(https?://|mailto:|tel:)", re.IGNORECASE)

# Adobe's Symbol font from 0x20 to 0x7E, and from 0xA1 on.
_SYMBOL_LOW = " !∀#∃%&∋()∗+,−./0123456789:;<=>?≅ΑΒΧΔΕΦΓΗΙϑΚΛΜΝΟΠΘΡΣΤΥςΩΞΨΖ[∴]⊥_‾αβχδεφγηιϕκλµνοπθρστυϖωξψζ{|}∼"
_SYMBOL_HIGH = "ϒ′≤⁄∞ƒ♣♦♥♠↔←↑→↓°±″≥×∝∂•÷≠≡≈…⏐⎯↵ℵℑℜ℘⊗⊕∅∩∪⊃⊇⊄⊂⊆∈∉∠∇®©™∏√⋅¬∧∨⇔⇐⇑⇒⇓◊⟨®©™∑"
SYMBOL_FONTS = {
    "symbol": dict(enumerate(_SYMBOL_LOW, 0x20)) | dict(enumerate(_SYMBOL_HIGH, 0xA1)) | {0xF1: "⟩", 0xF2: "∫"},
    "wingdings": dict.fromkeys(b"\x6f\x70\x71\x72\xa8", UNTICKED)
    | dict.fromkeys(b"\x78\xfd\xfe", TICKED)
    | dict.fromkeys(b"\x6c\x6e\x75\x76\x9f\xa7\xd8", "•")
    | dict(zip(b"\x20\x28\x2a\x4a\x4b\x4c\xa1\xab\xfb\xfc", " ☎✉☺😐☹○★✗✓", strict=True))
    | dict(zip(b"\xdf\xe0\xe1\xe2\xe7\xe8\xe9\xea\xef\xf0", "←→↑↓←→↑↓⇐⇒", strict=True)),
    "wingdings 2": dict.fromkeys(b"\x51\x52\x53\x54", TICKED)
    | dict.fromkeys(b"\x2a\xa3", UNTICKED)
    | {0x20: " ", 0x4F: "✗", 0x50: "✓"},
}
BULLET = "-"
_ROMAN_VALUES = (1000, 900, 500, 400, 100, 90, 50, 40, 10, 9, 5, 4, 1)
_ROMAN_LETTERS = ("M", "CM", "D", "CD", "C", "XC", "L", "XL", "X", "IX", "V", "IV", "I")
_LARGEST_SPELT = 3999
_TOKENS = {"t", "mi", "mn", "mo", "ms", "mtext"}
_NOT_SHOWN = {"annotation", "annotation-xml", "mphantom", "del"}
# MathML tells the parts of a construct by their order, and Office by their names.
_MATHML_PARTS = {
    "mfrac": ("num", "den"),
    "mroot": ("e", "deg"),
    **dict.fromkeys(("msup", "mover"), ("e", "sup")),
    **dict.fromkeys(("msub", "munder"), ("e", "sub")),
    **dict.fromkeys(("msubsup", "munderover"), ("e", "sub", "sup")),
}
_JOINTS = {"m": "; ", "mtable": "; ", "eqArr": "; ", "mr": ", ", "mtr": ", ", "func": " "}


def symbols(text: str, font: str) -> str:
    """What `font` draws for `text`. A picture that has no known character becomes U+FFFD, never a wrong letter."""
    if not (table := SYMBOL_FONTS.get(font.lower())):
        return text
    codes = (code - 0xF000 if 0xF000 <= code <= 0xF0FF else code for code in map(ord, text))
    return "".join(table.get(code, "\ufffd") if 0x20 <= code <= 0xFF else chr(code) for code in codes)


def grouped(term: str) -> str:
    term = term.strip()
    return term if _ONE_TERM.fullmatch(term) else f"({term})"


def attach(before: str, text: str, script: Script) -> str:
    """`before` and then `text`, raised or lowered: 10^6, x_(i+1), but 1st, CO2 and 3/4."""
    term = text.strip()
    if script is None or not term or _STANDS_APART.fullmatch(term):
        return before + text
    space = " " * text[-1].isspace()
    last = before[-1:]
    if script == "super" and last.isdigit() and term in _ORDINAL_ENDINGS:
        return before + term + space
    if script == "sub" and term.isdigit():
        if fraction := _NUMERATOR.search(before, max(0, len(before) - 12)):
            return f"{before[: fraction.start()]}{fraction[1]}{' ' * bool(fraction[1])}{fraction[2]}/{term}{space}"
        if last.isalpha() or last == ")":
            return before + term + space
    return f"{before}{'^' if script == 'super' else '_'}{grouped(term)}{space}"


def resume(before: str, text: str) -> str:
    """What to add to `before`, which ends with a script, so that `text` is not taken for more of that script."""
    runs_on = text[:1].isalnum() and re.search(r"[\^_][-+−]?[\w.,]+$", before[-24:])
    return f" {text}" if runs_on else text


def joined(runs: Iterable[tuple[str, Script]]) -> str:
    text, after_script = "", False
    for run, script in runs:
        text = attach(text, resume(text, run) if after_script and not script else run, script)
        after_script = bool(script)
    return text


def address_after(label: str, address: str) -> str:
    """What follows a link's text: its address, unless the text spells it out."""
    address = address.strip()
    if len(address) > _MAX_ADDRESS_CHARS or address.startswith("mailto:"):
        address = address.partition("?")[0][:_MAX_ADDRESS_CHARS]
    bare = _SCHEME.sub("", address).rstrip("/")
    if not bare or bare.startswith("#") or bare in label:
        return ""
    return f" ({address.removeprefix('mailto:').removeprefix('tel:')})"


def field_address(instruction: str) -> str:
    """The address in a Word field such as `HYPERLINK "https://example.org"`, or nothing."""
    match = re.match(r'\s*HYPERLINK\s+(?:"([^"]*)"|([^\s\\]\S*))', instruction, re.IGNORECASE)
    return (match[1] or match[2] or "").replace("\\\\", "\\") if match else ""


def picture(description: str) -> str:
    """A picture's alternative text. Some programs put the file's name there, which describes nothing."""
    description = " ".join(description.split())
    is_name = re.fullmatch(r"(\S+|.*[/\\].*)\.(png|jpe?g|gif|bmp|svg|tiff?|[ew]mf|webp)", description, re.IGNORECASE)
    return f"[Picture: {description}]" if description and not is_name else ""


def numeral(number: int, style: str) -> str:
    """`style` is the way that the first number is written: 1, 01, a, A, i or I. With none, nothing is shown."""
    if style in ("a", "A") and 0 < number <= _LARGEST_SPELT:
        repeats, letter = divmod(number - 1, 26)
        return chr(ord(style) + letter) * (repeats + 1)
    if style in ("i", "I") and 0 < number <= _LARGEST_SPELT:
        spelt = ""
        for value, letters in zip(_ROMAN_VALUES, _ROMAN_LETTERS, strict=True):
            times, number = divmod(number, value)
            spelt += letters * times
        return spelt if style == "I" else spelt.lower()
    return str(number).zfill(len(style)) if style else ""


@dataclass
class ListLevel:
    """In `pattern`, %1 stands for the number of the outermost level, %2 for the next, and so on."""

    pattern: str = BULLET
    style: str = "1"
    start: int = 1
    all_decimal: bool = False
    restarts: bool = True


@dataclass
class ListCounter:
    """Where one list has got to: files store its numbers as rules, and not as text. Depths count from 0."""

    reached: dict[int, int] = field(default_factory=dict)

    def restart(self, depth: int, number: int) -> None:
        self.reached[depth] = number - 1

    def next_label(self, levels: Mapping[int, ListLevel], depth: int) -> str:
        level = levels.get(depth, ListLevel())
        self.reached[depth] = self.reached.get(depth, level.start - 1) + 1
        for deeper in [other for other in self.reached if other > depth and levels.get(other, level).restarts]:
            del self.reached[deeper]
        label = level.pattern
        for outer in range(min(depth, 9), -1, -1):
            rule = levels.get(outer, ListLevel())
            number = self.reached.setdefault(outer, rule.start)
            label = label.replace(f"%{outer + 1}", numeral(number, "1" if level.all_decimal else rule.style))
        return label


def equation(node: Node) -> str:
    """On one line, from Office's markup or MathML: (a+b)/2, x^2, √(n)."""
    return " ".join(_write(node).split())


def _write(node: Node) -> str:
    if node.name in _TOKENS:
        return node.text
    parts = [(one.name, _write(one)) for one in node if one and one.name not in _NOT_SHOWN and one.name[-2:] != "Pr"]
    settings = {one.name: one.get("val") or one.text for one in node.child(f"{node.name}Pr")}
    if node.name == "mfenced":
        settings = {"begChr": node.get("open", "("), "endChr": node.get("close", ")"), "sepChr": ","}
    texts = [text for _, text in parts]
    named = dict(zip(_MATHML_PARTS[node.name], texts, strict=False) if node.name in _MATHML_PARTS else parts)
    base = named.get("e", "")
    lower = named.get("sub") or (node.name == "limLow" and named.get("lim"))
    upper = named.get("sup") or (node.name == "limUpp" and named.get("lim"))
    scripts = (f"_{grouped(lower)}" if lower else "") + (f"^{grouped(upper)}" if upper else "")
    match node.name:
        case "f" | "mfrac":
            bar = ", " if settings.get("type") == "noBar" else "/"
            return f" {_factor(named.get('num', ''))}{bar}{_factor(named.get('den', ''))} "
        case "rad" | "mroot" | "msqrt":
            radicand = "".join(texts) if node.name == "msqrt" else base
            return f" root({named['deg']}, {radicand})" if named.get("deg") else f"√({radicand.strip()})"
        case "d" | "mfenced":
            inner = settings.get("sepChr", "|").join(text.strip() for text in texts)
            return settings.get("begChr", "(") + inner + settings.get("endChr", ")")
        case "nary":
            return f"{settings.get('chr', '∫')}{scripts} {base}"
        case "sPre":
            return f" {scripts} {base}"
        case "acc" | "bar":
            return base + settings.get("chr", "\u0302" if node.name == "acc" else "\u0305")
    if scripts:
        return f"{grouped(base) if '/' in base else base.strip()}{scripts} "
    return _JOINTS.get(node.name, "").join(texts)


def _factor(text: str) -> str:
    """2a below a bar needs brackets, or it would be read as a half of a."""
    text = text.strip()
    return f"({text})" if text[:1].isdigit() and text[-1:].isalpha() else grouped(text)
