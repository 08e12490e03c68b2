"""Answers a question about a table or a set of documents by computing, where the model finds that it is one."""

import logging
import re
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace

from ragserve.compression import with_kept
from ragserve.computing.conditions import EXCLUSION, mentions
from ragserve.computing.export import shown
from ragserve.computing.fields import Field
from ragserve.computing.forms import Form, known
from ragserve.computing.queries import LOOK_UP, TableQuery, finds_in, query_form
from ragserve.computing.results import MOST_CITED_ROWS, Result, compute
from ragserve.computing.rows import Line, Rows
from ragserve.computing.sets import MOST_READ, Members, SetQuestion, command_for, members, set_form
from ragserve.context import Context
from ragserve.context.choosing import table_of
from ragserve.documents.tables.model import CURRENCIES
from ragserve.errors import GeneratorError, UsageError
from ragserve.index.words import absent_names, content_stems, names, stems
from ragserve.pipeline.extraction import Extraction
from ragserve.pipeline.steps import Steps
from ragserve.records import Extracted, Source, Where
from ragserve.retrieval.finding import path_of
from ragserve.threads import Check

log = logging.getLogger(__name__)

_NOT_COMPUTED = "Nothing was computed, so a count or a total may be wrong"
_LIGHT_PASSAGES, _READ_PASSAGES, _LOOKED_UP_ROWS, _FOLLOW_UP_WORDS = 256, 64, 12, 2
_SHEET = re.compile(r"(?i)\.(?:[ct]sv|xls[xm]?|ods)$")
_DOCUMENT = "Document"


@dataclass(frozen=True)
class Computation:
    steps: Steps
    context: Context
    where: Where

    @property
    def earlier(self) -> str:
        """The questions before, if this one only changes a part of them, as "What about Bolt?" does."""
        context = self.context
        needs_them = context.explanation.subject and not finds_in(context.asked)
        return context.earlier if needs_them or len(content_stems(context.asked)) <= _FOLLOW_UP_WORDS else ""

    @property
    def question(self) -> str:
        return f"{self.earlier} {self.context.asked}".strip()

    async def run(self) -> Context:
        """The context with what was `computed`, or else with a warning if something should have been."""
        try:
            return await self._run()
        except (GeneratorError, UsageError) as error:  # Another server may not hold a reply to a schema.
            log.warning("Nothing could be computed: %s", error)
            return _warned(self.context, _NOT_COMPUTED)

    async def _run(self) -> Context:
        context, table = self.context, self.context.table
        is_in_a_sheet = table is not None and _SHEET.search(table[0].name)  # Then the set is its rows.
        if (count := context.may_be_a_set) and not is_in_a_sheet:
            about = await self.steps.fill(lambda _: set_form(self.question))
            if about and (answered := await self._across(about)):
                return answered
            seen = len({source.document for source in context.sources})
            if seen < count and (about or (context.names_several and seen != 1)):  # The model may overlook a set.
                cure = "to ask each one, use ragserve extract"
                context = _warned(context, f"Only {seen} of {count:,} documents were read; {cure}")
        if table is None or (context.explanation.kind == "fact" and not finds_in(self.question)):
            return context
        return await replace(self, context=context)._on_table(*table)

    async def _on_table(self, like: Source, extent: range) -> Context:
        context, rows, is_heavy = self.context, Rows(), len(extent) > _LIGHT_PASSAGES

        def prepare(check: Check) -> Form[TableQuery | None]:
            with self.steps.view(check) as view:
                if table_of(view, like) != extent:  # Its file has changed since it was found.
                    return known(None)
                parts = (extent[at : at + _READ_PASSAGES] for at in range(0, len(extent), _READ_PASSAGES))
                is_table = rows.add_passages(each for part in parts for each in view.read(like.document, part))
            if not is_table or rows.is_a_statement:
                return known(None)
            found = mentions(context.asked, rows, like.label, self.earlier)
            # A year or a month that no row spells out may be a bound, but a name that none has would be passed over.
            is_placed = stems(" ".join(context.absent)) <= stems(" ".join(each.text for each in found))
            return query_form(self.question, rows, like.label, found) if is_placed else known(None)

        def finish(check: Check) -> Context:
            if rows.is_a_statement and not finds_in(self.question) & {"average", "difference"}:
                return context
            result = query and compute(rows, query)
            if not (query and result) or (query.make == LOOK_UP and result.count > 1 and finds_in(self.question)):
                return _warned(context, _NOT_COMPUTED)
            sources = rows.sources(result.ids, like)
            warnings = tuple(each for each in context.warnings if each not in context.gaps)
            header = like.text.partition("\n")[0]
            alike = {s.name for s in context.sources if s.document != like.document and s.text.startswith(header)}
            warnings += tuple(f"{name} has the same columns, and was not included" for name in sorted(alike))
            if query.make != LOOK_UP:
                return _answered(
                    replace(context, warnings=warnings, absent=()), result, sources, f"from {path_of(like)}"
                )
            if len(extent) == 1 or not query.conditions or result.count > _LOOKED_UP_ROWS:
                return context
            sources += [
                each for each in context.sources if each.document != like.document or each.position not in extent
            ]
            explanation = replace(context.explanation, kind="fact", reasons=(result.how,) * len(sources))
            return replace(context, sources=tuple(sources), warnings=warnings, explanation=explanation)

        query = await self.steps.fill(prepare, is_heavy=is_heavy)
        return await self.steps.work(finish, is_heavy=is_heavy)

    async def _across(self, about: SetQuestion) -> Context | None:
        """Reads one value from each document, and computes on those. None if no document has one."""

        def find(check: Check) -> Members | None:
            with self.steps.view(check) as view:
                return members(view, about, self.where)

        if (found := await self.steps.work(find)) is None:
            return None
        kind, total = about.kind, len(found.named) + len(found.others)
        field = about.field or Field(name=kind, question=f"Is this document one of the {kind}?", type="yes/no")
        by_name = [] if about.field else [Extracted(e.name, {field.name: True}, {}, {}) for e in found.named]
        to_read = [*found.named, *found.others][len(by_name) :]
        async with aclosing(Extraction(self.steps, [field], to_read, MOST_READ).rows()) as reading:
            read = [replace(row, sources={field.name: _quoted(row, field)}) async for row in reading]
        stated = [row for row in (*by_name, *read) if row.values[field.name] is not None]
        if not stated:
            return None
        result = await self._on_values(about, field, stated)
        notes = [f"{len(by_name):,} of {total:,} documents are {kind} by their name, folder or opening."] * bool(
            by_name
        )
        if to_read:
            silent = len(by_name) + len(read) - len(stated)
            notes.append(f"Read {len(read):,} of {len(to_read):,} {'others' if by_name else 'documents'}")
            notes[-1] += f' for "{field.question}"' + f"; {silent:,} did not say" * bool(silent) + "."
        if len(read) < len(to_read):
            notes.append(f"So this is only a part. To read all:\n\n    {command_for(field, found.where)}")
        sources = [each for row in result.ids for each in stated[row - 1].sources.get(field.name, ())]
        context = _answered(replace(self.context, warnings=(), absent=()), result, sources, "across documents")
        return replace(context, computed=f"{context.computed} {' '.join(notes)}")

    async def _on_values(self, about: SetQuestion, field: Field, stated: Sequence[Extracted]) -> Result:
        """A yes or no needs no query. Where none fits, each document is listed with its value."""
        if field.type == "yes/no":
            ids = [number for number, row in enumerate(stated, 1) if row.values[field.name]]
            return _counted(ids, stated, f"{field.name} is yes", is_of_all=about.field is not None)
        rows, question = Rows(), self.context.asked.replace(about.kind, "")
        lines = [Line({_DOCUMENT: row.name, field.name: _with_currency(row, field)}, 0) for row in stated]
        if field.type == "text" and (wanted := names(question)) and not EXCLUSION.search(question):
            # Each document words its value in its own way, so the name is looked for in the sentence that states it.
            quotes = enumerate(((row.name, row.quotes[field.name] or "") for row in stated), 1)
            ids = [number for number, quote in quotes if len(absent_names(wanted, [quote])) < len(wanted)]
            return _counted(ids, stated, f"{field.name} mentions {' or '.join(wanted)}", is_of_all=True)

        def prepare(check: Check) -> Form[TableQuery | None]:
            rows.add(lines, has_totals=False)
            found = mentions(question, rows, about.kind, self.earlier.replace(about.kind, ""))
            return query_form(self.question, rows, about.kind, found)

        def finish(check: Check) -> Result:
            result = (query and compute(rows, query)) or compute(rows, TableQuery("rows"))
            assert result is not None
            return result

        query = await self.steps.fill(prepare)
        return await self.steps.work(finish)


