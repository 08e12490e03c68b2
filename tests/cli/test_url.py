import json
import subprocess
import sys

import pytest

from ragserve.cli import run
from tests.server.modelless import EchoPipeline, serving


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    pipeline = EchoPipeline(index=tmp_path_factory.mktemp("url"), api_key="k", temperature=0.5)
    with pipeline, serving(pipeline) as client:
        client.call("PUT", "/documents/a.txt", "Some text", {"Authorization": "Bearer k"})
        yield client


def test_ask_streams_from_a_running_server_and_loads_nothing(server):
    command = ["-X", "importtime", "-m", "ragserve", "ask", "a b c", "--url", server.url, "--api-key", "k"]
    done = subprocess.run([sys.executable, *command, "--max-tokens", "2"], capture_output=True, text=True)
    assert done.stdout.startswith("a b\n\nSources:\n  [1] ") and "a.txt" in done.stdout
    assert not {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()} & {"torch", "numpy", "faiss"}
    assert server.pipeline.calls[-1].settings.temperature == 0.5


def test_search_takes_the_key_from_the_environment_and_any_of_the_servers_addresses(server, capsys, monkeypatch):
    monkeypatch.setenv("RAGSERVE_API_KEY", "k")
    assert run(["search", "text", "--url", f"127.0.0.1:{server.port}/v1/", "--json"]) == 0
    assert [source["text"] for source in json.loads(capsys.readouterr().out)] == ["Some text"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["q"], "wants its key"),
        pytest.param(["一" * 70_000, "--api-key", "k"], "max_context", id="oversize"),
        (["q", "--docs", "."], "not allowed with"),
    ],
)
def test_a_refusal_is_explained(server, capsys, arguments, words):
    assert run(["ask", *arguments, "--url", server.url]) == 2
    assert words in capsys.readouterr().err


def test_with_a_schema_standard_output_holds_the_json_alone(server, capsys, write):
    asking = ["ask", '{"a": 1}', "--url", server.url, "--api-key", "k", "--schema"]
    assert run([*asking, str(write("schema.json", '{"type": "object"}'))]) == 0
    shown = capsys.readouterr()
    assert shown.out == '{"a": 1}\n' and "Sources:" in shown.err
    assert run([*asking, "{}", "--max-tokens", "1"]) == 1
    assert run([*asking, "missing.json"]) == run([*asking, '{"uniqueItems": true}']) == 2
