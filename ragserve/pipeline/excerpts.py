"""Parts of documents as plain text within a budget of tokens, for a reader that is not the generator."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import replace

from ragserve.compression import Compressor, CountTokens, kept_text, whole
from ragserve.compression.compressor import holding
from ragserve.context import Context
from ragserve.errors import UsageError
from ragserve.records import Source
from ragserve.retrieval import IndexView
from ragserve.retrieval.finding import path_of

_SHOWN_SENTENCES = 2
_NEARLY_BEST = 0.1  # A sentence this far below its passage's best is not shown.
_READ_AT_ONCE, _PAGE_PASSAGES = 8, 100_000
_IN_READING_ORDER = ("list", "summary", "aggregate")
_MORE = "Some was left out to fit max_tokens"


def with_matches(question: str, sources: Sequence[Source], compressor: Compressor, *, score: bool) -> list[Source]:
    """Each source with `kept` set to the sentences of it that best match the question."""
    judged, marked = compressor.judge(question, sources, score=score), []
    for rank, source in enumerate(sources):
        own = [replace(each, rank=0) for each in judged if each.rank == rank][:_SHOWN_SENTENCES]
        marked += holding([source], [each for each in own if each.worth >= own[0].worth - _NEARLY_BEST]) or [source]
    return marked


def written(sources: Sequence[Source], notes: Sequence[str] = ()) -> str:
    """Each run of passages under a line that names its place as `read_part` takes it."""
    blocks: list[str] = []
    for before, source in zip([None, *sources], sources, strict=False):
        if before and _place(before) == _place(source) and before.position + 1 == source.position:
            blocks[-1] += f"\n{kept_text(source)}"
        else:
            page = f"page {source.page}, " if source.page else ""
            path = source.label if source.label.startswith(source.name) else path_of(source)
            blocks.append(f"[{path} ({page}part {source.position})]\n{kept_text(source)}")
    return "\n\n".join([*blocks, *(f"Note: {note}" for note in notes)])


def context_within(question: str, context: Context, compressor: Compressor, max_tokens: int) -> Context:
    """The context with its text as `reply`. If that is too long, the sentences least needed go."""
    count, sources = compressor.count_tokens, context.sources
    text = "\n\n".join(filter(None, [context.reply, written(sources, context.warnings)]))
    if count([text])[0] <= max_tokens:
        return replace(context, reply=text)
    if not sources:
        return replace(context, reply=_cut(text, count, max_tokens))
    is_in_order = context.explanation.kind in _IN_READING_ORDER
    order = [each for each in compressor.judge(question, sources, score=not is_in_order) if each.is_kept_in(sources)]
    if is_in_order:
        order.sort(key=lambda each: (each.rank, each.sentence.span))
    for notes in ((*context.warnings, _MORE), (_MORE,), ()):
        if most := _most(len(order), lambda n: written(holding(sources, order[:n]), notes), count, max_tokens):  # noqa: B023
            kept = tuple(holding(sources, order[:most]))
            return replace(context, sources=kept, reply=written(kept, notes))
    kept = tuple(holding(sources, order[:1]))
    return replace(context, sources=kept, reply=_cut(written(kept), count, max_tokens))


def read_part(view: IndexView, name: str, part: int, page: int | None, count: CountTokens, max_tokens: int) -> str:
    """Whole passages from `part` or the start of `page`, and a note of where to go on."""
    original = view.original(name, shown_first=True)
    if original is None:
        raise UsageError(f"there is no document {name!r}; give a name as the list of documents or a search shows it")
    document = original.document
    if page is not None:
        if not (on_page := view.outline(document, _PAGE_PASSAGES, page)):
            raise UsageError(
                f"{name} has no text on page {page}; give a part, or leave both out to read from the start"
            )
        part = on_page[0].position
    sources: list[Source] = []
    tokens = 0
    while tokens <= max_tokens:
        start = part + len(sources)
        if not (more := view.read(document, range(start, start + _READ_AT_ONCE))):
            break
        sources += map(whole, more)
        tokens += sum(count([source.text for source in more]))
    if not sources:
        raise UsageError(f"{name} has no part {part}; parts count from 0")

    def first(number: int) -> str:
        note = f"It goes on at part {sources[number].position}" if number < len(sources) else "The document ends here"
        return written(sources[:number], [note])

    if not (most := _most(len(sources), first, count, max_tokens)):
        raise UsageError(f"part {part} of {name} needs {count([first(1)])[0]} tokens; raise max_tokens")
    return first(most)


def _place(source: Source) -> tuple[str, str, int | None]:
    return source.document, source.title, source.page


def _most(limit: int, text_of: Callable[[int], str], count: CountTokens, max_tokens: int) -> int:
    """The largest number up to `limit` whose text fits, or 0."""
    return bisect_right(range(1, limit + 1), max_tokens, key=lambda number: count([text_of(number)])[0])


def _cut(text: str, count: CountTokens, max_tokens: int) -> str:
    return text[: _most(len(text), lambda chars: f"{text[:chars]}…", count, max_tokens)] + "…"
