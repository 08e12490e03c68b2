"""The optional log of questions, as JSON Lines. A thread of its own writes it, so a slow disk holds up no answer."""

import errno
import json
import logging
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from ragserve.errors import UsageError
from ragserve.records import Source

log = logging.getLogger(__name__)

Outcome = Literal["answered", "nothing_found", "searched", "cancelled", "failed"]


class QuestionLog:
    """With no `path` it writes nothing. The file is opened for each line, so it can be rotated by renaming it."""

    def __init__(self, path: Path | None) -> None:
        self._path = path and path.resolve()
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="ragserve-log")
        self._is_failing = False
        try:
            self._append(b"")
        except OSError as error:
            raise UsageError(f"cannot write to {path}: {error.strerror}; give question_log another file") from error

    def warn_if_inside(self, ingested: Iterable[Path]) -> None:
        for folder in ingested:
            inside = self._path.relative_to(folder).parts if self._path and folder in self._path.parents else ()
            if inside and not any(part.startswith(".") for part in inside):
                log.warning("question_log lies in %s, so an ingest would let anyone search it; move it", folder)

    def note(self, who: str | None, question: str, outcome: Outcome, sources: Sequence[Source] = ()) -> None:
        if self._path is not None:
            listed = [{"source": source.source, "page": source.page, "title": source.title} for source in sources]
            self.add(who, {"question": question, "outcome": outcome, "found": bool(sources), "sources": listed})

    def add(self, who: str | None, entry: dict[str, object]) -> Future[bool]:
        """The future says whether it was written."""
        stamp = {"time": datetime.now(UTC).isoformat(timespec="seconds"), "key": who}
        return self._writer.submit(self._write, stamp | entry)

    def close(self) -> None:
        self._writer.shutdown()

    def _write(self, entry: dict[str, object]) -> bool:
        # Text stays readable to grep, but for the characters that some readers take as the end of a line.
        line = json.dumps(entry, ensure_ascii=False).translate(
            {each: f"\\u{each:04x}" for each in (0x85, 0x2028, 0x2029)}
        )
        try:
            self._append(f"{line}\n".encode(errors="backslashreplace"))
            self._is_failing = False
        except OSError as error:
            if not self._is_failing:
                log.error("Questions are not being logged: cannot write to %s: %s", self._path, error.strerror)
            self._is_failing = True
        return self._path is not None and not self._is_failing

    def _append(self, data: bytes) -> None:
        """All of `data` or none of it, and on a line of its own even if a kill has torn the one before."""
        if self._path is None:
            return
        with open(self._path, "ab", buffering=0, opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            if size_bytes := os.fstat(file.fileno()).st_size:  # A pipe has none.
                with self._path.open("rb") as earlier:
                    earlier.seek(size_bytes - 1)
                    data = data if earlier.read(1) == b"\n" else b"\n" + data
            if (written_bytes := file.write(data)) < len(data):
                file.truncate(file.tell() - written_bytes)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
