import pytest
from tokenizers import Tokenizer

from ragserve.documents.limits import UnreadableError
from ragserve.documents.passages import read_passages
from ragserve.documents.splitter import Splitter
from ragserve.weights.hub import fetch_helper


@pytest.fixture(scope="session")
def tokenizer():
    return Tokenizer.from_file(str(fetch_helper("sentence-transformers/all-MiniLM-L6-v2") / "tokenizer.json"))


@pytest.fixture(scope="session")
def splitter(tokenizer):
    return Splitter(tokenizer, 256)


@pytest.fixture
def without_ocr(monkeypatch):
    monkeypatch.setattr("ragserve.documents.pdf.ocr.is_installed", lambda: False)


@pytest.fixture
def read(splitter):
    """A file's (title, text, page) triples. A warning fails the test unless `warnings` is there to collect it."""

    def read(path, warnings=None):
        passages = read_passages(path, splitter, pytest.fail if warnings is None else warnings.append)
        return [(passage.title, passage.text, passage.page) for passage in passages]

    return read


@pytest.fixture
def texts(read):
    return lambda path, warnings=None: [text for _, text, _ in read(path, warnings)]


@pytest.fixture
def refusal(read):
    def refusal(path):
        with pytest.raises(UnreadableError) as caught:
            read(path, [])
        return str(caught.value)

    return refusal


@pytest.fixture
def in_this_process(monkeypatch):
    """Starting a process takes far longer than reading a small file, and other tests cover it."""
    monkeypatch.setattr("ragserve.documents.sandbox.run", lambda function, *given, options: function(*given))
