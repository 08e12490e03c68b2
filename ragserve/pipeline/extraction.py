"""Reads the same fields from each of some documents, behind people's questions. One event loop owns each run."""

import asyncio
import hashlib
import math
import os
import time
from collections import deque
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from ragserve.compression import Compressor, with_kept
from ragserve.compression.compressor import holding
from ragserve.computing.fields import Field, Quote, value_form
from ragserve.computing.forms import Form, Json, known
from ragserve.context.builder import passages_in
from ragserve.errors import UsageError
from ragserve.index import cells
from ragserve.pipeline.prompt import excerpts_of, room_for_passages
from ragserve.pipeline.steps import Steps
from ragserve.records import CellValue, Extracted, Source, Where
from ragserve.retrieval import Entry
from ragserve.retrieval.finding import labelled
from ragserve.threads import Check

MOST_DOCUMENTS = 20_000
_RIVAL_SHARE = 0.5  # Of the best passage's chance.
_LIKELY, _BEST_SENTENCES = 0.5, 2  # If a sentence is this relevant, only so many are read.
_PROMPTS_VERSION = 4  # Raise it when a change to the passages or the form should outdate the kept values.


@dataclass(frozen=True)
class _Cell:
    """`place` is where to keep it, if it is new."""

    value: CellValue
    quote: str | None
    sources: tuple[Source, ...]
    place: tuple[cells.Content, bytes] | None = None


