import gc
from pathlib import Path

import pytest

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"


def pytest_collection_finish():
    """Or every full collection of garbage would go over all that torch and transformers hold."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def public_data():
    """The folder of public data sets, which is not part of the project."""
    if not SHARED_DATA.is_dir():
        pytest.skip("the public data sets are not beside this checkout")
    return SHARED_DATA


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """The folder of a tiny random model, and transformers' form of it."""
    from tests.tiny import write_model

    folder = tmp_path_factory.mktemp("llama")
    return folder, write_model(folder, "llama")


@pytest.fixture
def library(tmp_path):
    from tests.library import Library

    library = Library(tmp_path.resolve())
    yield library
    for index in library.opened:
        index.close()


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write
