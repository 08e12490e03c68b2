"""Outlook's messages: properties in a compound file, with attachments and attached messages."""

import io
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Any

import olefile

from ragserve.documents.blocks import Heading, InnerFile, Metadata, Paragraph, Part, SourceFile
from ragserve.documents.limits import MAX_ATTACHMENT_DEPTH, check_depth, corrupt, locked
from ragserve.documents.mail import eml
from ragserve.documents.markup.archive import OLE_SIGNATURE
from ragserve.documents.office import rtf
from ragserve.documents.text import webpage
from ragserve.documents.text.plain import decode

# Property ids, from Microsoft's MS-OXPROPS.
_CLASS, _SUBJECT, _SENT, _DELIVERED, _STARTS, _ENDS = 0x001A, 0x0037, 0x0039, 0x0E06, 0x0060, 0x0061
_SENDER_NAME, _SENDER_ADDRESS, _SENDER_SMTP, _SHOWN_TO, _SHOWN_CC = 0x0C1A, 0x0C1F, 0x5D01, 0x0E04, 0x0E03
_BODY, _RTF, _HTML, _HTML_CODE_PAGE, _CODE_PAGE = 0x1000, 0x1009, 0x1013, 0x3FDE, 0x3FFD
_NAME, _ADDRESS, _SMTP, _RECIPIENT_TYPE = 0x3001, 0x3003, 0x39FE, 0x0C15
_DATA, _SHORT_FILE_NAME, _FILE_NAME, _CONTENT_ID = 0x3701, 0x3704, 0x3707, 0x3712
_ATTACHED_MESSAGE = "__substg1.0_3701000D"
_COPIES = 4  # Of an attachment, while olefile joins its sectors.
_PROPERTIES = "__properties_version1.0"
# Windows' numbers for the encodings that have no label of the form windows-N.
_LABELS = {65001: "utf-8", 1200: "utf-16le", 932: "shift_jis", 936: "gbk", 949: "euc-kr", 950: "big5", 20866: "koi8-r"}
_LABELS |= {50220: "iso-2022-jp", 51932: "euc-jp", 51949: "euc-kr", 54936: "gb18030"}
_LABELS |= {28590 + part: f"iso-8859-{part}" for part in range(1, 16)}


def read(source: SourceFile) -> Iterator[Part]:
    if source.head(len(OLE_SIGNATURE)) != OLE_SIGNATURE:  # Other mail programs use the suffix for plain messages.
        yield from eml.read(source)
        return
    with olefile.OleFileIO(source.file, raise_defects=olefile.DEFECT_INCORRECT) as file:
        if not file.exists(_PROPERTIES):
            raise corrupt("it is not an Outlook message")
        yield from _message(_Object(file, file.root, [], 32, source), depth=0)


