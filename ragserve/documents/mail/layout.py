"""How a message is laid out as blocks, whichever kind of file held it."""

from collections.abc import Iterable, Iterator, Mapping

from ragserve.documents.blocks import Block, Heading, Paragraph
from ragserve.documents.source import Metadata, Part
from ragserve.documents.text import webpage

FIELDS = ("From", "To", "Cc", "Date")
_MAX_FIELD_CHARS = 600  # A list of hundreds of recipients would fill passages of its own.


def envelope(subject: str, fields: Mapping[str, str]) -> Iterator[Part]:
    shown = {name: value for name, value in {**fields, "Subject": subject}.items() if value}
    yield Metadata({name.lower(): value for name, value in shown.items()})
    if subject:
        yield Heading(subject, 0)
    lines = (
        f"{name}: {value[:_MAX_FIELD_CHARS]}{'…' * (len(value) > _MAX_FIELD_CHARS)}" for name, value in shown.items()
    )
    yield Paragraph("\n".join(lines))


def html_body(html: Iterable[str]) -> Iterator[Block]:
    """Without the page's own title, which would take the place of the subject."""
    return (block for block in webpage.parse(html) if not (isinstance(block, Heading) and block.level == 0))
