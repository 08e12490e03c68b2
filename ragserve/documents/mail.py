"""Mail with its attachments: Internet messages, mailboxes of them, and Outlook's compound files.

A web page that was saved as one file is an Internet message too.
"""

import codecs
import io
import mimetypes
import re
import secrets
import struct
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from email import errors, message_from_bytes
from email.header import decode_header
from email.message import Message
from email.utils import parsedate_to_datetime
from functools import partial
from itertools import chain
from tempfile import SpooledTemporaryFile
from typing import Any, cast

import olefile

from ragserve.documents import limits
from ragserve.documents.blocks import Heading, InnerFile, Metadata, Paragraph, Part, SourceFile
from ragserve.documents.limits import CHUNK, check_depth, check_size, corrupt, locked
from ragserve.documents.markup.archive import OLE_SIGNATURE
from ragserve.documents.office import rtf
from ragserve.documents.text import webpage
from ragserve.documents.text.plain import decode, named_encoding
from ragserve.units import MIB

_MAX_HEADER_CHARS = 16_384
_MAX_PART_DEPTH = 40
_KEPT_BYTES = 2 * CHUNK
_MARK = secrets.token_hex().encode()  # No message can hold it.
_SIGNATURES = {"application/pgp-signature", "application/pkcs7-signature", "application/x-pkcs7-signature"}
_ENCRYPTED = {"multipart/encrypted", "application/pkcs7-mime", "application/x-pkcs7-mime"}
_DAMAGE = (errors.CloseBoundaryNotFoundDefect, errors.InvalidBase64LengthDefect, errors.InvalidBase64CharactersDefect)
_HEADERS = ("from", "to", "subject", "date", "content-type", "received")
_MAX_FIELD_CHARS = 600  # A list of hundreds of recipients would fill passages of its own.

# Not every program escapes a body's line that starts with "From", so the time of arrival must be there too.
_SEPARATOR = re.compile(
    rb"From .*\b(Mon|Tue|Wed|Thu|Fri|Sat|Sun)\b.{0,20}\d:\d\d.{0,40}\n|From ([^ \n]*@[^ \n]*|-|MAILER-DAEMON)? *\r?\n"
)
_HEADER = re.compile(rb"[!-9;-~]+:")
_ESCAPED = re.compile(rb">+From ")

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


def read_message(source: SourceFile) -> Iterator[Part]:
    message = message_from_bytes(_outline(source).removeprefix(b"\xef\xbb\xbf").lstrip())
    if not any(name in message for name in _HEADERS):
        raise corrupt("it does not start with the headers of a message")
    fields = {name: _header(message, name, source) for name in ("From", "To", "Cc", "Date")}
    fields["Date"] = _date(fields["Date"])
    attachments: list[Message] = []
    yield from _envelope(_header(message, "Subject", source), fields)
    yield from _content(message, _sheets(message, source), attachments, source, depth=0)
    for part in attachments:
        with SpooledTemporaryFile(CHUNK) as file:
            for piece in _in_unicode(part, _payload(part, source)):
                file.write(piece)
            name = _name(part, source)
            yield InnerFile(name.removesuffix(".eml") + ".eml" if part.is_multipart() else name, file)
    if any(isinstance(defect, _DAMAGE) for part in message.walk() for defect in part.defects):
        source.warn("it is cut short or damaged, so a part may be missing; save or copy it again")


def _outline(source: SourceFile) -> bytes:
    """The parser holds many copies of its input, so a line that gives its place stands for the bulk of a long part."""
    outline, kept_bytes, start, end = bytearray(), 0, 0, 0
    for line in chain(iter(partial(source.file.readline, CHUNK), b""), [b""]):
        if not line or line.startswith(b"--"):
            outline += b"%s %d %d\n" % (_MARK, start, end) if start < end else b""
            kept_bytes = 0
        end += len(line)
        if kept_bytes < _KEPT_BYTES or (not outline.endswith(b"\n") and kept_bytes < 2 * _KEPT_BYTES):
            outline += line
            kept_bytes, start = kept_bytes + len(line), end
            check_size("the message's text", len(outline), limits.MAX_HELD_BYTES)
    return bytes(outline)


