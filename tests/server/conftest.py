from contextlib import ExitStack

import pytest

import ragserve
from harness.servers import MODEL
from tests.server.modelless import EchoPipeline, serving
from tests.server.office import write_office

HANDBOOK = {
    "leave.md": "# Parental leave\n\nParental leave lasts 16 weeks. Staff apply through the portal.",
    "model-3.md": "# Model 3\n\nA tyre for the Model 3 costs 210 euros. A service costs 340 euros.",
    "bicycle.md": "# Bicycle\n\nA tyre for the bicycle costs 25 euros. A service costs 60 euros.",
}


@pytest.fixture
def start(tmp_path):
    """Starts a server over an `EchoPipeline` with these settings."""
    with ExitStack() as stack:
        started = []

        def start(**settings):
            index = tmp_path / "index" if not started else tmp_path / f"index-{len(started)}"
            started.append(stack.enter_context(EchoPipeline(index=index, **settings)))
            return stack.enter_context(serving(started[-1]))

        yield start


@pytest.fixture
def fake(start):
    return start()


@pytest.fixture(scope="session")
def real(tmp_path_factory):
    """A server over the real pipeline. It starts with no index, as a new user's does, and is given a handbook."""
    index = tmp_path_factory.mktemp("real") / "index"
    settings = {"index": index, "model": MODEL, "port": 0, "max_tokens": 12, "max_context": 1024}
    with ragserve.RagPipeline(**settings) as pipeline, serving(pipeline) as client:
        assert client.get("/documents").json == []
        for name, text in HANDBOOK.items():
            assert client.call("PUT", f"/documents/{name}", text).status == 200
        yield client


@pytest.fixture(scope="session")
def office(tmp_path_factory):
    """A server over the real pipeline, with a key that opens one of two folders."""
    config, secret = write_office(folder := tmp_path_factory.mktemp("office"))
    with ragserve.RagPipeline(config) as pipeline:
        pipeline.ingest(folder / "docs")
        with serving(pipeline) as client:
            client.config, client.secret = config, secret
            yield client
