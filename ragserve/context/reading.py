"""Reads documents, a section or pages in order: whole if they fit, and otherwise something of every section."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from ragserve.compression import kept_text, whole, with_kept
from ragserve.compression.sentences import split_sentences
from ragserve.context.choosing import Selection
from ragserve.context.finding import labelled
from ragserve.context.places import LAST_PAGE, MOST_DOCUMENTS, Place
from ragserve.context.ranking import Ranked
from ragserve.records import Source
from ragserve.retrieval import Entry, IndexView, Outlined
from ragserve.words import content_stems, stems

_OUTLINE_PASSAGES = 4000
_ANSWERED = 0.5  # Relevance.
_MOST_CHARS_PER_TOKEN = 6
_OPENING_TOKENS, _SAMPLE_TOKENS = 24, 120  # The least for a section's opening, and for a place further in.


def read_place(
    view: IndexView, place: Place, ranked: Ranked, where: str | None, is_follow_up: bool, into: Selection
) -> bool:
    """Reads what the question wants whole, if anything: pages, a summary's subject, or files with no best part."""
    about, entries = content_stems(place.topic), place.named or place.pinned
    if not (place.pages or place.wants_summary):
        outlines = (each for entry in place.pinned for each in view.outline(entry.document, _OUTLINE_PASSAGES))
        if (
            ranked.relevance >= _ANSWERED
            or not 0 < sum(e.chars + len(e.title) for e in outlines) <= 3 * into.free_tokens
        ):
            return False
    elif about and not (place.pages or place.named):  # The subject may be a heading.
        for source in ranked.passages:
            titles = source.title.split(" > ")
            if depth := next(
                (n for n in range(1, len(titles) + 1) if about <= stems(" ".join([source.name, *titles[:n]]))), 0
            ):
                entries, title = [Entry(source.document, source.name)], " > ".join(titles[:depth])
                into.kind = "summary"
                _read(view, entries, into, title=title)
                return True
        if not place.files:
            return False
    if not entries and (about or is_follow_up):
        entries = [Entry(source.document, source.name) for source in ranked.passages[:1]]
    elif not entries:
        entries = view.entries(where, 1)
        if (count := view.count(where)) > 1:
            into.warnings.append(f"Of {count:,} documents, {entries[0].name} was taken as the latest; name another")
    into.kind = "summary" if place.wants_summary else "fact"
    _read(view, entries, into, place.pages)
    return True


def _read(
    view: IndexView, entries: Sequence[Entry], into: Selection, pages: Sequence[int] = (), title: str = ""
) -> None:
    """These pages of each document, or else what stands under the heading whose path is `title`, or else all."""
    if len(entries) > MOST_DOCUMENTS:
        into.warnings.append(f"The model saw {MOST_DOCUMENTS} of the {len(entries):,} documents named")
    for done, entry in enumerate(entries := entries[:MOST_DOCUMENTS]):
        outline = view.outline(entry.document, _OUTLINE_PASSAGES)
        if pages:
            last = outline[-1].page if outline else None
            wanted = [last or 0 if page == LAST_PAGE else page for page in pages]
            if not (
                outline := [each for page in wanted for each in view.outline(entry.document, _OUTLINE_PASSAGES, page)]
            ):
                has = f"its last page with text is {last}" if last else "it has no pages"
                into.warnings.append(f"{entry.name} has no text on page {wanted[0]}; {has}")
        if outline := [each for each in outline if f"{each.title} > ".startswith(f"{title} > " if title else "")]:
            _read_fairly(view, entry, outline, into.free_tokens // (len(entries) - done), bool(pages), into)


def _read_fairly(
    view: IndexView, entry: Entry, outline: Sequence[Outlined], budget_tokens: int, show_pages: bool, into: Selection
) -> None:
    def passages(outlined: Sequence[Outlined]) -> list[Source]:
        sources = labelled(view, map(whole, view.read(entry.document, [each.position for each in outlined])))
        return [replace(s, label=f"{s.label}, page {s.page}") for s in sources] if show_pages else sources

    chars, reason = sum(each.chars for each in outline), "in the place that the question is about"
    if chars <= _MOST_CHARS_PER_TOKEN * budget_tokens and into.price(*(sources := passages(outline))) <= budget_tokens:
        into.keep(sources, reason)
        return
    sections = [list(run) for _, run in groupby(outline, lambda each: each.title)]
    openings = _evenly([section[0] for section in sections], max(1, budget_tokens // _OPENING_TOKENS))
    later = _evenly([each for run in sections for each in run[1:]], budget_tokens // _SAMPLE_TOKENS - len(openings))
    sources, kept = passages([*openings, *later]), list[Source]()
    for done, source in enumerate(sources):
        sentences = split_sentences(source.text, source.blocks)
        starts = [
            with_kept(source, (s for each in sentences[:n] for s in each.spans)) for n in range(len(sentences), 0, -1)
        ]
        share_tokens = budget_tokens // (len(sources) - done)
        start = next((each for each in starts if into.price(each) <= share_tokens), starts[-1])
        if into.price(start) <= budget_tokens:
            budget_tokens -= into.price(start)
            kept.append(start)
    into.keep(kept, f"{reason}, in part")
    share, titles = sum(len(kept_text(source)) for source in kept) / chars, {source.title for source in kept}
    into.warnings.append(
        f"The model saw about {max(share, 0.01):.0%} of {entry.name}, from {len(titles)} of its "
        f"{len(sections)} sections; ask about one section, or raise max_context"
    )


def _evenly(outline: list[Outlined], count: int) -> list[Outlined]:
    count = min(count, len(outline))
    return [outline[index * len(outline) // count] for index in range(count)]
