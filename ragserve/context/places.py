"""What a question names outright: files, pages and clauses; and whether it wants a summary, or the list of documents.

These patterns are all the rules about wording. docs/benchmarks.md gives what each gains.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from ragserve.index.words import content_stems, fold, stems
from ragserve.records import Source, Where
from ragserve.retrieval import Entry, IndexView
from ragserve.retrieval.finding import labelled, likeliest

MOST_DOCUMENTS = 12

_MOST_PAGES, _MOST_REFERENCES, _LISTED = 1000, 2, 100
_UNIT = "(?:page|slide|sheet|seite|folie|página|diapositive)"
_PAGES = re.compile(
    rf"""(?ix) \b (?:{_UNIT}[sn]?|pp?\.) \s* (?P<first>\d{{1,6}})
    (?: \s* (?P<joint>-|–|to|and) \s* (?P<last>\d{{1,6}}) )? \b | \b (?P<end>first|last) \ {_UNIT} \b"""
)
_FILE_NAME = re.compile(r"(?i)\b[\w-]+\.(?:pdf|docx?|xlsx?|pptx?|od[tsp]|md|txt|csv|html?|epub|eml)\b")
_REFERENCE = re.compile(
    r"(?:(?i:\b(?:clause|section|paragraph|article|appendix|annex|schedule|rule|chapter))\s|§\s?)"
    r"(?P<number>\d+(?:\.\d+)*|[A-Z])\b"
)
_SUMMARY = re.compile(
    r"""(?ix) \b (?: summari[sz]e | (?:summary|overview|gist)(?=\ of\b|\W*$) | tl;?dr | (?:main|key)\ points
    | zusammenfass\w+ | résum(?:ez|er) | resumen ) \b | 总结 | 摘要 | 要約 | ^\W* (?:fasse|résume) \b
    | ^\W* what(?:'s|\ is) (?=.+\ about\W*$)"""
)
_LISTING = re.compile(r"(?i)\b(?:which|what|list|show|how many)\b.{0,24}\b(?:documents|docs|files|pdfs)\b")
_ABOUT_DOCUMENTS = stems("list show give many all document docs file folder pdfs available indexed access section")


@dataclass(frozen=True)
class Place:
    """`files` are those that the question spells out, and `missing` is one that there is not. Page 0 is the last.

    `pinned` are those files, or else the few that `where` has chosen. `topic` is the question without its pages, and
    without asking for a summary or a listing; if either is wanted, `named` holds the documents that the topic names.
    """

    files: Sequence[Entry]
    pinned: Sequence[Entry]
    named: Sequence[Entry]
    missing: str | None
    pages: tuple[int, ...]
    topic: str
    wants_summary: bool
    wants_listing: bool

    def shown(self, stated: Sequence[Entry]) -> str | None:
        pages = (f"page {page or 'last'}" for page in self.pages[:3])
        return ", ".join([*(entry.name for entry in (self.files or stated)[:3]), *pages]) or None


def place_of(view: IndexView, question: str, where: Where) -> Place:
    text, folded = _PAGES.sub(" ", question), fold(question)
    suffixed = list(dict.fromkeys(re.findall(r"[^\W_]+\.[^\W_]{2,8}\b", question)))[:8]
    by_name: dict[str, list[Entry]] = {}
    for entry in dict.fromkeys(entry for each in suffixed for entry in view.about(each, where, openings=False)):
        by_name.setdefault(fold(PurePosixPath(entry.name).name), []).append(entry)
    files: list[Entry] = []
    for name, entries in sorted(by_name.items()):
        if re.search(rf"(?<![\w-]){re.escape(name)}(?!\w)", folded):  # Of its twins, other words may choose a folder.
            said = [len(stems(entry.name) & stems(text)) for entry in entries]
            files += [entry for entry, count in zip(entries, said, strict=True) if count == max(said)]
    unknown = None if files else _FILE_NAME.search(text)
    missing = unknown[0] if unknown and not view.is_mentioned(unknown[0]) else None
    topic = " ".join(word for word in _SUMMARY.sub(" ", text).split() if content_stems(word) - _ABOUT_DOCUMENTS)
    pages, wants_summary, mentions_files = _pages(question), bool(_SUMMARY.search(text)), bool(_LISTING.search(text))
    likely = files or (likeliest(view, topic, where) if pages or wants_summary or mentions_files else ())
    is_all = content_stems(topic) <= stems(" ".join(entry.name for entry in likely))
    chosen = view.entries(where, MOST_DOCUMENTS) if where and view.count(where) <= MOST_DOCUMENTS else ()
    named = likely if is_all or pages else ()
    return Place(files, files or chosen, named, missing, pages, topic, wants_summary, mentions_files and is_all)


def listing(view: IndexView, place: Place, where: Where) -> str:
    count, entries = len(place.named) or view.count(where), place.named[:_LISTED] or view.entries(where, _LISTED)
    lines = sorted(f"- {entry.name}" for entry in entries)
    more = [f"- and {count - len(lines):,} more, which ragserve info lists"] if count > len(lines) else []
    return "\n".join([f"There {'is 1 document' if count == 1 else f'are {count:,} documents'}:", *lines, *more])


def referred_to(view: IndexView, document: str, text: str) -> Iterator[tuple[str, Source]]:
    """Each clause of the document that `text` refers to: the passage in which a heading or a line opens with it."""
    for reference in list(_REFERENCE.finditer(text))[:_MOST_REFERENCES]:
        number = re.escape(reference["number"])
        opens = re.compile(rf"(?mi)(?:^|> )\W*(?:{re.escape(reference[0])}|{number}(?=[.):]?\s))(?!\.?\d|\w)")
        found = (
            source for each in (reference[0], reference["number"]) for source in view.with_line(document, each, 16)
        )
        for source in labelled(view, [s for s in found if opens.search(f"{s.title}\n{s.text}")][:1]):
            yield reference[0], source


def _pages(question: str) -> tuple[int, ...]:
    pages: list[int] = []
    for found in _PAGES.finditer(question):
        if found["end"]:
            pages.append(int(found["end"].lower() == "first"))
        else:
            first, last = int(found["first"]), int(found["last"] or found["first"])
            pages += [first, last] if found["joint"] == "and" else range(first, last + 1)[:_MOST_PAGES]
    return tuple(dict.fromkeys(pages))[:_MOST_PAGES]
