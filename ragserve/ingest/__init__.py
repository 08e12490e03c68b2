"""A file's way into the index: `editor.py` has every change, and each takes its turn in `queue.py`.

An ingest walks the folders, surveys what differs, judges what is missing, and then reads and writes: see `sync.py`.
"""

from ragserve.ingest.editor import Editor, preview
from ragserve.ingest.roots import SyncOptions

__all__ = ["Editor", "SyncOptions", "preview"]
