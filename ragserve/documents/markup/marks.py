"""How marks that carry meaning are spelt in plain text, the same in every format."""

import re
from collections.abc import Iterable
from typing import Literal

Script = Literal["super", "sub"] | None

TICKED, UNTICKED = "☒", "☐"

_ORDINAL_ENDINGS = {"st", "nd", "rd", "th", "er", "re", "ère", "ème", "e", "o", "a", "º", "ª"}
_ONE_TERM = re.compile(r"[-+−]?[\w.,]+[-+−]?|[-+−]|\([^()]*\)")
_STANDS_APART = re.compile(r"[^\w\s+−-]+|\[.*\]|TM|SM")  # ®, *, [12]
_NUMERATOR = re.compile(r"(\d?)\^(\d+)[/⁄]$")
_MAX_ADDRESS_CHARS = 300
_SCHEME = re.compile(r"^(https?://|mailto:|tel:)", re.IGNORECASE)

# Adobe's Symbol font from 0x20 to 0x7E, and from 0xA1 on.
_SYMBOL_LOW = " !∀#∃%&∋()∗+,−./0123456789:;<=>?≅ΑΒΧΔΕΦΓΗΙϑΚΛΜΝΟΠΘΡΣΤΥςΩΞΨΖ[∴]⊥_‾αβχδεφγηιϕκλµνοπθρστυϖωξψζ{|}∼"
_SYMBOL_HIGH = "ϒ′≤⁄∞ƒ♣♦♥♠↔←↑→↓°±″≥×∝∂•÷≠≡≈…⏐⎯↵ℵℑℜ℘⊗⊕∅∩∪⊃⊇⊄⊂⊆∈∉∠∇®©™∏√⋅¬∧∨⇔⇐⇑⇒⇓◊⟨®©™∑"
_SYMBOL_FONTS = {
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


def is_symbol_font(font: str) -> bool:
    return font.lower() in _SYMBOL_FONTS


def symbols(text: str, font: str) -> str:
    """What `font` draws for `text`. A picture that has no known character becomes U+FFFD, never a wrong letter."""
    table = _SYMBOL_FONTS.get(font.lower())
    if table is None:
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
