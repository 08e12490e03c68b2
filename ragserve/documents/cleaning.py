"""One spelling for text that looks the same, with nothing that a tokenizer, SQLite or JSON would reject."""

import re
import unicodedata

_LINE_ENDS = "\r\v\f\x85\u2028\u2029"
_SPACES = "\xa0\u2000\u2001\u2002\u2003\u2004\u2005\u2006\u2007\u2008\u2009\u200a\u202f\u205f"
# Joiners (U+200C, U+200D) stay: they change the spelling of Persian, Indic scripts and emoji.
_INVISIBLE = "\xad\u200b\u200e\u200f\u2060\u2061\u2062\u2063\u2064\ufeff\ufffe\uffff"
# What PDFs give for plain letters: ligatures, Chinese radicals, Arabic shapes and punctuation for vertical text.
# Full NFKC would also turn 10² into 102.
_PRINTERS_FORMS = [*range(0xFB00, 0xFB07), *range(0x2F00, 0x2FD6)]
_PRINTERS_FORMS += [*range(0xFB50, 0xFDFC), *range(0xFE10, 0xFE19), *range(0xFE30, 0xFE45), *range(0xFE70, 0xFEFD)]

_REPLACEMENTS = (
    {chr(code): "" for code in (*range(0x20), *range(0x7F, 0xA0), *map(ord, _INVISIBLE))}
    | dict.fromkeys(_LINE_ENDS, "\n")
    | dict.fromkeys(_SPACES, " ")
    | {chr(code): unicodedata.normalize("NFKC", chr(code)) for code in _PRINTERS_FORMS}
)
_TERMINAL_CODE = re.compile(r"\x1b\[[0-9;?]{0,32}[A-Za-z]")
_UNWANTED = re.compile("[" + "".join(sorted(_REPLACEMENTS.keys() - {"\n", "\t"})) + "\ud800-\udfff]")
_MIN_CHARS = 200  # Keys, hashes and tokens are shorter, and people do look for those.
_MIN_CAPITALS = 0.25  # Base64 has 40% or more. Long paths and names have far fewer.
_DIGIT = r"[A-Za-z0-9+/_-]"
_LINE_BREAK = r"(?:\s{1,40}|\\n)"
_RUN = re.compile(
    rf"(?<!{_DIGIT}){_DIGIT}{{60,}}+(?:{_LINE_BREAK}{_DIGIT}{{60,}}+)*"  # Python 3.11.2 gets `)*+` wrong.
    rf"(?:={{1,2}}|{_LINE_BREAK}{_DIGIT}++={{1,2}}(?!\S)|\n{_DIGIT}{{16,}}+$)?",
    re.MULTILINE,
)
_HEXADECIMAL = re.compile(rf"(?:0x)?[0-9a-fA-F]{{{_MIN_CHARS},}}")


def clean_text(text: str) -> str:
    """`text` in NFC with plain spaces, line ends and letters, and without controls or lone surrogates."""
    text = _TERMINAL_CODE.sub("", text.replace("\r\n", "\n"))
    text = _UNWANTED.sub(lambda match: _REPLACEMENTS.get(match[0], "\ufffd"), text)
    return unicodedata.normalize("NFC", text)


def clean_line(text: str) -> str:
    """`text` cleaned and on one line, for a heading or a cell."""
    return " ".join((text if text.isascii() and text.isprintable() else clean_text(text)).split())


def without_encoded_data(text: str) -> str:
    return _RUN.sub(_readable, text) if len(text) >= _MIN_CHARS else text


def _readable(match: re.Match[str]) -> str:
    run = match[0]
    if len(run) < _MIN_CHARS:
        return run
    sample = run[:4096]
    is_base64 = not sample.isupper() and sum(map(str.isupper, sample)) > _MIN_CAPITALS * len(sample)
    return "" if is_base64 or _HEXADECIMAL.match(sample) or "A" * 60 in sample else run
