import pytest

from ragserve.ingest import file_reader


@pytest.fixture
def read(monkeypatch):
    """The names of the files that a reader has been started on."""
    names, plain = [], file_reader.read_passages
    monkeypatch.setattr(file_reader, "read_passages", lambda path, *rest: names.append(path.name) or plain(path, *rest))
    return names
