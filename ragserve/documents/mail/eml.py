"""One Internet message, with its attachments. A web page saved as one file is such a message too."""

import codecs
import mimetypes
import re
import secrets
from collections.abc import Iterator, Mapping
from email import errors, message_from_bytes
from email.header import decode_header
from email.message import Message
from email.utils import parsedate_to_datetime
from functools import partial
from itertools import chain
from tempfile import SpooledTemporaryFile
from typing import cast

from ragserve.documents.blocks import Heading, InnerFile, Metadata, Paragraph, Part, SourceFile
from ragserve.documents.limits import CHUNK, MAX_HELD_BYTES, check_depth, check_size, corrupt, locked
from ragserve.documents.text import webpage
from ragserve.documents.text.plain import decode, named_encoding

_MAX_HEADER_CHARS = 16_384
_MAX_PART_DEPTH = 40
_KEPT_BYTES = 2 * CHUNK
_MARK = secrets.token_hex().encode()  # No message can hold it.
_SIGNATURES = {"application/pgp-signature", "application/pkcs7-signature", "application/x-pkcs7-signature"}
_ENCRYPTED = {"multipart/encrypted", "application/pkcs7-mime", "application/x-pkcs7-mime"}
_DAMAGE = (errors.CloseBoundaryNotFoundDefect, errors.InvalidBase64LengthDefect, errors.InvalidBase64CharactersDefect)
_HEADERS = ("from", "to", "subject", "date", "content-type", "received")
_MAX_FIELD_CHARS = 600  # A list of hundreds of recipients would fill passages of its own.


def read(source: SourceFile) -> Iterator[Part]:
    message = message_from_bytes(_outline(source).removeprefix(b"\xef\xbb\xbf").lstrip())
    if not any(name in message for name in _HEADERS):
        raise corrupt("it does not start with the headers of a message")
    fields = {name: _header(message, name, source) for name in ("From", "To", "Cc", "Date")}
    fields["Date"] = _date(fields["Date"])
    attachments: list[Message] = []
    yield from envelope(_header(message, "Subject", source), fields)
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
            check_size("the message's text", len(outline), MAX_HELD_BYTES)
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
        bodies = [inner for inner in parts if inner.is_multipart() or inner.get_content_subtype() in ("plain", "html")]
        filled = [inner for inner in bodies if inner.is_multipart() or str(inner.get_payload()).strip()]
        return filled[-1:] + [inner for inner in parts if inner.get_content_subtype() == "calendar"]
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


def envelope(subject: str, fields: Mapping[str, str]) -> Iterator[Part]:
    shown = {name: value for name, value in {**fields, "Subject": subject}.items() if value}
    yield Metadata({name.lower(): value for name, value in shown.items()})
    if subject:
        yield Heading(subject, 0)
    lines = (f"{name}: {text[:_MAX_FIELD_CHARS]}{'…' * (len(text) > _MAX_FIELD_CHARS)}" for name, text in shown.items())
    yield Paragraph("\n".join(lines))