def _counted(ids: Sequence[int], rows: Sequence[Extracted], condition: str, is_of_all: bool) -> Result:
    """How many documents, and which. `ids` count from 1."""
    listed = sorted(f"- {rows[each - 1].name}" for each in ids[:MOST_CITED_ROWS])
    more = [f"- and {len(ids) - len(listed):,} more"] * (len(ids) > len(listed))
    text = "\n".join([f"{len(ids):,}" + f" of {len(rows):,}" * is_of_all, *listed, *more])
    return Result(text, f"count of documents where {condition}", ids[:MOST_CITED_ROWS], len(ids))


def _with_currency(row: Extracted, field: Field) -> str:
    """An amount with the sign that its sentence has, so that two currencies are not added up."""
    signs = CURRENCIES.intersection(row.quotes[field.name] or "") if field.type == "number" else frozenset()
    return "".join(signs if len(signs) == 1 else ()) + shown(row.values[field.name])


def _quoted(row: Extracted, field: Field) -> tuple[Source, ...]:
    """The passage that states the value, with just those words kept."""
    quote, sources = row.quotes[field.name], row.sources[field.name]
    return (with_kept(sources[0], [(at := sources[0].text.find(quote), at + len(quote))]),) if quote else ()


def _answered(context: Context, result: Result, sources: Sequence[Source], origin: str) -> Context:
    explanation = replace(context.explanation, kind="computed", reasons=(result.how,) * len(sources))
    return replace(
        context,
        explanation=explanation,
        sources=tuple(sources),
        warnings=(*context.warnings, *result.warnings),
        reply=None,
        computed=f"{result.text}\n\nComputed {origin}: {result.how}.",
    )


def _warned(context: Context, warning: str) -> Context:
    return replace(context, warnings=(*context.warnings, warning))
