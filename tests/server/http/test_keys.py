import json
from contextlib import closing
from itertools import product

import pytest

from ragserve import RagPipeline, Scope, UsageError
from ragserve.cli.arguments import parse
from ragserve.config import Settings
from ragserve.server.question_log import QuestionLog
from ragserve.threads import LoopThread
from tests.generation.test_remote import Peer
from tests.server.modelless import modelless, write_files

FILES = {"hr/pay.txt": "The salary is 50.", "legal/hr/case.txt": "The salary case.", "sales/a.txt": "The price is 9."}


def key(name, *folders, **more):
    return {"name": name, "key": f"{name}-key", "folders": folders} | more


def bearer(name):
    return {"Authorization": f"Bearer {name}-key"}


def listed(client, name):
    return [each["name"] or each["path"] for each in client.get("/documents", bearer(name)).json]


@pytest.fixture
def drive(tmp_path):
    return write_files(tmp_path.resolve() / "srv/drive", FILES)


@pytest.fixture
def index(tmp_path):
    return tmp_path / "index"


def test_a_folder_means_one_place_however_it_is_written(index, drive, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "link").symlink_to(drive)
    ways = ["hr", "hr/", "./hr", "drive/hr", "srv/drive/hr", "~/srv/drive/hr", f"{drive}/sales/../hr", "link/hr"]
    keys = [key(str(number), way, write=True) for number, way in enumerate(ways)]
    with modelless(index, drive, keys=keys) as client:
        assert client.call("PUT", "/documents/drive/hr/new.txt", "New.", bearer(0)).json["passages"] == 2
        for number in range(len(ways)):
            assert listed(client, number) == ["drive/hr/pay.txt", "drive/hr/new.txt"]


def test_a_folder_that_could_be_two_places_is_refused_and_one_that_is_none_is_warned_of(index, drive, caplog):
    with pytest.raises(UsageError, match=r"'hr' of the key 'a' could be \S+drive/hr or \S+legal/hr"):
        modelless(index, drive / "hr", drive / "legal", keys=[key("a", "hr")]).__enter__()
    with modelless(index, keys=[key("a", "sails")]) as client:
        assert listed(client, "a") == []
    assert "'sails', which does not exist" in caplog.text


def test_a_key_writes_only_if_it_may_and_only_among_its_own_uploads(index, drive):
    keys = [key("hr", "hr", write=True), key("reader", "*"), key("sales", "sales", write=True)]
    with modelless(index, drive, keys=keys, api_key="all-key") as client:
        for name in ("hr/a.txt", "sales/a.txt"):
            assert client.call("PUT", f"/documents/{name}", "Text.", bearer("all")).status == 200
        for method in ("PUT", "DELETE"):
            assert "write = true" in client.call(method, "/documents/hr/a.txt", "X.", bearer("reader")).error
            for name in ("a.txt", "sales/a.txt", "hr2/a.txt", "hr/%2E%2E/sales/a.txt", "hr/..%5Csales/a.txt", "hr"):
                reply = client.call(method, f"/documents/{name}", "X.", bearer("hr"))
                assert (reply.status, "drive/hr/" in reply.error) == (403, True)
        assert client.call("DELETE", "/documents/hr/a.txt", None, bearer("hr")).status == 200
        assert listed(client, "sales") == ["drive/sales/a.txt", "sales/a.txt"]
        assert len(listed(client, "reader")) == 4


def test_keys_with_other_folders_share_no_cached_prefix_and_see_no_counters(index, drive):
    with modelless(index, drive, keys=[key("a", "hr"), key("b", "hr"), key("c", "legal"), key("d", "*")]) as client:
        for name in "abcd":
            client.post("/query", {"question": "What is the salary?"}, bearer(name))
        salts = [sampling.cache_salt for _, sampling in client.parrot.calls]
        assert (salts[0], len(set(salts))) == (salts[1], 3)
        assert [client.get("/metrics", bearer(name)).status for name in "ad"] == [403, 200]
        assert [any(client.get("/status", bearer(name)).json["counters"].values()) for name in "ad"] == [False, True]


def test_a_key_is_told_no_path_of_the_servers_own(index, drive, tmp_path):
    with modelless(index, drive, keys=[key("hr", "hr", write=True)]) as client:
        asking = {"question": "Text of hr?", "where": "hr"}
        tool = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "list_documents"}}
        headers = bearer("hr") | {"Accept": "application/json, text/event-stream", "Content-Type": "application/json"}

        def replies():
            bodies = [("/query", asking), ("/query", asking | {"stream": True}), ("/search", asking), ("/mcp", tool)]
            return [client.get("/documents", headers), *(client.post(*body, headers) for body in bodies)]

        client.call("PUT", "/documents/drive/hr/new.txt", "More text of hr.", headers)
        sound = replies()
        assert {each["source"] for each in sound[0].json} == {each["path"] for each in sound[0].json}
        assert all("drive/hr/" in reply.text for reply in sound)
        index.rename(tmp_path / "moved")
        broken = replies()
    assert all("tell whoever runs it" in reply.text for reply in broken)
    assert not any(tmp_path.name in reply.text for reply in sound + broken)


