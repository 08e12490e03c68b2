"""Says which table, list or section a passage carries on from the passage before it."""

import re
from typing import Protocol

from ragserve.records import ExtentKind, TextBlock

LIST_ITEM = re.compile(
    r"^[ \t]*(?:[-*+•◦▪‣–☐☑☒]|(?:Step )?\d{1,3}[.):]|\(?(?:[a-z]|[ivx]+|\d+)\)|[a-z]\.)[ \t]|^\d{1,3}、", re.MULTILINE
)
"""A bullet or number that was typed, in a format that has no lists of its own."""


class PassageText(Protocol):
    @property
    def text(self) -> str: ...

    @property
    def blocks(self) -> tuple[TextBlock, ...]: ...


def continues_list(before: PassageText, passage: PassageText) -> bool:
    """Whether the cut between two passages of one section fell in a list or in code, or straight after its lead-in."""
    closing = before.text.rpartition("\n\n")[2]
    ends_in_list = _last_kind(before) in ("list", "code") or LIST_ITEM.search(f"{closing} ") is not None
    opens_in_list = _first_kind(passage) in ("list", "code") or LIST_ITEM.match(passage.text) is not None
    is_unfinished = not closing.endswith((".", "!", "?", "。")) or closing.rpartition("\n")[2][:-1].isdigit()
    return (opens_in_list and (ends_in_list or closing.endswith((":", "：")))) or (ends_in_list and is_unfinished)


def continues_table(before: PassageText, passage: PassageText) -> bool:
    """Whether one ends and the other opens with rows under the same column names, or under none."""
    kind = _first_kind(passage)
    if kind not in ("table", "rows") or _last_kind(before) != kind:
        return False
    headers = (each.partition("\n")[0].split(" | ") for each in (before.text[before.blocks[-1][0] :], passage.text))
    return kind == "rows" or not set(next(headers)).isdisjoint(next(headers))


def continued(before: PassageText, passage: PassageText) -> tuple[ExtentKind, ...]:
    """What a passage continues, as far as it and the one before it in the same section show."""
    if continues_table(before, passage):
        return "section", "table"
    return ("section", "list") if continues_list(before, passage) else ("section",)


def _first_kind(passage: PassageText) -> str | None:
    return passage.blocks[0][2] if passage.blocks and passage.blocks[0][0] == 0 else None


def _last_kind(passage: PassageText) -> str | None:
    return passage.blocks[-1][2] if passage.blocks and passage.blocks[-1][1] == len(passage.text) else None
