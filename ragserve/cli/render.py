"""Results as text for people."""

from __future__ import annotations

import os
import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ragserve.records import Answer, DocumentInfo, IndexInfo, IngestReport, Plan, Source
from ragserve.units import format_size

if TYPE_CHECKING:
    from ragserve.profiler.preview import Preview
    from ragserve.profiler.profiling import ProfileReport

_BOTTLENECKS = {
    "compute": "arithmetic",
    "link": "copying weights to the GPU",
    "disk": "reading weights from disk",
    "retrieval": "searching and scoring",
}


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def table(rows: Sequence[Sequence[object]]) -> str:
    """The first column is aligned left, and the others right."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in cells)
    return "\n".join("   ".join(line).rstrip() for line in lines)


def ingest(report: IngestReport, is_dry_run: bool) -> str:
    numbers = {what: getattr(report, what) for what in ("added", "updated", "removed", "unchanged")}
    counts = ", ".join(f"{number} {what}" for what, number in (numbers | {"skipped": len(report.skipped)}).items())
    if not is_dry_run:
        return f"Documents: {counts}. The index holds {count(report.passages, 'passage')}."
    changes = (f"{change.action:<6}  {_path(change.source)}" for change in report.changes)
    return "\n".join([*changes, f"Nothing was changed. Documents would be: {counts}."])


def ingest_notes(report: IngestReport) -> list[str]:
    """A file that cannot be read is named once, and only counted after that, unless it is the whole of the run."""
    is_all = len(report.skipped) == 1 and not (report.added or report.updated or report.unchanged)
    notes = [f"Skipped {file.source}: {file.reason}" for file in report.skipped if file.is_new or is_all]
    causes = Counter(file.cause for file in report.skipped if not (file.is_new or is_all))
    if causes:
        listed = ", ".join(f"{number:,} {cause}" for cause, number in causes.most_common())
        notes.append(f"Skipped {count(causes.total(), 'file')} as before: {listed}; `ragserve info` names them")
    notes += report.warnings
    if reasons := ", ".join(f"{number} {reason}" for reason, number in Counter(report.left_out).most_common()):
        notes.append(f"Left out {sum(report.left_out.values())} file(s) or folder(s): {reasons}")
    return notes


def info(index: IndexInfo, documents: Sequence[DocumentInfo]) -> str:
    listing = [(_path(d.source), f"{d.passages:,}", format_size(d.size_bytes)) for d in documents]
    files = [
        *(f"Remembers {_path(folder)}" for folder in index.folders),
        *(f"Skipped {_path(file.source)}: {file.reason}" for file in index.skipped),
        *(f"Missing: {_path(source)}" for source in index.missing),
    ]
    if index.missing:
        files.append("A missing file's text still answers, until `ragserve ingest` or `ragserve remove` drops it.")
    summary = (
        f"{count(index.documents, 'document')} and {count(index.passages, 'passage')} in "
        f"{count(index.partitions, 'partition')}, {format_size(index.disk_bytes)} on disk.\n"
        f"Embedder {index.embedder}, format {index.format}."
    )
    verdict = [f"Problem: {problem}" for problem in index.problems] or ["Verified: no damage found."]
    return "\n".join([table([("Document", "Passages", "Size"), *listing]), "", *files, summary, *verdict])


def passages(sources: Sequence[Source]) -> str:
    shown = [
        f"[{number}] {_place(source)}  (score {source.score:.2f})\n"
        + textwrap.indent(_kept(source) or source.text, "    ")
        for number, source in enumerate(sources, 1)
    ]
    return "\n\n".join(shown) or "Nothing in the index bears on that."


def citations(answer: Answer) -> str:
    numbers: dict[str, list[str]] = {}
    for number, source in enumerate(answer.sources, 1):
        numbers.setdefault(_place(source), []).append(str(number))
    lines = [f"  [{', '.join(own)}] {place}" for place, own in numbers.items()]
    return "\n".join(["\nSources:", *lines]) if lines else ""


def explanation(answer: Answer) -> str:
    how = answer.explanation
    facts = {"Kind": how.kind, "Subject": how.subject, "Place": how.place, "Searched for": "; ".join(how.searches)}
    lines = ["", *(f"{name}: {value}" for name, value in facts.items() if value)]
    lines += ["Reasoning:", textwrap.indent(answer.reasoning, "  ")] if answer.reasoning else []
    lines.append(f"Kept {answer.usage.kept_tokens:,} of {count(answer.usage.retrieved_tokens, 'token')}")
    for number, (source, reason) in enumerate(zip(answer.sources, how.reasons, strict=True), 1):
        lines += [f"  [{number}] {_place(source)} ({reason})", textwrap.indent(_kept(source), " " * 6)]
    for citation in answer.citations:
        numbers = "".join(f"[{index + 1}]" for index in citation.sources)
        lines.append(f"Supported by {numbers}: {answer.text[citation.start : citation.end]}")
    return "\n".join(lines)


def figures(values: Mapping[str, Any]) -> str:
    def shown(value: Any) -> str:
        if isinstance(value, dict):
            return ", ".join(f"{name} {shown(inner)}" for name, inner in value.items())
        return f"{value:.3f}" if isinstance(value, float) else str(value)

    return "\n".join(f"{name:<21} {shown(value)}" for name, value in values.items() if value not in (None, {}))


def plan(shown: Plan) -> str:
    tiers = ["gpu", "ram", "disk"] if shown.gpu_budget_bytes else ["ram", "disk"]
    counts = {"Layers": shown.layers, "Index partitions": shown.partitions, "KV cache, in tokens": shown.kv_tokens}
    counts |= {"Routed experts": shown.experts} if shown.experts else {}
    where = [("Where", *(tier.upper() for tier in tiers))]
    where += [(name, *(f"{row.get(tier, 0):,}" for tier in tiers)) for name, row in counts.items()]

    items = [shown.gpu_bytes, shown.ram_bytes][-len(tiers) + 1 :]
    budgets = [shown.gpu_budget_bytes, shown.ram_budget_bytes][-len(tiers) + 1 :]
    names = [name for name in dict.fromkeys(name for tier in items for name in tier) if any(t.get(name) for t in items)]
    memory = [("Memory", *(tier.upper() for tier in tiers[:-1]))]
    memory += [(_label(name), *(format_size(t[name]) if t.get(name) else "-" for t in items)) for name in names]
    memory += [("Total", *(format_size(sum(t.values())) for t in items)), ("Budget", *map(format_size, budgets))]
    predicted = shown.predicted
    return (
        f"{table(where)}\n\n{table(memory)}\n\n"
        f"Predicted: {_about(predicted.answer_s)} s for one answer, and {_about(predicted.requests_per_min)} answers a "
        f"minute under load, limited by {_BOTTLENECKS[predicted.bottleneck]}."
    )


def preview(shown: Preview) -> str:
    outlooks = [
        (
            "One person" if each.users == 1 else f"Each of {each.users} at once",
            *map(_range, (each.first_word_s, each.tokens_per_s, each.answer_s)),
            _about(each.one_fact_s, 2),
        )
        for each in shown.outlooks
    ]
    options = [(o.change, _about(o.predicted.answer_s), _about(o.predicted.requests_per_min)) for o in shown.options]
    prompts, answers = shown.prompt_tokens, shown.output_tokens
    parts = [
        f"{shown.model} on {shown.device}",
        plan(shown.plan),
        table([("Predicted range", "First word, s", "Tokens a second", "Whole answer, s", "One fact, s"), *outlooks]),
        f"Single figures and quick ends are for a question about one fact: a prompt of {prompts.low:,} tokens and an "
        f"answer of {answers.low:,}.\nSlow ends are for evidence that is spread out: {prompts.high:,} and "
        f"{answers.high:,}. --top-k, --keep and --max-tokens change these.\n"
        f"The longest request that fits is {shown.max_context:,} tokens.",
    ]
    return "\n\n".join(
        [*parts, table([("Predicted with", "s an answer", "answers a minute"), *options])] if options else parts
    )


def _about(value: float, digits: int = 3) -> str:
    """So many significant digits, and never an exponent."""
    return f"{float(f'{value:.{digits}g}'):,.6f}".rstrip("0").rstrip(".")


def _range(ends: tuple[float, float]) -> str:
    return " to ".join(_about(end, 2) for end in ends)


def profile(report: ProfileReport) -> str:
    candidates = [
        (
            f"{'*' if c.chosen else ' '} {c.name}",
            f"{c.predicted_s:.2f}",
            "-" if c.measured_s is None else f"{c.measured_s:.2f}",
            f"{ratio.mean:.2f} ({ratio.low:.2f} to {ratio.high:.2f})" if (ratio := c.against_defaults) else "",
        )
        for c in report.candidates
    ]
    return "\n\n".join(
        [
            table([("Measured", ""), *report.measured.items()]),
            f"Mean latency at {_about(60 * report.rate)} questions a minute (--rate {report.rate:.3g}):",
            table([("  Configuration", "Predicted, s", "Measured, s", "Against the defaults"), *candidates]),
            report.verdict,
            plan(report.plan),
            f"Use it with --config {report.output}. Latency against load is drawn in {report.chart}.",
        ]
    )


def _kept(source: Source) -> str:
    return "\n".join(source.text[start:end] for start, end in source.kept)


def _label(item: str) -> str:
    return item.replace("_", " ").capitalize().replace("Kv", "KV").replace("Cuda", "CUDA")


def _place(source: Source) -> str:
    page = f", page {source.page}" if source.page else ""
    copies = f" (also in {', '.join(map(_path, source.also_in))})" if source.also_in else ""
    return f"{_path(source.source)}{page}{f': {source.title}' if source.title else ''}{copies}"


def _path(source: str) -> str:
    """Relative to the working folder, where that is shorter."""
    return source.removeprefix(f"{Path.cwd()}{os.sep}")