def test_a_key_is_told_neither_the_address_nor_the_words_of_a_remote_generator_that_refuses(index, drive, caplog):
    with closing(LoopThread("peer")) as loop:
        loop.run((peer := Peer()).start())
        settings = {"keys": [key("hr", "hr"), key("all", "*")], "generator_url": f"{peer.url}/v1", "model": "served"}
        with modelless(index, drive, **settings) as client:
            peer.refusal = (400, '{"error": "/srv/models/a has no such role"}')
            for name, stream in product(("hr", "all"), (False, True)):
                told = client.post("/query", {"question": "The salary?", "stream": stream}, bearer(name)).text
                assert "invalid_request_error" in told
                assert (peer.url in told) == ("/srv/models" in told) == (name == "all")
        loop.run(peer.runner.cleanup())
    assert "no such role" in caplog.text


def test_a_key_cannot_guess_at_the_folders_above_those_that_it_is_shown(index, drive):
    with modelless(index, drive, keys=[key("hr", "hr", write=True), key("all", "*")]) as client:
        client.call("PUT", "/documents/drive/hr/new.txt", "A new salary.", bearer("hr"))

        def found(name, where):
            asked = {"question": "salary", "mode": "keyword", "where": where}
            return sorted(each["source"] for each in client.post("/search", asked, bearer(name)).json)

        for guess in (f"{drive}/hr", "srv", "s?v/drive", "/*/*/*/*/*/*", "index", f"{index}/*", ["none", "srv"]):
            assert (found("hr", guess), bool(found("all", guess))) == ([], True), guess
        assert found("hr", "/drive/hr") == ["drive/hr/pay.txt"]
        assert found("hr", ["pay.txt", "/uploads", "legal"]) == ["drive/hr/pay.txt", "uploads/drive/hr/new.txt"]
        for name, path, status in (("all", drive, 200), ("hr", drive, 404), ("hr", "drive", 200)):
            assert client.get(f"/documents/{path}/hr/pay.txt", bearer(name)).status == status


def test_where_takes_a_list_at_every_door_but_not_an_empty_one(index, drive):
    with modelless(index, drive) as client:
        rag, where = client.pipeline, ["pay.txt", "sales"]
        assert rag.count(where) == len(rag.search("salary price", where=where)) == 2
        assert Settings.load(where=parse(["ask", "q", "--where=pay.txt", "--where=sales"]).where).where == tuple(where)
        chat = {"model": "ragserve", "messages": [{"role": "user", "content": "What is the salary?"}], "where": where}
        call = {"name": "list_documents", "arguments": {"where": where}}
        tool = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": call}
        headers = {"Accept": "application/json", "Content-Type": "application/json"}
        for reply in (client.post("/v1/chat/completions", chat), client.post("/mcp", tool, headers)):
            assert "pay.txt" in reply.text and "case.txt" not in reply.text
        assert rag.count([f"[{number}]" for number in range(255)] + ["sales"]) == 1
        for wrong in ([], ["hr", ""], [["hr"]], 7, ["hr"] * 257):
            assert "where: give a glob" in client.post("/query", {"question": "salary", "where": wrong}).error


def test_a_where_that_matches_nothing_says_so_even_if_it_matches_outside(index, drive):
    with modelless(index, drive, keys=[key("hr", "hr")]) as client:
        asked = {"question": "price", "where": "sales"}
        assert "No document matches where='sales'" in client.post("/query", asked, bearer("hr")).json["warnings"][0]
        for where, warning in (("sales", "No document matches where"), ("hr", None)):
            reply = client.post("/search", asked | {"where": where, "mode": "keyword"}, bearer("hr"))
            assert (reply.json, reply.headers["Ragserve-Warning"]) == ([], warning)
        assert client.post("/search", asked | {"scope": {"folders": None}}, bearer("hr")).status == 400


