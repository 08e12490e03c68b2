"""`run_NAME` does the command NAME. It returns its result, which is printed as JSON or through `render`.

Each imports what it needs, so that one which only asks a running server starts at once.
"""

from __future__ import annotations

import asyncio
import dataclasses
import io
import json
import logging
import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ragserve.cli import render
from ragserve.cli.terminal import Bars, printable, reporting
from ragserve.config import Grant, QuestionSettings, Settings, validated
from ragserve.errors import UsageError
from ragserve.records import IngestReport

if TYPE_CHECKING:
    from ragserve.pipeline import RagPipeline
    from ragserve.server.client import Client

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Result:
    value: Any
    text: str
    failed: bool = False


@dataclass(frozen=True)
class Invocation:
    """`closing` closes the pipeline `rag` when the command ends."""

    arguments: Namespace
    progress: Bars
    closing: ExitStack

    @property
    def flags(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self.arguments).items() if name in Settings.model_fields}

    @cached_property
    def settings(self) -> Settings:
        return Settings.load(self.arguments.config, **self.flags)

    @property
    def overrides(self) -> dict[str, Any]:
        """The per-question settings that were given. A server keeps its own for the rest."""
        return self.settings.model_dump(include=set(QuestionSettings.model_fields), exclude_unset=True)

    @property
    def key(self) -> str | None:
        return self.settings.api_key.get_secret_value() if self.settings.api_key else None

    def pipeline(self, **overrides: Any) -> RagPipeline:
        from ragserve.pipeline import RagPipeline

        return RagPipeline(self.arguments.config, progress=self.progress, **self.flags | overrides)

    @cached_property
    def rag(self) -> RagPipeline:
        return self.closing.enter_context(self.pipeline())

    def client(self) -> Client:
        from ragserve.server.client import Client

        given = [name for name, value in self.flags.items() if value is not None]
        if unused := [name for name in given if name not in (*QuestionSettings.model_fields, "api_key")]:
            log.warning("With --url the server's own settings hold, and these are not used: %s", ", ".join(unused))
        client = Client(self.arguments.url, self.key)
        asyncio.run(client.status())
        return client


def dispatch(command: Callable[[Invocation], Result], arguments: Namespace) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    with reporting(verbose=arguments.command in ("serve", "ingest")) as progress, ExitStack() as closing:
        result = command(Invocation(arguments, progress, closing))
    if arguments.json and result.value is not None:
        print(json.dumps(result.value, default=dataclasses.asdict))
    elif result.text:
        print(printable(result.text))
    return int(result.failed)


def run_ingest(call: Invocation) -> Result:
    arguments = call.arguments
    report = _noted(call.rag.ingest(*arguments.paths, dry_run=arguments.dry_run, force=arguments.force))
    nothing_read = not (report.added or report.updated or report.unchanged or report.removed or report.held)
    if nothing_read:
        log.error("ragserve: nothing could be read; give text, Markdown, HTML, PDF, office, CSV or JSON files")
    return Result(report, render.ingest(report, arguments.dry_run), failed=nothing_read or report.held > 0)


def _noted(report: IngestReport) -> IngestReport:
    for note in render.ingest_notes(report):
        log.warning("%s", note)
    return report


def run_backup(call: Invocation) -> Result:
    destination = call.arguments.destination
    call.rag.back_up(destination)
    return Result({"backup": destination}, f"Copied the index to {destination}. To use the copy, give it as --index.")


def run_reembed(call: Invocation) -> Result:
    embedder = call.arguments.new_embedder
    warnings = call.rag.change_embedder(embedder)
    for warning in warnings:
        log.warning("%s", warning)
    return Result({"embedder": embedder, "warnings": warnings}, f"The index now uses {embedder}.")


def run_remove(call: Invocation) -> Result:
    removed = call.rag.remove(*call.arguments.paths)
    if not removed:
        log.error("ragserve: the index holds nothing under those paths; ragserve info lists what it does hold")
    return Result({"removed": removed}, f"Removed {render.count(removed, 'document')}.", failed=not removed)


def run_info(call: Invocation) -> Result:
    info, documents = call.rag.info(), call.rag.documents()
    return Result(vars(info) | {"sources": documents}, render.info(info, documents), failed=bool(info.problems))


def run_search(call: Invocation) -> Result:
    question, mode, marks_sentences = call.arguments.question, call.arguments.mode, not call.arguments.json
    if call.arguments.url:
        sources = asyncio.run(call.client().search(question, mode=mode, sentences=marks_sentences, **call.overrides))
    else:
        sources = call.rag.search(question, mode=mode)
        if marks_sentences:
            sources = call.rag.lookups.with_matches(question, sources, mode)
    return Result(sources, render.passages(sources))


def run_ask(call: Invocation) -> Result:
    def show(piece: str) -> None:
        call.progress("Reading the passages", 1, 1)
        if not call.arguments.json:
            print(printable(piece), end="", flush=True)

    question, schema = call.arguments.question, call.arguments.schema
    if call.arguments.url:
        answer = asyncio.run(call.client().ask(question, show, schema=schema, **call.overrides))
    else:
        if call.arguments.docs:
            _noted(call.rag.ingest(*call.arguments.docs, restore=False))
        stream = call.rag.stream(question, schema=schema)
        call.progress("Reading the passages", 0, 0)
        for piece in stream:
            show(piece)
        answer = stream.answer
    if not call.arguments.json:
        print(flush=True)
    for warning in answer.warnings:
        log.warning("%s", warning)
    if answer.finish_reason == "length":
        log.warning("The answer was cut off at %d tokens; raise --max-tokens for more", answer.usage.completion_tokens)
    sources = render.explanation(answer) if call.arguments.explain else render.citations(answer)
    if schema is None:
        return Result(answer, sources)
    print(printable(answer.refusal or sources), file=sys.stderr)  # Standard output holds the JSON alone.
    return Result(answer, "", failed=bool(answer.refusal) or answer.finish_reason == "length")


