"""Reads one file at a time into the writer, on the writer's thread."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from ragserve.documents import Passage, ReadOptions, Splitter, UnreadableError, read_passages, reader_version
from ragserve.documents.errors import blamed
from ragserve.memory.reading import room
from ragserve.records import Progress
from ragserve.retrieval.binding import NamedEmbedder
from ragserve.retrieval.sources import as_text
from ragserve.retrieval.stamps import digest_of, settle, stamp_of
from ragserve.retrieval.writer import Document, Place, Writer
from ragserve.slices import pause

_LANGUAGE_SAMPLE_CHARS = 2000
_METADATA_CHARS = 600
_DAY = re.compile(r"\d{4}-\d\d-\d\d")


@dataclass(frozen=True)
class Reading:
    """`is_new` is false if the index already held these very bytes and passages under this source."""

    is_new: bool
    warnings: tuple[str, ...]


class Intake:
    def __init__(self, writer: Writer, embedder: Callable[[], NamedEmbedder], progress: Progress) -> None:
        self._writer = writer
        self._load_embedder = embedder
        self._progress = progress
        self._foreign = Counter[str]()  # Documents, by what is wrong with their language.

    def read(
        self, path: Path, place: Place, options: ReadOptions, on_text: Callable[[int], None] = lambda chars: None
    ) -> Reading:
        """Puts the file at `place`, or raises `UnreadableError`. `on_text` is told how much text it has given."""
        warnings: list[str] = []
        metadata: dict[str, str] = {}
        unfinished: dict[str, int] = {}

        def on_page(task: str, done: int, total: int) -> None:
            unfinished[task] = total
            self._progress(task, done, total)
            self._writer.make_way()

        def check_unchanged() -> None:
            with blamed():
                if stamp_of(path.stat()) != stamp_of(before) or _leads_elsewhere(path, place):
                    raise UnreadableError("changing", "it changed while it was being read; ingest it again")

        def describe() -> Document:
            with blamed():
                digest = digest_of(path)  # After reading, so that a huge file of an unknown type is never hashed.
            check_unchanged()
            return Document(
                **vars(replace(place, modified_ns=before.st_mtime_ns, stamp=stamp_of(before))),
                digest=digest,
                size_bytes=before.st_size,
                warnings=tuple(warnings),
                reader_version=reader_version(path.name, options),
                metadata=_stored(metadata),
            )

        with blamed():
            settle(before := path.stat())
        options = replace(options, progress=on_page, room=room, check_cancelled=pause)
        read = read_passages(path, self._splitter, warnings.append, options, metadata.update)
        try:
            is_new = self._writer.put(self._sampled(read, on_text), describe)
        except UnreadableError:
            check_unchanged()  # A file that is half written is neither corrupt nor empty.
            raise
        finally:
            for task, total in unfinished.items():
                self._progress(task, total, total)
        return Reading(is_new, tuple(warnings))

    def language_warnings(self) -> list[str]:
        return [f"{count} of the documents: {warning}" for warning, count in self._foreign.items()]

    @cached_property
    def _embedder(self) -> NamedEmbedder:
        return self._load_embedder()

    @cached_property
    def _splitter(self) -> Splitter:
        return Splitter(self._embedder.model.tokenizer, self._embedder.model.passage_tokens)

    def _sampled(self, passages: Iterator[Passage], on_text: Callable[[int], None]) -> Iterator[Passage]:
        """A file's opening prose shows its language."""
        chars, sample = 0, ""
        for passage in passages:
            on_text(chars)
            chars += len(passage.text)
            if len(sample) < _LANGUAGE_SAMPLE_CHARS and not passage.blocks:
                sample += f"{passage.text}\n"
            yield passage
        if warning := self._embedder.language_warning(sample):
            self._foreign[warning] += 1


def _leads_elsewhere(path: Path, place: Place) -> bool:
    """A link that was put in since the survey must not bring text from beyond a key's folders."""
    surveyed = place.target or place.source
    return Path(surveyed).is_absolute() and as_text(path.resolve()) != surveyed


def _stored(metadata: Mapping[str, str]) -> dict[str, str]:
    """A `date` stands in for the file's own, so it is a day in ISO form or is left out."""
    day = _DAY.match(metadata.get("date", ""))
    fields = {**metadata, "date": day[0] if day else ""}
    return {name: value[:_METADATA_CHARS] for name, value in fields.items() if value}
