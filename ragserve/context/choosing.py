"""Spends words where the chances are: a passage is taken if it is worth one price, and the best grows to its extent."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, takewhile

from ragserve.compression import Compressor, kept_text, whole, with_kept
from ragserve.compression.compressor import standalone
from ragserve.compression.sentences import Span, split_sentences
from ragserve.context.ranking import PLAIN, Ranked, versions
from ragserve.documents.extents import LIST_ITEM
from ragserve.index.words import UNSPACED, content_stems, held_stems
from ragserve.records import ExtentKind, QuestionKind, Source
from ragserve.retrieval import IndexView
from ragserve.retrieval.finding import Key, key_of, labelled

# The least chance for which a passage is taken. It rises with the best passage's relevance, once that is likely.
_PRICE, _LIKELY, _RISE, _FACT_WORDS = 0.045, 0.7, 4.2, 4
_CONVERSATION_PRICE = 0.028
_MOST_WORDS = 808
_UNCUT_WORDS, _ENTRY_WORDS = 50, 40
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


def choose(
    view: IndexView, question: str, ranked: Ranked, into: Selection, *, may_grow: bool, sureness: float | None
) -> None:
    """`sureness` is the relevance of the best passage to the question itself, or None in a conversation."""
    best, *others = ranked.passages
    extents = view.extents(*key_of(best))
    settled = _keep_best(view, question, best, extents if may_grow else {}, into)
    for table in [source for source in others if table_rows(source) and may_grow and not table_rows(best)][:1]:
        bounds = view.extents(*key_of(table))
        rows = bounds.get("table", ())
        if sum(s.score for s in others if s.document == table.document and s.position in rows) > best.score:
            settled |= _keep_best(view, question, table, bounds, into)
    least_price, sureness = (_CONVERSATION_PRICE, 0.0) if sureness is None else (_PRICE, sureness)
    # One passage is the less likely to be enough, the more the question says.
    price = least_price * math.exp(
        _RISE * max(sureness - _LIKELY, 0) * min(_FACT_WORDS / (len(content_stems(question)) or 1), 1)
    )
    left_words = max(_MOST_WORDS - sum(_words(kept_text(source)) for source in into.kept.values()), _MOST_WORDS // 4)
    for source in map(whole, others):
        words = _words(source.text) + _words(source.label) * all(s.label != source.label for s in into.kept.values())
        is_worth_it = source.score > price and words <= left_words and key_of(source) not in settled
        if is_worth_it and into.price(source) <= into.free_tokens:
            into.keep([source], ranked.reasons[key_of(source)])
            left_words -= words
    for kind, extent in extents.items() if not may_grow else ():
        if kind != "section" and any((best.document, position) not in into.kept for position in extent):
            into.warnings.append(f"The model saw part of a {kind} in {best.name}; leave top_k unset for all of it")
    # Lines are steps, notes or rows, and a run is one account: neither is cut.
    for key, source in list(into.kept.items()) if sureness >= PLAIN and into.kind == "fact" else ():
        is_in_a_run = any((source.document, source.position + step) in into.kept for step in (-1, 1))
        if not (is_in_a_run or "\n" in source.text.replace("\n\n", "") or _words(source.text) < _UNCUT_WORDS):
            into.kept[key] = into.compressor.cut(question, source)


def _keep_best(
    view: IndexView, question: str, best: Source, extents: dict[ExtentKind, range], into: Selection
) -> set[Key]:
    """Keeps it with the rest of its table or list. Returns the passages that need no more thought."""
    is_table, alone = "table" in extents or bool(table_rows(best)), range(best.position, best.position + 1)
    extent, reach = (
        (extents.get("table", alone), _TABLE_PASSAGES) if is_table else (extents.get("list", alone), _LIST_PASSAGES)
    )
    near = range(max(extent.start, best.position - reach), min(extent.stop, best.position + reach + 1))
    passages = [whole(best if key_of(s) == key_of(best) else s) for s in labelled(view, view.read(best.document, near))]
    if is_table:
        _keep_rows(question, passages, near == extent, into)
        return set(map(key_of, passages))
    # Entries as long as a contract's clauses stand each by itself.
    entries = sum(s.text.count("\n") if s.blocks else len(LIST_ITEM.findall(s.text)) for s in passages)
    is_list = near == extent and sum(_words(source.text) for source in passages) <= _ENTRY_WORDS * entries
    passages = passages if is_list and into.price(*passages) <= into.free_tokens else [whole(best)]
    into.keep(
        passages, "likely to hold the answer, with the rest of its list" if is_list else "likely to hold the answer"
    )
    into.kind = "list" if is_list else "fact"
    return set(map(key_of, passages))


def _keep_rows(question: str, passages: list[Source], is_all: bool, into: Selection) -> None:
    """Keeps the one row that answers, or else all the rows that fit: first those that hold the question's words."""
    rows = [(source, row) for source in passages for row in split_sentences(source.text, source.blocks)]
    texts, asked = [source.text[slice(*row.span)] for source, row in rows], content_stems(question)
    matches = [held_stems(text) & asked for text in texts]
    holders = Counter(stem for match in matches for stem in match)
    worths = [math.fsum(1 / holders[stem] for stem in match) for match in matches]
    order = sorted(range(len(rows)), key=lambda index: -worths[index])
    line, is_long = standalone(*rows[order[0]]), len(passages) > 1
    is_lookup = is_long and worths[order[0]] >= 1 and worths[order[0]] > worths[order[1]]
    is_lookup = is_lookup and (asked <= held_stems(line) or sum(into.compressor.relevance(question, [line])) >= PLAIN)
    free_tokens = into.free_tokens - 2 * into.price(with_kept(rows[0][0], rows[0][1].spans))
    spent = accumulate(into.compressor.count_tokens([texts[index]])[0] + 1 for index in order)
    fitting = len(list(takewhile(lambda tokens: tokens <= free_tokens, spent))) if is_long else len(rows)
    chosen = sorted(order[: 1 if is_lookup else max(fitting, 1)])
    spans, header = defaultdict[Source, list[Span]](list), None
    for source, row in map(rows.__getitem__, chosen):  # A header that every passage repeats is shown once.
        own = row.header and source.text[slice(*row.header)]
        spans[source] += row.spans if own != header else [row.span]
        header = own or header
    total, is_part = sum(map(table_rows, passages)), len(chosen) < len(rows) or not is_all
    count = f"{min(len(chosen), total):,} of " * is_part + "more than " * (not is_all) + f"{total:,} rows"
    label = f"{passages[0].label} ({count})" if is_long else passages[0].label
    kept = [replace(with_kept(source, own), label=label) for source, own in spans.items()]
    into.keep(
        kept, "the row that the question names" if is_lookup else "in the table that is likely to hold the answer"
    )
    into.kind = "fact" if is_lookup else "aggregate"
    if is_part and not is_lookup:
        into.warnings.append(
            f"The model saw {count} of {passages[0].name}, so a count, total or extreme may be wrong; "
            "narrow the question, or raise max_context"
        )


def table_of(view: IndexView, source: Source) -> range:
    """The positions of all the passages of its table."""
    return view.extents(*key_of(source)).get("table", range(source.position, source.position + 1))


def table_rows(source: Source) -> int:
    """A line with only its first cell filled, where there are more, is a section's name or a note."""
    lines = (
        source.text[a:b].split("\n")[kind == "table" :] for a, b, kind in source.blocks if kind in ("table", "rows")
    )
    return sum(" |" not in line or bool(line.partition(" |")[2].strip(" |")) for own in lines for line in own)


def _words(text: str) -> int:
    return len(_WORD.findall(text))
