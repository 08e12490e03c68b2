"""Reads documents, a section or pages in order: whole if they fit, and otherwise something of every section."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, groupby

from ragserve.compression import kept_text, whole, with_kept
from ragserve.compression.sentences import split_sentences
from ragserve.context.choosing import Selection
from ragserve.context.places import MOST_DOCUMENTS, Place
from ragserve.context.ranking import Ranked
from ragserve.index.words import Stems, content_stems, stems
from ragserve.records import Source, Where
from ragserve.retrieval import Entry, IndexView, Outlined
from ragserve.retrieval.finding import labelled

_OUTLINE_PASSAGES = 4000
_ANSWERED = 0.5  # Relevance.
_MOST_CHARS_PER_TOKEN = 6
_OPENING_TOKENS, _SAMPLE_TOKENS = 24, 120  # The least for a section's opening, and for a place further in.


def read_place(
    view: IndexView, place: Place, ranked: Ranked, where: Where, is_follow_up: bool, into: Selection
) -> bool:
    """Reads what the question wants whole, if anything: pages, a summary's subject, or files with no best part."""
    entries, wants_all = place.named or place.pinned, bool(place.pages or place.wants_summary)
    if not wants_all:
        chars = (len(e.title) + e.chars for entry in entries for e in view.outline(entry.document, _OUTLINE_PASSAGES))
        if not place.pinned or ranked.relevance >= _ANSWERED or sum(chars) > 3 * into.free_tokens:
            return False
    elif place.topic and not (place.pages or place.named):
        if _read_section(view, content_stems(place.topic), ranked, into):
            return True
        if not place.files:
            return False
    if not entries and (place.topic or is_follow_up):
        entries = [Entry(source.document, source.name) for source in ranked.passages[:1]]
    elif not entries:
        entries = view.entries(where, 1)
        if (count := view.count(where)) > 1:
            into.warnings.append(f"Of {count:,} documents, {entries[0].name} was taken as the latest; name another")
    if len(entries) > MOST_DOCUMENTS:
        into.warnings.append(f"The model saw {MOST_DOCUMENTS} of the {len(entries):,} documents named")
    into.kind = "summary" if place.wants_summary else "fact"
    for done, entry in enumerate(entries := entries[:MOST_DOCUMENTS]):
        outline = (
            _pages(view, entry, place.pages, into) if place.pages else view.outline(entry.document, _OUTLINE_PASSAGES)
        )
        if outline:
            _read_fairly(view, entry, outline, into.free_tokens // (len(entries) - done), bool(place.pages), into)
    if place.pages and not into.kept and not content_stems(place.topic) <= stems(" ".join(e.name for e in entries)):
        into.warnings.clear()  # It was no page, as in "error page 404", so the question is one like any other.
        return False
    return True


def _read_section(view: IndexView, about: Stems, ranked: Ranked, into: Selection) -> bool:
    """Reads what stands under the outermost heading whose path has all these words, if a candidate is under one."""
    for source in ranked.passages:
        for title in accumulate(f"{heading} > " for heading in source.title.split(" > ")):
            if about <= stems(f"{source.name} {title}"):
                near = range(source.position - _OUTLINE_PASSAGES // 2, source.position + _OUTLINE_PASSAGES // 2)
                around = view.outline(source.document, _OUTLINE_PASSAGES, within=near)
                outline, into.kind = [each for each in around if f"{each.title} > ".startswith(title)], "summary"
                _read_fairly(view, Entry(source.document, source.name), outline, into.free_tokens, False, into)
                return True
    return False


def _pages(view: IndexView, entry: Entry, pages: Sequence[int], into: Selection) -> list[Outlined]:
    last = view.last_page(entry.document)
    outlines = {page: view.outline(entry.document, _OUTLINE_PASSAGES, page) for page in (n or last for n in pages)}
    for page in [page for page, outline in outlines.items() if not outline][:1]:
        has = f"its last page with text is {last}" if last else "it has no pages"
        into.warnings.append(f"{entry.name} has no text on page {page}; {has}")
    return [each for outline in outlines.values() for each in outline]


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
        if into.price(start) <= budget_tokens or not kept:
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
