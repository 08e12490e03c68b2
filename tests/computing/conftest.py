from contextlib import ExitStack

import pytest

from ragserve.index.embedder import NamedEmbedder
from tests.server.modelless import Embedder, modelless, write_files


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Starts a server over these files, with a generator whose forms the test fills in."""
    monkeypatch.setattr(Embedder, "max_tokens", 256)
    monkeypatch.setattr(Embedder, "passage_tokens", 160)
    monkeypatch.setattr(NamedEmbedder, "knows", lambda self, word: True)  # Else any new word would be a name.
    with ExitStack() as stack:
        yield lambda files, **settings: stack.enter_context(
            modelless(tmp_path / "index", write_files(tmp_path / "drive", files), **settings)
        )