def _payload(part: Message, source: SourceFile) -> Iterator[bytes]:
    """A part's bytes, decoded a piece at a time."""
    encoding, inner = str(part.get("Content-Transfer-Encoding", "")).strip().lower(), part
    if part.is_multipart():  # An attached message. Against the standard, it may be encoded as a file is.
        inner = _parts(part)[0]
        encoding = "" if inner.keys() else encoding
    del part["Content-Transfer-Encoding"]
    raw = inner.as_bytes() if inner is not part and inner.keys() else cast(bytes, inner.get_payload(decode=True))
    decoder, rest = Message(), b""
    decoder["Content-Transfer-Encoding"], decoder.defects = encoding, part.defects
    for piece in chain(_pieces(raw, source), [b""]):
        if encoding == "base64":  # It is decoded in fours.
            piece, size = rest + b"".join(piece.split()), len(piece)
            piece, rest = (piece[: len(piece) & ~3], piece[len(piece) & ~3 :]) if size else (piece, b"")
        decoder.set_payload(piece.decode("ascii", "surrogateescape"))
        yield cast(bytes, decoder.get_payload(decode=True))


def _pieces(raw: bytes, source: SourceFile) -> Iterator[bytes]:
    file, (first, *rest) = source.file, re.split(_MARK + rb" (\d+) (\d+)\n?", raw)
    yield first
    for start, end, after in zip(map(int, rest[::3]), map(int, rest[1::3]), rest[2::3], strict=True):
        file.seek(start)
        while piece := file.read(min(CHUNK, end - file.tell())) + file.readline(min(CHUNK, end - file.tell())):
            yield piece
        yield from filter(None, [after])


def _content(
    part: Message, sheets: Mapping[str, webpage.Rules], attachments: list[Message], source: SourceFile, depth: int
) -> Iterator[Part]:
    check_depth(depth, _MAX_PART_DEPTH)
    kind = part.get_content_type()
    if kind in _ENCRYPTED:
        raise locked()
    if part.get_content_maintype() == "multipart" and part.is_multipart():
        for inner in _shown_parts(part):
            yield from _content(inner, sheets, attachments, source, depth + 1)
    elif kind in ("message/rfc822", "message/global") and part.is_multipart():
        attachments.append(part)
    elif part.is_multipart():  # A report of delivery, which is all headers.
        yield from (Paragraph(inner.as_string()) for inner in _parts(part))
    elif kind not in _SIGNATURES:
        is_text = kind in ("text/plain", "text/html") or kind.startswith("multipart/")
        if not is_text or part.get_filename() or part.get_content_disposition() == "attachment":
            attachments.append(part)
            return
        text = decode(b"".join(_payload(part, source)), part.get_content_charset(), source)
        html = webpage.parse([text], source.warn, is_own_file=False, sheets=sheets)
        yield from html if kind == "text/html" else [Paragraph(_plain_body(part, text))]


def _sheets(message: Message, source: SourceFile) -> dict[str, webpage.Rules]:
    """The style sheets of a saved page."""
    sheets = {}
    for part in _parts(message)[1:] if message.get_content_subtype() == "related" else ():
        if part.get_content_type() == "text/css" and not _is_enclosure(part):
            name = webpage.sheet_name(str(part["Content-Location"]))
            sheets[name] = webpage.hiding_rules(b"".join(_payload(part, source)))
    return sheets


def _parts(part: Message) -> list[Message]:
    return [inner for inner in part.get_payload() if isinstance(inner, Message)]


def _shown_parts(part: Message) -> list[Message]:
    parts = _parts(part)
    if part.get_content_subtype() == "alternative":
        # Mail programs show the last form, which is the richest: only HTML says what is struck out or in a table.
        files = [inner for inner in parts if inner.get_content_subtype() != "calendar" and _is_enclosure(inner)]
        parts = [inner for inner in parts if inner not in files]  # Scripts attach files here, among the forms.
        bodies = [inner for inner in parts if inner.is_multipart() or inner.get_content_subtype() in ("plain", "html")]
        filled = [inner for inner in bodies if inner.is_multipart() or str(inner.get_payload()).strip()]
        return filled[-1:] + [inner for inner in parts if inner.get_content_subtype() == "calendar"] + files
    if part.get_content_subtype() == "related":  # The others are the body's logos, fonts and styles.
        return parts[:1] + [inner for inner in parts[1:] if _is_enclosure(inner)]
    return parts