class Extraction:
    """The model reads at most `most_read` cells. A document with a cell that it did not reach gets no row."""

    def __init__(
        self, steps: Steps, fields: Sequence[Field], entries: Sequence[Entry], most_read: float = math.inf
    ) -> None:
        self.fields, self.documents, self.done = fields, len(entries), 0
        self._steps, self._entries, self._most_read = replace(steps, is_background=True), entries, most_read
        self.cells_ahead = steps.stage.generator.background_requests
        self._started_at, self._read = time.monotonic(), 0
        model = steps.stage.model
        self._model = model, os.path.exists(model) and os.path.getmtime(model)  # noqa: PTH110, PTH204 (any text)

    @classmethod
    async def of(cls, steps: Steps, fields: Sequence[Field], where: Where) -> "Extraction":
        """Of the documents that `where` selects, in the order of their names."""

        def entries(check: Check) -> list[Entry]:
            with steps.view(check) as view:
                return sorted(view.entries(where, MOST_DOCUMENTS + 1), key=lambda entry: entry.name)

        if not (found := await steps.work(entries)):
            cause = f"no document matches where={where!r}; ragserve info lists them"
            raise UsageError(cause if where else "the index is empty; ingest some documents")
        if len(found) > MOST_DOCUMENTS:
            raise UsageError(f"one run reads up to {MOST_DOCUMENTS:,} documents; choose fewer with where")
        return cls(steps, fields, found)

    def part(self, start: int, stop: int) -> "Extraction":
        return Extraction(self._steps, self.fields, self._entries[start:stop])

    @property
    def left_s(self) -> float | None:
        """If none of the remaining cells is kept from before."""
        read_rows = min(self._read / len(self.fields), self.done)
        return (time.monotonic() - self._started_at) / read_rows * (self.documents - self.done) if read_rows else None

    async def rows(self) -> AsyncGenerator[Extracted]:
        """Works a little ahead of its reader. Closing it stops the work."""
        ahead = deque[asyncio.Task[Extracted | None]]()
        most_ahead = math.ceil(self.cells_ahead / len(self.fields))
        try:
            for index in range(self.documents):
                ahead += (
                    asyncio.create_task(self._row(e)) for e in self._entries[index + len(ahead) : index + most_ahead]
                )
                row = await ahead[0]
                ahead.popleft()
                self.done += 1
                if row is not None:
                    yield row
        finally:
            for task in ahead:
                task.cancel()
            await asyncio.gather(*ahead, return_exceptions=True)
            if self._read:  # A document may have been removed while it was being read.
                await asyncio.to_thread(self._prune)

    async def _row(self, entry: Entry) -> Extracted | None:
        tasks = [asyncio.create_task(self._cell(entry, field)) for field in self.fields]
        try:
            found = {f.name: cell for f, cell in zip(self.fields, await asyncio.gather(*tasks), strict=True) if cell}
        finally:
            for task in tasks:
                task.cancel()
        parts = ({name: getattr(cell, part) for name, cell in found.items()} for part in ("value", "sources", "quote"))
        return Extracted(entry.name, *parts) if len(found) == len(self.fields) else None

    async def _cell(self, entry: Entry, field: Field) -> _Cell | None:
        cell = await self._steps.fill(partial(self._prepare, entry, field), is_heavy=True)
        if cell and cell.place:
            stored = cell.value, cell.quote, [(source.position, source.kept) for source in cell.sources]
            await asyncio.to_thread(cells.keep, self._steps.folder, *cell.place, stored)
        return cell

    def _prepare(self, entry: Entry, field: Field, check: Check) -> Form[_Cell | None]:
        """It runs on the lane for heavy work."""
        steps, compressor = self._steps, self._steps.stage.compressor(check)
        with steps.view(check) as view:
            if (edition := view.edition(entry.document)) is None:
                return known(None)
            # As with cached prompts, speed must not tell what someone with other folders has asked.
            asked = _PROMPTS_VERSION, edition, field.question, field.type, field.choices, self._model, steps.scope.name
            place = edition[:2], hashlib.sha256(ascii(asked).encode()).digest()
            if kept := cells.find(steps.folder, *place):
                value, quote, parts = kept
                read = {each.position: each for each in labelled(view, view.read(entry.document, dict(parts)))}
                return known(_Cell(value, quote, tuple(with_kept(read[at], map(tuple, spans)) for at, spans in parts)))
            if self._read >= self._most_read:
                return known(None)
            self._read += 1
            fixed_tokens = sum(compressor.count_tokens([field.question, *field.choices]))
            room_tokens = room_for_passages(steps.stage.generator.max_context, 256, fixed_tokens, 0)
            sources = passages_in(view, compressor, entry.document, field.question, room_tokens)
        form = value_form(field, *_to_read(field, sources, compressor))

        def cell(reply: Json | None) -> _Cell:
            """Without a whole reply nothing is kept, so that a later run tries again."""
            value, quote = form.read(reply)
            ordered = sorted(sources, key=lambda source: not quote or source.position != quote.position)
            return _Cell(value, quote.text if quote else None, tuple(ordered), place if reply else None)

        return Form(form.messages, form.schema, cell, form.max_tokens)

    def _prune(self) -> None:
        with self._steps.stage.knowledge.index.readers.snapshot() as db:
            cells.prune(self._steps.folder, db)


def _to_read(field: Field, sources: Sequence[Source], compressor: Compressor) -> tuple[str, list[Quote]]:
    """The text for the model, and its sentences with the most relevant first.

    A stated value stands in one sentence. A small model loses it among others, or takes a part of the file's name.
    """
    if not field.is_judged:
        sources = [source for source in sources if source.score >= _RIVAL_SHARE * sources[0].score or not source.score]
    judged = [each for each in compressor.judge(field.question, sources) if each.is_kept_in(sources)]
    shown = sources
    if not field.is_judged and judged and judged[0].worth >= _LIKELY:
        shown = holding(sources, judged := judged[:_BEST_SENTENCES])
    excerpts = excerpts_of([replace(source, label="") for source in sorted(shown, key=lambda source: source.position)])
    stating = ((sources[each.rank], each.sentence.span) for each in judged)
    quotes = [Quote(source.position, source.text[start:end]) for source, (start, end) in stating]
    return "\n\n".join(f"{each.label}\n{each.text}".strip() for each in excerpts), quotes
