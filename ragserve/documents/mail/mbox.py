"""Mailboxes, a message at a time. Each message is an inner file, and its number is its page."""

import re
from collections.abc import Iterator
from functools import partial
from tempfile import SpooledTemporaryFile

from ragserve.documents.blocks import InnerFile, SourceFile
from ragserve.documents.limits import CHUNK, corrupt
from ragserve.units import MIB

# Not every program escapes a body's line that starts with "From", so the time of arrival must be there too.
_SEPARATOR = re.compile(
    rb"From .*\b(Mon|Tue|Wed|Thu|Fri|Sat|Sun)\b.{0,20}\d:\d\d.{0,40}\n|From ([^ \n]*@[^ \n]*|-|MAILER-DAEMON)? *\r?\n"
)
_HEADER = re.compile(rb"[!-9;-~]+:")
_ESCAPED = re.compile(rb">+From ")


def is_mailbox(head: bytes) -> bool:
    first, _, rest = head.lstrip(b"\xef\xbb\xbf\r\n").partition(b"\n")
    return bool(_SEPARATOR.match(first[:300] + b"\n") and _HEADER.match(rest))


def read(source: SourceFile) -> Iterator[InnerFile]:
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