class _Object:
    """A message, recipient or attachment. Its numbers are in one stream, after a header; each text has its own."""

    def __init__(self, file: olefile.OleFileIO, entry: Any, path: list[str], header: int, source: SourceFile) -> None:
        self.source, self._file, self._entry, self._path = source, file, entry, path
        table = self._stream(_PROPERTIES)[header:]
        rows = struct.iter_unpack("<HH4xQ", table[: len(table) // 16 * 16])
        self.numbers = {key: value & 0xFFFFFFFF if kind == 3 else value for kind, key, value in rows}

    def children(self, prefix: str, header: int = 8) -> list["_Object"]:
        entries = sorted((kid for kid in self._entry.kids if kid.name.startswith(prefix)), key=lambda kid: kid.name)
        return [_Object(self._file, kid, [*self._path, kid.name], header, self.source) for kid in entries]

    def binary(self, key: int) -> bytes:
        return self._stream(f"__substg1.0_{key:04X}0102")

    def size_bytes(self, key: int) -> int:
        return getattr(self._entry.kids_dict.get(f"__substg1.0_{key:04x}0102"), "size", 0)

    def text(self, key: int) -> str:
        if wide := self._stream(f"__substg1.0_{key:04X}001F"):
            return wide.decode("utf-16-le", "replace").rstrip("\0")
        return decode(self._stream(f"__substg1.0_{key:04X}001E").rstrip(b"\0"), self.label(_CODE_PAGE), self.source)

    def label(self, key: int) -> str:
        code_page = self.numbers.get(key, 0)
        return _LABELS.get(code_page, f"windows-{code_page}")

    def time(self, key: int) -> str:
        with suppress(KeyError, OverflowError):
            since = timedelta(microseconds=self.numbers[key] // 10)
            return (datetime(1601, 1, 1, tzinfo=UTC) + since).isoformat(" ", "minutes")
        return ""

    def _stream(self, name: str) -> bytes:
        exists = name.lower() in self._entry.kids_dict
        return bytes(self._file.openstream([*self._path, name]).read()) if exists else b""


def _message(message: _Object, depth: int) -> Iterator[Part]:
    check_depth(depth, MAX_ATTACHMENT_DEPTH)
    if message.text(_CLASS).lower() in ("ipm.note.smime", "ipm.note.rpmsg.microsoft.voicemail"):
        raise locked()
    yield from eml.envelope(message.text(_SUBJECT), _fields(message))
    source, label = message.source, message.label(_HTML_CODE_PAGE)
    html = message.text(_HTML) or decode(message.binary(_HTML).rstrip(b"\0"), label, source)
    yield from _body(message, html)
    for attachment in message.children("__attach_version1.0_"):
        name = next(filter(None, map(attachment.text, (_FILE_NAME, _SHORT_FILE_NAME, _NAME))), "attachment")
        if _COPIES * attachment.size_bytes(_DATA) > source.options.worker_bytes:
            source.warn(f"attachment {name}: too large: it does not fit in memory; save it as a file")
            continue
        content = attachment.binary(_DATA)
        inner = [found for found in attachment.children(_ATTACHED_MESSAGE, header=24) if found.text(_CLASS)]
        if inner:
            parts = (part for part in _message(inner[0], depth + 1) if not isinstance(part, Metadata))
            yield from (replace(part, level=part.level + 1) if isinstance(part, Heading) else part for part in parts)
        elif name.endswith(".rpmsg"):
            raise locked()
        elif message.text(_CLASS).endswith(".MultipartSigned"):  # The whole message is inside its one attachment.
            yield InnerFile("signed message.eml", io.BytesIO(content))
        elif not content:
            source.warn(f"attachment {name}: its content is not in the message; save it as a file")
        elif f"cid:{attachment.text(_CONTENT_ID) or ' '}" not in html:  # Not a logo in the body.
            yield InnerFile(name, io.BytesIO(content))


def _fields(message: _Object) -> dict[str, str]:
    def person(name: str, *addresses: str) -> str:
        address = next((address for address in addresses if "@" in address), name)  # Exchange has others.
        return f"{name} <{address}>" if name not in ("", address) else address

    def recipients(kind: int) -> str:
        found = (one for one in message.children("__recip_version1.0_") if one.numbers.get(_RECIPIENT_TYPE) == kind)
        return ", ".join(person(one.text(_NAME), one.text(_SMTP), one.text(_ADDRESS)) for one in found)

    return {
        "From": person(message.text(_SENDER_NAME), message.text(_SENDER_SMTP), message.text(_SENDER_ADDRESS)),
        "To": recipients(1) or message.text(_SHOWN_TO),
        "Cc": recipients(2) or message.text(_SHOWN_CC),
        "Date": message.time(_SENT) or message.time(_DELIVERED),
        "Starts": message.time(_STARTS),
        "Ends": message.time(_ENDS),
    }


def _body(message: _Object, html: str) -> Iterator[Part]:
    """The richest form there is, since the plain one shows struck text like any other."""
    if html:
        yield from webpage.parse([html], message.source.warn, is_own_file=False)
    elif packed := message.binary(_RTF):
        from compressed_rtf import decompress

        yield from rtf.read(replace(message.source, file=io.BytesIO(decompress(packed))))
    else:
        yield Paragraph(message.text(_BODY))