def run_extract(call: Invocation) -> Result:
    from ragserve.computing import export
    from ragserve.computing.fields import read_fields

    fields, output = read_fields(call.arguments.field), call.arguments.output
    form = output and export.format_for(output)
    if call.arguments.url:
        asked = [field.model_dump() for field in fields]
        rows = asyncio.run(call.client().extract(call.progress, fields=asked, where=call.settings.where))
    else:
        rows = call.rag.extract(fields)
    if output:
        export.save(output, export.spreadsheet(fields, rows, form))
        return Result({"rows": rows}, f"Wrote {render.count(len(rows), 'row')} to {output}.")
    lines = [
        (row.name, *(" ".join(export.shown(value).split()) or "-" for value in row.values.values())) for row in rows
    ]
    return Result({"rows": rows}, render.table([("Document", *(field.name for field in fields)), *lines]))


def run_serve(call: Invocation) -> Result:
    from ragserve.server.lifecycle import serve

    def load() -> None:
        if (settings := call.rag.settings).watch:
            _noted(call.rag.watch(*settings.docs))
        elif settings.docs:
            _noted(call.rag.ingest(*settings.docs, restore=False))
        call.rag.load()

    def on_ready(url: str) -> None:
        call.progress.close()
        print(json.dumps({"url": url}) if call.arguments.json else f"Serving on {url}", flush=True)

    serve(call.rag, load=load, on_ready=on_ready)
    return Result(None, "")


def run_key(call: Invocation) -> Result:
    from ragserve.server.http.keys import add_key, read_keys, remove_key

    action, name = call.arguments.action, call.arguments.name
    if action == "list":
        keys = read_keys(call.settings)
        lines = [f"{key.name}: {'reads and writes' if key.write else 'reads'} {', '.join(key.folders)}" for key in keys]
        return Result([key.model_dump(exclude={"sha256"}) for key in keys], "\n".join(lines) or "There are no keys.")
    if not name or (action == "add" and not call.arguments.folder):
        raise UsageError("give `key add NAME --folder FOLDER` ('*' opens all folders), or `key remove NAME`")
    if action == "remove":
        remove_key(call.settings, name)
        return Result({"removed": name}, f"Removed the key of {name}.")
    key = add_key(call.settings, _grant(call))
    log.warning("This key is shown only once. Its hash is in %s", call.settings.keys_path)
    return Result({"name": name, "key": key}, key)


def _grant(call: Invocation) -> Grant:
    """Its folders are checked now, as a server will read them. That has another working folder than this command."""
    from ragserve.index.database import DATABASE_FILE
    from ragserve.server.http.keys import Places

    folders, has_index = call.arguments.folder, (call.settings.index / DATABASE_FILE).exists()
    grant = validated(Grant, {"name": call.arguments.name, "folders": folders, "write": call.arguments.write})
    Places(call.rag.documents() if has_index else (), call.settings).caller(grant)
    whole = tuple(str(Path(each).absolute()) if Path(each).is_dir() else each for each in folders)
    return grant.model_copy(update={"folders": whole})


def run_mcp(call: Invocation) -> Result:
    from ragserve.server import agents

    if call.arguments.url:
        asyncio.run(agents.serve_stdio(call.client().call_tool))
    else:
        agents.serve_index(call.rag, call.arguments.key_name)
    return Result(None, "")


def run_plan(call: Invocation) -> Result:
    from ragserve.profiler.preview import preview

    shown = preview(call.rag.settings, call.arguments.hardware, call.arguments.users, call.progress)
    beside = {name: getattr(shown, name) for name in ("max_context", "prompt_tokens", "output_tokens", "outlooks")}
    return Result(vars(shown.plan) | beside | {"options": shown.options}, render.preview(shown))


def run_profile(call: Invocation) -> Result:
    from ragserve.evaluation.questions import read_questions
    from ragserve.profiler.profiling import profile

    arguments = call.arguments
    questions = read_questions(arguments.questions) if arguments.questions else None
    report = profile(call.pipeline, arguments.output, questions, arguments.rate, call.progress)
    return Result(report, render.profile(report))


def run_eval(call: Invocation) -> Result:
    from ragserve.evaluation.quality import evaluate

    arguments = call.arguments
    options = {"limit": arguments.limit, "retrieval_only": arguments.retrieval_only, "mode": arguments.mode}
    scores = evaluate(arguments.dataset, call.pipeline, progress=call.progress, **options)
    return Result(scores, render.figures(scores))


def run_bench(call: Invocation) -> Result:
    from ragserve.evaluation.load import bench, burst, poisson, trace
    from ragserve.evaluation.questions import read_questions

    arguments = call.arguments
    if arguments.burst is not None and arguments.rate is not None:
        raise UsageError("a burst has no rate; give --burst or --rate")
    if arguments.trace:
        arrivals = trace(arguments.trace, count=arguments.limit, rate=arguments.rate)
    elif arguments.rate is not None:
        arrivals = poisson(arguments.rate, arguments.limit)
    else:
        arrivals = burst(8 if arguments.burst is None else arguments.burst)
    questions = read_questions(arguments.questions)
    report = bench(arguments.url, questions, arrivals, api_key=call.key, progress=call.progress, **call.overrides)
    return Result(report.totals(), render.figures(report.totals()), failed=report.errors == report.requests)
