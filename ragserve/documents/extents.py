"""A passage, and which table, list or section it carries on from the passage before it."""

import re
from dataclasses import dataclass

from ragserve.records import ExtentKind, TextBlock

LIST_ITEM = re.compile(
    r"^[ \t]*(?:[-*+•◦▪‣–☐☑☒]|(?:Step )?\d{1,3}[.):]|\(?(?:[a-z]|[ivx]+|\d+)\)|[a-z]\.)[ \t]|^\d{1,3}、", re.MULTILINE
)
"""A bullet or number that was typed, in a format that has no lists of its own."""
_PIPED_LINES = re.compile(r"(?:^(?=\||[^\n]* \| )[^\n]+(?:\n|\Z)){2,}", re.MULTILINE)


@dataclass(frozen=True)
class Passage:
    """`title` is the document's title and the headings above the text. `page` is also a slide, sheet or record.

    `continues` names what it is part of together with the passage before it.
    """

    text: str
    title: str
    page: int | None
    blocks: tuple[TextBlock, ...] = ()
    continues: tuple[ExtentKind, ...] = ()


def guess_blocks(text: str) -> tuple[TextBlock, ...]:
    """The tables in a text of whose structure nothing is known."""
    tables = _PIPED_LINES.finditer(text) if "|" in text else ()
    return tuple((found.start(), found.start() + len(found[0].rstrip()), "table") for found in tables)


def continues_list(before: Passage, passage: Passage) -> bool:
    """Whether the cut between two passages of one section fell in a list or in code, or straight after its lead-in."""
    closing = before.text.rpartition("\n\n")[2]
    ends_in_list = _last_kind(before) in ("list", "code") or LIST_ITEM.search(f"{closing} ") is not None
    opens_in_list = _first_kind(passage) in ("list", "code") or LIST_ITEM.match(passage.text) is not None
    is_unfinished = not closing.endswith((".", "!", "?", "。")) or closing.rpartition("\n")[2][:-1].isdigit()
    return (opens_in_list and (ends_in_list or closing.endswith((":", "：")))) or (ends_in_list and is_unfinished)


def continued(before: Passage, passage: Passage) -> tuple[ExtentKind, ...]:
    """As far as a passage and the one before it in its section show. A table keeps its column names, or has none."""
    if (kind := _first_kind(passage)) in ("table", "rows") and _last_kind(before) == kind:
        old, new = (text.partition("\n")[0] for text in (before.text[before.blocks[-1][0] :], passage.text))
        if kind == "rows" or set(old.split(" | ")).intersection(new.split(" | ")):
            return "section", "table"
    return ("section", "list") if continues_list(before, passage) else ("section",)


def _first_kind(passage: Passage) -> str | None:
    return passage.blocks[0][2] if passage.blocks and passage.blocks[0][0] == 0 else None


def _last_kind(passage: Passage) -> str | None:
    return passage.blocks[-1][2] if passage.blocks and passage.blocks[-1][1] == len(passage.text) else None