def _is_enclosure(part: Message) -> bool:
    if part.get_content_maintype() == "image":
        return part.get_content_disposition() == "attachment" and "content-id" not in part
    return bool(part.get_filename())


def _in_unicode(part: Message, content: Iterator[bytes]) -> Iterator[bytes]:
    """An attached text says its encoding only here."""
    encoding = named_encoding(part.get_content_charset()) if part.get_content_maintype() == "text" else None
    if not encoding or encoding.startswith("utf"):
        return content
    return (text.encode() for text in codecs.iterdecode(content, encoding, "replace"))


def _plain_body(part: Message, text: str) -> str:
    if "-----BEGIN PGP MESSAGE-----" in text[:1000]:
        raise locked()
    if str(part.get_param("format", "")).lower() != "flowed":
        return text
    joint = "" if str(part.get_param("delsp", "")).lower() == "yes" else " "
    return re.sub(r"(?<!\n--) \n(?=[^\n>]) ?", joint, text)  # A line that ends with a space goes on in the next.


def _name(part: Message, source: SourceFile) -> str:
    name = re.split(r"[/\\]", _words(part.get_filename() or "", source))[-1].strip() or "attachment"
    if not re.search(r"\.[A-Za-z]\w{0,7}$", name):
        name += mimetypes.guess_extension(part.get_content_type()) or ""
    return name


def _header(message: Message, name: str, source: SourceFile) -> str:
    return ", ".join(_words(value, source) for key, value in message.raw_items() if key.lower() == name.lower())


def _words(value: str, source: SourceFile) -> str:
    """A header's text, which may be in encoded words or, against the standard, in raw bytes."""
    value = " ".join(value[:_MAX_HEADER_CHARS].split())
    if re.search("[\udc80-\udcff]", value):
        value = decode(value.encode("utf-8", "surrogateescape"), None, source)
    try:
        words = decode_header(value) if value.isascii() else [(value, None)]
    except errors.HeaderParseError:
        return value
    return "".join(word if isinstance(word, str) else decode(word, label, source) for word, label in words)


def _date(text: str) -> str:
    try:
        return parsedate_to_datetime(text).isoformat(" ", "minutes")
    except (ValueError, OverflowError):
        return text


def _envelope(subject: str, fields: Mapping[str, str]) -> Iterator[Part]:
    shown = {name: value for name, value in {**fields, "Subject": subject}.items() if value}
    yield Metadata({name.lower(): value for name, value in shown.items()})
    if subject:
        yield Heading(subject, 0)
    lines = (f"{name}: {text[:_MAX_FIELD_CHARS]}{'…' * (len(text) > _MAX_FIELD_CHARS)}" for name, text in shown.items())
    yield Paragraph("\n".join(lines))


def is_mailbox(head: bytes) -> bool:
    first, _, rest = head.lstrip(b"\xef\xbb\xbf\r\n").partition(b"\n")
    return bool(_SEPARATOR.match(first[:300] + b"\n") and _HEADER.match(rest))


def read_mailbox(source: SourceFile) -> Iterator[InnerFile]:
    """Each message is an inner file, and its number is its page."""
    if not is_mailbox(source.head(CHUNK)):
        raise corrupt('it does not start with a "From" line and a message, as a mailbox does')
    separator, number = b"", 0
    source.file.seek(3 * source.head(3).startswith(b"\xef\xbb\xbf"))
    with SpooledTemporaryFile(MIB) as message:
        for line in iter(partial(source.file.readline, CHUNK), b""):
            if separator and _HEADER.match(line):
                yield from [InnerFile("message.eml", message, number)] * bool(number)
                message.seek(0)
                message.truncate()
                number += 1
            else:
                message.write(separator)
            separator = line if line.startswith(b"From ") and len(line) < 300 and _SEPARATOR.match(line) else b""
            if not separator:
                message.write(line[1:] if line.startswith(b">") and _ESCAPED.match(line) else line)
        yield InnerFile("message.eml", message, number)


