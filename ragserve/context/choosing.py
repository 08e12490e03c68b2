"""Spends words where the chances are: a passage is taken if it is worth one price, and the best grows to its extent."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ragserve.compression import Compressor, kept_text, whole, with_kept
from ragserve.compression.compressor import standalone
from ragserve.compression.sentences import Sentence, split_sentences
from ragserve.context.finding import Key, key_of, labelled
from ragserve.context.ranking import PLAIN, Ranked, versions
from ragserve.documents.extents import LIST_ITEM
from ragserve.records import ExtentKind, QuestionKind, Source
from ragserve.retrieval import IndexView
from ragserve.words import UNSPACED, content_stems, held_stems

_PRICE, _PLAIN_PRICE = (
    0.045,
    0.12,
)  # The least chance for which a passage is taken: in doubt, and beside a plain answer.
_MOST_WORDS = 800
_UNCUT_WORDS = 60
_LIST_PASSAGES, _TABLE_PASSAGES = 6, 256  # To each side of the best passage.
_SOURCE_TOKENS = 6  # A source's number and line ends in the prompt.
_WORD = re.compile(rf"[{UNSPACED}]{{1,2}}|[^\s|{UNSPACED}]+")


@dataclass
class Selection:
    """What has been kept for one question, and the tokens of the model's window that are still free."""

    compressor: Compressor
    free_tokens: int
    kind: QuestionKind = "fact"
    kept: dict[Key, Source] = field(default_factory=dict)
    reasons: dict[Key, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def price(self, *sources: Source) -> int:
        texts = [text for source in sources for text in (source.label, kept_text(source))]
        return sum(self.compressor.count_tokens(texts)) + _SOURCE_TOKENS * len(sources)

    def keep(self, sources: Sequence[Source], reason: str) -> None:
        self.free_tokens -= self.price(*sources)
        self.kept |= {key_of(source): source for source in sources}
        self.reasons |= dict.fromkeys(map(key_of, sources), reason)

    def in_reading_order(self) -> tuple[Source, ...]:
        """The best first, but a section's passages stay together and in order. Versions show their dates."""
        sections, dated = dict[tuple[str, str], list[Source]](), versions(self.kept.values())
        for source in self.kept.values():
            date = f" (file dated {source.date})" if source.document in dated and source.date else ""
            sections.setdefault((source.document, source.label), []).append(replace(source, label=source.label + date))
        return tuple(source for own in sections.values() for source in sorted(own, key=key_of))


def choose(view: IndexView, question: str, ranked: Ranked, into: Selection, *, may_grow: bool, is_plain: bool) -> None:
    best, *others = ranked.passages
    extents = view.extents(*key_of(best))
    settled = _keep_best(view, question, best, extents if may_grow else {}, into)
    left_words = _MOST_WORDS - sum(_words(kept_text(source)) for source in into.kept.values())
    for source in others:
        is_worth_it = (
            source.score > (_PLAIN_PRICE if is_plain else _PRICE)
            and _words(source.text) <= left_words
            and key_of(source) not in settled
        )
        if is_worth_it and into.price(whole(source)) <= into.free_tokens:
            into.keep([whole(source)], ranked.reasons[key_of(source)])
            left_words -= _words(source.text)
    for kind in extents.keys() & {"list", "table"} if not may_grow else ():
        if any((best.document, position) not in into.kept for position in extents[kind]):
            into.warnings.append(f"The model saw part of a {kind} in {best.name}; leave top_k unset for all of it")
    if (
        is_plain
        and len(into.kept) == 1
        and into.kind == "fact"
        and not best.blocks
        and _words(best.text) > _UNCUT_WORDS
    ):
        into.kept[key_of(best)] = into.compressor.cut(question, best)


def _keep_best(
    view: IndexView, question: str, best: Source, extents: dict[ExtentKind, range], into: Selection
) -> set[Key]:
    """Keeps it with the rest of its table or list. Returns the passages that need no more thought."""
    kind: ExtentKind
    kind, reach = ("table", _TABLE_PASSAGES) if "table" in extents or _rows(best) else ("list", _LIST_PASSAGES)
    extent = extents.get(kind, range(best.position, best.position + 1))
    near = range(max(extent.start, best.position - reach), min(extent.stop, best.position + reach + 1))
    read = labelled(view, view.read(best.document, near))
    passages = [whole(best if source.position == best.position else source) for source in read]
    if kind == "table" and best.blocks:
        _keep_rows(question, passages, near == extent, into)
    elif len(passages) > 1 and near == extent and _is_a_list(passages) and into.price(*passages) <= into.free_tokens:
        into.keep(passages, "in the list that is likely to hold the answer")
        into.kind = "list"
    else:
        into.keep(passages := [whole(best)], "likely to hold the answer")
        into.kind = "list" if "list" in extents or LIST_ITEM.search(best.text) else "fact"
    return set(map(key_of, passages))


def _is_a_list(passages: Sequence[Source]) -> bool:
    """Entries as long as a contract's clauses stand each by itself."""
    entries = sum(
        max(len(LIST_ITEM.findall(source.text)), source.text.count("\n") * bool(source.blocks)) for source in passages
    )
    return sum(_words(source.text) for source in passages) <= 40 * entries


def _keep_rows(question: str, passages: list[Source], is_all: bool, into: Selection) -> None:
    """Keeps the one row that answers, or else all the rows that fit: first those that hold the question's words."""
    rows = [(source, row) for source in passages for row in split_sentences(source.text, source.blocks)]
    asked = content_stems(question)
    matches = [held_stems(source.text[slice(*row.span)]) & asked for source, row in rows]
    holders = Counter(stem for match in matches for stem in match)
    worths = [sum(1 / holders[stem] for stem in match) for match in matches]
    order = sorted(range(len(rows)), key=lambda index: -worths[index])
    line = standalone(*rows[order[0]])
    is_singled_out = len(passages) > 1 and worths[order[0]] >= 1 and worths[order[0]] > worths[order[1]]
    is_lookup = is_singled_out and (
        asked <= held_stems(line) or max(into.compressor.relevance(question, [line]), default=0) >= PLAIN
    )
    chosen, free_tokens = set[int](), into.free_tokens - 2 * into.price(with_kept(rows[0][0], rows[0][1].spans))
    for index in order[:1] if is_lookup else order:
        source, row = rows[index]
        free_tokens -= into.compressor.count_tokens([source.text[slice(*row.span)]])[0] + 1
        if free_tokens < 0 and chosen and len(passages) > 1:
            break
        chosen.add(index)
    counted = {index for index, (source, row) in enumerate(rows) if _is_row(source, row)}
    of_all = f"{len(chosen & counted):,} of " * (len(chosen) < len(rows) or not is_all)
    count = f"{of_all}{'' if is_all else 'more than '}{len(counted):,} rows"
    label, header, spans = passages[0].label + f" ({count})" * (len(passages) > 1), "", dict[Source, list]()  # type: ignore[type-arg]
    for source, row in map(rows.__getitem__, sorted(chosen)):
        own = source.text[slice(*row.header)] if row.header else header
        spans.setdefault(source, []).extend(row.spans if own != header else [row.span])
        header = own
    kept = [replace(with_kept(source, own), label=label) for source, own in spans.items()]
    into.keep(
        kept, "the row that the question names" if is_lookup else "in the table that is likely to hold the answer"
    )
    into.kind = "fact" if is_lookup else "aggregate"
    if of_all and not is_lookup:
        into.warnings.append(
            f"The model saw {count} of {passages[0].name}, so a count, total or extreme may be wrong; "
            "narrow the question, or raise max_context"
        )


def _rows(source: Source) -> bool:
    return any(kind in ("table", "rows") for _, _, kind in source.blocks)


def _is_row(source: Source, row: Sentence) -> bool:
    return _rows(source) and (" | " in source.text[slice(*row.span)] or " | " not in source.text)


def _words(text: str) -> int:
    return len(_WORD.findall(text))
