"""Opens the file behind a document, and no other."""

import os
import stat
from dataclasses import dataclass
from typing import BinaryIO

from ragserve.index.sources import as_path


@dataclass(frozen=True)
class Original:
    """`real` is where `source` led when it was ingested."""

    source: str
    real: str
    document: str

    def open(self) -> BinaryIO | None:
        """None if the file is gone, or if a link put in its way since then leads somewhere else."""
        path, real = as_path(self.source), as_path(self.real)
        try:
            # Opening a pipe would wait for a writer. The checks come after, so that they are of what was opened.
            file = open(path, "rb", opener=lambda name, flags: os.open(name, flags | getattr(os, "O_NONBLOCK", 0)))  # noqa: SIM115
        except OSError:
            return None
        opened = os.fstat(file.fileno())
        try:
            if stat.S_ISREG(opened.st_mode) and path.resolve() == real and os.path.samestat(opened, real.lstat()):
                return file
        except OSError:
            pass
        file.close()
        return None