def read_outlook(source: SourceFile) -> Iterator[Part]:
    if source.head(len(OLE_SIGNATURE)) != OLE_SIGNATURE:  # Other mail programs use the suffix for plain messages.
        yield from read_message(source)
        return
    with olefile.OleFileIO(source.file, raise_defects=olefile.DEFECT_INCORRECT) as file:
        if not file.exists(_PROPERTIES):
            raise corrupt("it is not an Outlook message")
        yield from _outlook_message(_OutlookObject(file, file.root, [], 32, source), depth=0)


class _OutlookObject:
    """A message, recipient or attachment. Its numbers are in one stream, after a header; each text has its own."""

    def __init__(self, file: olefile.OleFileIO, entry: Any, path: list[str], header: int, source: SourceFile) -> None:
        self.source, self._file, self._entry, self._path = source, file, entry, path
        table = self._stream(_PROPERTIES)[header:]
        rows = struct.iter_unpack("<HH4xQ", table[: len(table) // 16 * 16])
        self.numbers = {key: value & 0xFFFFFFFF if kind == 3 else value for kind, key, value in rows}

    def children(self, prefix: str, header: int = 8) -> list["_OutlookObject"]:
        entries = sorted((kid for kid in self._entry.kids if kid.name.startswith(prefix)), key=lambda kid: kid.name)
        return [_OutlookObject(self._file, kid, [*self._path, kid.name], header, self.source) for kid in entries]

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


def _outlook_message(message: _OutlookObject, depth: int) -> Iterator[Part]:
    check_depth(depth, limits.MAX_ATTACHMENT_DEPTH)
    if message.text(_CLASS).lower() in ("ipm.note.smime", "ipm.note.rpmsg.microsoft.voicemail"):
        raise locked()
    yield from _envelope(message.text(_SUBJECT), _outlook_fields(message))
    source, label = message.source, message.label(_HTML_CODE_PAGE)
    html = message.text(_HTML) or decode(message.binary(_HTML).rstrip(b"\0"), label, source)
    yield from _outlook_body(message, html)
    for attachment in message.children("__attach_version1.0_"):
        name = next(filter(None, map(attachment.text, (_FILE_NAME, _SHORT_FILE_NAME, _NAME))), "attachment")
        if _COPIES * attachment.size_bytes(_DATA) > source.options.worker_bytes:
            source.warn(f"attachment {name}: too large: it does not fit in memory; save it as a file")
            continue
        content = attachment.binary(_DATA)
        inner = [found for found in attachment.children(_ATTACHED_MESSAGE, header=24) if found.text(_CLASS)]
        if inner:
            parts = (part for part in _outlook_message(inner[0], depth + 1) if not isinstance(part, Metadata))
            yield from (replace(part, level=part.level + 1) if isinstance(part, Heading) else part for part in parts)
        elif name.endswith(".rpmsg"):
            raise locked()
        elif message.text(_CLASS).endswith(".MultipartSigned"):  # The whole message is inside its one attachment.
            yield InnerFile("signed message.eml", io.BytesIO(content))
        elif not content:
            source.warn(f"attachment {name}: its content is not in the message; save it as a file")
        elif f"cid:{attachment.text(_CONTENT_ID) or ' '}" not in html:  # Not a logo in the body.
            yield InnerFile(name, io.BytesIO(content))


def _outlook_fields(message: _OutlookObject) -> dict[str, str]:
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


def _outlook_body(message: _OutlookObject, html: str) -> Iterator[Part]:
    """The richest form there is, since the plain one shows struck text like any other."""
    if html:
        yield from webpage.parse([html], message.source.warn, is_own_file=False)
    elif packed := message.binary(_RTF):
        from compressed_rtf import decompress

        yield from rtf.read(replace(message.source, file=io.BytesIO(decompress(packed))))
    else:
        yield Paragraph(message.text(_BODY))
