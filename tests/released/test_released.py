"""What release bbf11d0 stored still opens, and every name on its reference and HTTP pages still works.

That release's own `ingest` and `profile` wrote `bbf11d0.zip`, from three small files that are no longer there.
"""

import asyncio
import json
import tomllib
import zipfile
from pathlib import Path

import pytest

import ragserve
from harness.client import events_in
from ragserve.cli import run
from ragserve.config import Settings
from ragserve.pipeline.profile_file import read_profile
from tests.server.modelless import serving

QUESTION, LEAVE = "How long is parental leave?", "/srv/released/handbook/leave.md"
ERRORS = "UsageError BudgetError ModelError DeviceError KnowledgeBaseError GeneratorError CancelledError"
PER_QUESTION = {"top_k": 2, "keep": 0.5, "where": "*.md", "max_tokens": 3, "temperature": 0.5, "top_p": 0.9}
PER_QUESTION |= {"seed": 1, "stop": ["##"]}
SETTINGS = PER_QUESTION | {"index": "kb", "model": "a/b", "embedder": "a/c", "scorer": "a/d", "device": "cpu"}
SETTINGS |= {"gpu_memory": "8GiB", "ram": "50%", "quantize": "int4", "max_context": 512, "system_prompt": "Be brief."}
SETTINGS |= {"generator_url": "http://localhost/v1", "generator_key": "k", "host": "::1", "port": 1, "api_key": "k"}
SETTINGS |= {"allow_no_key": True, "allowed_hosts": "a,b", "read_only": True, "max_requests": 2}
COMMANDS = {"ingest": "", "remove": "", "info": "", "search": "--mode", "ask": "--docs", "serve": "--docs"}
COMMANDS |= {"plan": "--hardware", "profile": "--rate --output --questions"}
COMMANDS |= {"eval": "--limit --retrieval-only --mode", "bench": "--url --rate --burst --trace --limit"}
SOURCE = "source page title text score kept"
PLAN = "layers partitions kv_tokens gpu_bytes ram_bytes gpu_budget_bytes ram_budget_bytes predicted"
REPORT = "added updated removed unchanged passages skipped warnings"


def has(value, names):
    return set(names.split()) <= set(value if isinstance(value, dict) else vars(value))


def is_answer(answer):
    answer = answer if isinstance(answer, dict) else vars(answer)
    return (
        has(answer, "text sources finish_reason warnings usage timings")
        and has(answer["sources"][0], SOURCE)
        and has(answer["usage"], "retrieved_tokens kept_tokens prompt_tokens completion_tokens passes")
        and has(answer["timings"], "wait_s retrieve_s compress_s first_token_s total_s")
    )


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    with zipfile.ZipFile(Path(__file__).with_name("bbf11d0.zip")) as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("released"))
    return folder


@pytest.fixture(scope="module")
def rag(stored):
    tasks = []
    with ragserve.RagPipeline(
        stored / "profile.toml", index=stored / "index", max_tokens=3, port=0, progress=lambda *step: tasks.append(step)
    ) as pipeline:
        pipeline.load()
        assert tasks
        yield pipeline


def test_its_index_opens_whole_and_its_commands_give_their_fields(stored, capsys, tmp_path):
    def command(*arguments):
        assert run([*map(str, arguments), "--index", str(stored / "index"), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    info = command("info")
    assert has(info, "documents passages embedder format partitions disk_bytes problems sources")
    assert (info["documents"], info["passages"], info["problems"]) == (3, 3, [])
    for mode in ("hybrid", "dense", "keyword"):
        best = command("search", QUESTION, "--mode", mode)[0]
        assert has(best, SOURCE) and best["source"] == LEAVE and "16 weeks" in best["text"]
    (tmp_path / "note.txt").write_text("The gate opens at six.")
    assert has(command("ingest", tmp_path), REPORT) and command("remove", tmp_path)["removed"] == 1


def test_its_profile_opens_whole(stored):
    table = tomllib.loads((stored / "profile.toml").read_text())["profile"]
    profile = read_profile(table)
    assert table["format"] == 1 and vars(profile.retrieval) == table["retrieval"]
    assert profile.tuning.speculation == table["tuning"]["speculation"]


def test_its_settings_and_flags_are_taken(capsys, monkeypatch):
    assert Settings.load(**SETTINGS).model_fields_set == set(SETTINGS)
    monkeypatch.setenv("RAGSERVE_GPU_MEMORY", "1,5 GB")
    assert Settings.load().gpu_memory == "1,5 GB"
    for name, flags in COMMANDS.items():
        with pytest.raises(SystemExit, match="0"):
            run([name, "--help"])
        shown = capsys.readouterr().out
        assert all(flag in shown for flag in ["--json", *flags.split()]), name
        if name == "serve":
            assert all(f"--{setting.replace('_', '-')}" in shown for setting in SETTINGS)


def test_its_python_names_work(rag, tmp_path):
    assert all(issubclass(getattr(ragserve, name), ragserve.RagserveError) for name in ERRORS.split())
    history = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hello."}]
    [source, *_] = rag.search(QUESTION, mode="keyword", history=history, top_k=1)
    assert isinstance(source, ragserve.Source) and source.source == LEAVE
    stream = rag.stream(QUESTION, history=history)
    assert "".join(stream) == stream.answer.text
    answers = [rag.ask(QUESTION, history=history, **PER_QUESTION), asyncio.run(rag.ask_async(QUESTION)), stream.answer]
    assert all(isinstance(a, ragserve.Answer) and is_answer(a) for a in answers + rag.ask_many([QUESTION]))
    (tmp_path / "note.txt").write_text("The gate opens at six.")
    assert isinstance(rag.ingest(tmp_path), ragserve.IngestReport) and rag.remove(tmp_path) == 1
    assert has(ragserve.Plan.__dataclass_fields__, PLAN)


def test_its_routes_work(rag):
    with serving(rag) as client:
        assert is_answer(client.post("/query", {"question": QUESTION, "history": [], **PER_QUESTION}).json)
        names = [name for name, _ in events_in(client.post("/query", {"question": QUESTION, "stream": True}).text)]
        assert (names[0], set(names[1:-1]), names[-1]) == ("sources", {"text"}, "answer")
        assert has(client.post("/search", {"question": QUESTION, "mode": "dense", "top_k": 1}).json[0], SOURCE)
        assert has(client.call("PUT", "/documents/note.txt", "The gate opens at six.").json, REPORT)
        listed = client.get("/documents").json
        assert has(listed[0], "source passages size_bytes name") and {d["name"] for d in listed} == {None, "note.txt"}
        assert client.call("DELETE", "/documents/note.txt").json == {"removed": 1}
        messages = [{"role": "user", "content": QUESTION}]
        reply = client.post("/v1/chat/completions", {"model": "ragserve", "messages": messages, "top_k": 1}).json
        assert has(reply, "choices usage warnings") and reply["sources"][0]["source"] == LEAVE
        assert {"ragserve", rag.settings.model} <= {model["id"] for model in client.get("/v1/models").json["data"]}
        status = client.get("/status").json
        assert has(status, "plan changes backlog counters failure") and has(status["plan"], PLAN)
        assert has(status["plan"]["predicted"], "answer_s requests_per_min bottleneck")
        paths = ["/", "/health", "/metrics", "/openapi.json", "/v1/models/ragserve"]
        assert [client.get(path).status for path in paths] == [200] * len(paths)