def test_the_library_takes_a_scope_and_nothing_else_in_its_place(index, drive):
    with modelless(index, drive) as client:
        rag: RagPipeline = client.pipeline
        assert [source.name for source in rag.ask("What is the salary?", scope=Scope.of(drive / "hr")).sources] == [
            "pay.txt"
        ]
        for folder, names in (("hr", {"pay.txt"}), ("nowhere", set())):
            scope = Scope.of(drive / folder)
            reads = rag.search("salary", scope=scope), *rag.search_many(["salary"], scope=scope)
            assert [{source.name for source in found} & {"pay.txt"} for found in reads] == [names] * 2
        for wrong in (None, "hr"):
            with pytest.raises(UsageError, match=r"Scope\.of"):
                rag.search("salary", scope=wrong)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ('key = "hush"', "keys.0.folders: Field required"),
        ('key = "hush"\nfolders = [""]', "keys.0.folders.0"),
        ('key = "hush"\nfolders = "hr"\nwrites = true', "keys.0.writes"),
        ('key = " "\nfolders = ["hr"]', "keys.0.key: give one line"),
        ('key = "hush\\nhush"\nfolders = ["hr"]', "keys.0.key: give one line"),
        ('key = "main-hush "\nfolders = ["hr"]', "a has the same key as api_key"),
    ],
)
def test_a_bad_table_is_refused_without_showing_its_key(tmp_path, table, message):
    (tmp_path / "settings.toml").write_text(f'api_key = "main-hush"\n[[keys]]\nname = "a"\n{table}')
    with pytest.raises(UsageError, match=message) as refusal:
        Settings.load(tmp_path / "settings.toml")
    assert "hush" not in str(refusal.value)


def test_the_log_says_who_asked_what_and_the_metrics_count_nothing_found_apart(index, drive, tmp_path):
    log, odd = tmp_path / "questions.jsonl", "zebra\n\u2028żubr"
    with modelless(index, drive, keys=[key("hr", "hr"), key("all", "*")], question_log=log) as client:
        for route, question in (
            ("/query", "What is the salary?"),
            ("/query", odd),
            ("/query", "Hello"),
            ("/search", "salary"),
        ):
            assert client.post(route, {"question": question}, bearer("hr")).status == 200
        metrics = client.get("/metrics", bearer("all")).text
    lines = [json.loads(line) for line in log.read_text(encoding="utf-8").splitlines()]
    assert [(line["key"], line["question"], line["outcome"], line["found"]) for line in lines] == [
        ("hr", "What is the salary?", "answered", True),
        ("hr", odd, "nothing_found", False),
        ("hr", "Hello", "answered", False),
        ("hr", "salary", "searched", True),
    ]
    assert lines[0]["sources"] == [{"source": str(drive / "hr/pay.txt"), "page": None, "title": "pay"}]
    assert log.stat().st_mode & 0o077 == 0
    assert 'outcome="nothing_found"} 1.0' in metrics and 'outcome="answered"} 2.0' in metrics


def test_a_log_that_cannot_be_written_stops_the_start_but_no_answer(index, drive, caplog):
    log = drive / "logs/questions.jsonl"
    with pytest.raises(UsageError, match="give question_log another file"):
        modelless(index, drive, question_log=log).__enter__()
    log.parent.mkdir()
    with modelless(index, drive, question_log=log) as client:
        log.unlink()
        log.parent.rmdir()
        assert [client.post("/query", {"question": "salary"}).status for _ in range(2)] == [200, 200]
    assert caplog.text.count("Questions are not being logged") == 1
    assert "would let anyone search it" in caplog.text


def test_a_full_disk_tears_no_line_of_the_log_and_a_line_that_a_kill_tore_spoils_no_other(tmp_path, caplog):
    resource = pytest.importorskip("resource")
    (path := tmp_path / "log.jsonl").write_text('{"time": "torn')

    def note(question):
        (log := QuestionLog(path)).note("hr", question, "answered")
        log.close()

    note("first")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000_000, limits[1]))
    try:
        note("lost " * 2_000_000)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    note("last")
    assert [json.loads(line)["question"] for line in path.read_text().splitlines()[1:]] == ["first", "last"]
    assert "not being logged" in caplog.text


def test_a_folder_written_like_another_root_opens_none_of_that_roots_uploads(index, drive):
    write_files(drive, {"hr/2025/plan.txt": "The plan."})
    other = write_files(drive.parent / "hr", {"rules.txt": "The rules."})
    keys = [key("year", "hr/2025", write=True), key("other", str(other), write=True)]
    with modelless(index, drive, other, keys=keys) as client:
        assert client.call("PUT", "/documents/hr/2025/pay.txt", "Secret.", bearer("other")).status == 200
        assert client.call("DELETE", "/documents/hr/2025/pay.txt", None, bearer("year")).status == 403
        assert len(listed(client, "year")) == 1


def test_a_blank_api_key_and_a_repeated_name_are_refused():
    with pytest.raises(UsageError, match="api_key"):
        Settings.load(api_key=" ")
    with pytest.raises(UsageError, match="two keys are called a"):
        Settings.load(keys=[key("a", "hr"), key("a", "sales") | {"key": "another"}])
