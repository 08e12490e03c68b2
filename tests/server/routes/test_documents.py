"""On a real index, with an embedder that needs no model."""

import errno
import shutil
import threading
from contextlib import ExitStack
from urllib.parse import quote

import pytest

import ragserve
from harness.client import Client, finish, until
from harness.embedders import WordEmbedder
from ragserve.index import folder as index_folder
from ragserve.ingest import file_reader, queue
from ragserve.server.lifecycle import Server, listen

LARGE = "\n\n".join(f"Paragraph {number} " + "word " * 30 for number in range(400))


class GatedEmbedder(WordEmbedder):
    """Takes one of `permits` for each batch of the file called large."""

    def __init__(self):
        super().__init__()
        self.permits, self.is_waiting = threading.Semaphore(0), threading.Event()

    def embed_passages(self, texts):
        if texts[0].startswith("large\n"):
            self.is_waiting.set()
            assert self.permits.acquire(timeout=60)
        return super().embed_passages(texts)


@pytest.fixture
def embedder(monkeypatch):
    embedder = GatedEmbedder()
    monkeypatch.setattr(index_folder, "load_embedder", lambda name, progress: embedder)
    return embedder


@pytest.fixture
def client(tmp_path, embedder):
    with ragserve.RagPipeline(index=tmp_path / "index", port=0) as pipeline:
        pipeline.parts.knowledge(create=True)
        with Server(pipeline, listen(pipeline.settings)) as server:
            server.open()
            yield Client(server.url, pipeline)
            embedder.permits.release(100)


def stored(client):
    """Every file and empty folder among the uploads, arriving or at rest."""
    index = client.pipeline.settings.index
    paths = [*index.glob("uploads/**/*"), *index.glob("incoming/**/*")]
    return {
        path.relative_to(index).as_posix().removeprefix("uploads/"): path.read_text() if path.is_file() else None
        for path in paths
        if path.is_file() or not any(path.iterdir())
    }


def names(client):
    return [document["name"] for document in client.get("/documents").json]


def found(client, word):
    return [source.text for source in client.pipeline.search(word, mode="keyword")]


def waiting(client):
    return [turn for turn in client.pipeline.parts.editor().queue.turns if not turn.has_started]


@pytest.mark.parametrize(
    "name", ["notes.txt", "données 索引\u202f1.md", "50% {of} #1.txt", "a..b.txt", "hr/2024/a.txt"]
)
def test_an_upload_is_listed_replaced_and_removed_by_its_name(client, name):
    path = f"/documents/{quote(name)}"
    assert client.call("PUT", path, "one").json["added"] == 1
    assert client.call("PUT", path, "one").json["unchanged"] == 1
    assert client.call("PUT", path, "two").json["updated"] == 1
    assert [(each["name"], each["path"]) for each in client.get("/documents").json] == [(name, f"uploads/{name}")]
    assert (stored(client), found(client, "one two")) == ({name: "two"}, ["two"])
    assert client.call("DELETE", f"/documents/{quote(name, safe='')}").json == {"removed": 1}
    assert (names(client), stored(client)) == ([], {})
    assert client.call("DELETE", path).status == 404


@pytest.mark.parametrize("method", ["PUT", "DELETE"])
def test_a_name_cannot_leave_the_upload_folder(client, tmp_path, method):
    bad = ["..", "../a.txt", "..%2Fa.txt", "b/../../a.txt", "%2Fa.txt", "b//a.txt", "b/", "b%5Ca.txt", "b/.a.txt"]
    for name in [*bad, "a%00.txt", "a" * 256, "a/" * 300 + "a"]:
        reply = client.call(method, f"/documents/{name}", "text")
        assert (reply.status, reply.json["error"]["param"]) == (400, "name")
    assert (list(tmp_path.rglob("*.txt")), stored(client)) == ([], {})


def test_a_file_and_a_folder_cannot_share_a_name(client):
    client.call("PUT", "/documents/hr/notes", "text")
    assert [client.call("PUT", f"/documents/{name}", "more").status for name in ("hr", "hr/notes/a.txt")] == [409, 409]
    assert client.call("DELETE", "/documents/hr").status == 404
    assert (names(client), stored(client)) == (["hr/notes"], {"hr/notes": "text"})


@pytest.mark.parametrize("body", [b"", b" \r\n\t", bytes(range(256)) * 8])
def test_an_empty_or_unreadable_upload_keeps_the_earlier_version(client, body):
    client.call("PUT", "/documents/refunds.txt", "A refund takes 14 days.")
    for name in ("refunds.txt", "new/new.txt"):
        reply = client.call("PUT", f"/documents/{name}", body)
        assert (reply.status, reply.error.partition(":")[0]) == (422, f"{name} cannot be read")
    assert (found(client, "refund"), stored(client)) == ([text := "A refund takes 14 days."], {"refunds.txt": text})


def test_if_none_match_refuses_a_name_among_the_uploads_or_the_servers_own_files(client, tmp_path):
    (tmp_path / "docs/hr").mkdir(parents=True)
    (tmp_path / "docs/hr/leave.txt").write_text("text")
    client.pipeline.ingest(tmp_path / "docs")

    def put(name):
        reply = client.call("PUT", f"/documents/{name}", "first", {"If-None-Match": "*"})
        return reply.status if reply.status == 200 else (reply.status, reply.json["error"]["code"])

    assert [put(name) for name in ("it/a.txt", "a.txt", "a.txt")] == [200, 200, (412, "upload_exists")]
    assert [put(name) for name in ("leave.txt", "hr/leave.txt")] == [(412, "document_exists")] * 2
    assert [put(name) for name in ("it/leave.txt", "eave.txt")] == [200, 200]
    assert client.call("DELETE", "/documents/hr/leave.txt").status == 404
    assert None in names(client)


def test_the_list_is_sent_again_only_when_it_has_changed(client, monkeypatch):
    unless = {"If-None-Match": client.get("/documents").headers["ETag"]}
    with monkeypatch.context() as patch:
        patch.setattr(client.pipeline, "documents", lambda scope: pytest.fail("the list was read"))
        assert client.get("/documents", unless).status == 304
    client.call("PUT", "/documents/a.txt", "text")
    assert [len(client.get("/documents", unless).json) for _ in range(2)] == [1, 1]


def test_a_read_only_server_refuses_changes(start):
    client = start(read_only=True)
    assert [client.call(method, "/documents/a.txt", "text").status for method in ("PUT", "DELETE")] == [403, 403]
    assert client.get("/documents").json == []


def test_an_upload_that_breaks_off_leaves_nothing(client):
    connection = client.send("PUT", "/documents/a.txt", "half", {"Content-Length": "8"})
    until(lambda: client.get("/status").json["in_flight"])
    connection.close()
    until(lambda: not client.get("/status").json["in_flight"])
    assert (stored(client), names(client)) == ({}, [])


def test_a_client_that_leaves_while_its_file_is_read_changes_nothing(client, embedder):
    embedder.permits.release()
    client.call("PUT", "/documents/large.txt", "Earlier.")
    embedder.is_waiting.clear()
    connection = client.send("PUT", "/documents/large.txt", LARGE)
    assert embedder.is_waiting.wait(60)
    connection.close()
    until(lambda: not client.get("/status").json["in_flight"])
    embedder.permits.release(100)
    until(lambda: not any((client.pipeline.settings.index / "incoming").iterdir()))
    assert (stored(client), found(client, "earlier word")) == ({"large.txt": "Earlier."}, ["Earlier."])


def test_small_changes_pass_a_large_upload_and_questions_go_on(client, embedder, monkeypatch):
    monkeypatch.setattr(queue, "LEAST_RUN_S", 0)
    client.call("PUT", "/documents/old.txt", "Old.")
    large = client.send("PUT", "/documents/large.txt", LARGE)
    assert embedder.is_waiting.wait(60)
    small = [client.send("PUT", "/documents/small.txt", "Small."), client.send("DELETE", "/documents/old.txt")]
    until(lambda: len(waiting(client)) == 2)
    embedder.permits.release(2)
    assert [finish(connection).status for connection in small] == [200, 200]
    assert (names(client), found(client, "small old word")) == (["small.txt"], ["Small."])
    embedder.permits.release(100)
    assert finish(large).json["passages"] == 401
    assert (set(stored(client)), client.pipeline.info().problems) == ({"large.txt", "small.txt"}, ())


def test_a_small_upload_that_needs_the_memory_of_a_large_one_waits_and_is_not_refused(client, embedder, monkeypatch):
    def greedy(*arguments):
        with arguments[3].room(2**50, 2**50) as size_bytes:
            given.append(size_bytes)
            yield from plain(*arguments)

    plain, given = file_reader.read_passages, []
    monkeypatch.setattr(file_reader, "read_passages", greedy)
    client.pipeline.parts.bound_memory()
    client.pipeline.memory.shortage = lambda size_bytes: None  # The room is never filled.
    large = client.send("PUT", "/documents/large.txt", LARGE)
    assert embedder.is_waiting.wait(60)
    small = client.send("PUT", "/documents/small.txt", "Small.")
    until(lambda: waiting(client))
    embedder.permits.release(100)
    assert (finish(small).json["passages"], finish(large).status, given) == (401, 200, [given[0]] * 2)


def test_a_change_that_was_made_is_reported_although_slow_readers_hold_all_the_memory_for_requests(client, monkeypatch):
    def overdrawing(change):
        def changed(*arguments, **options):
            stack.enter_context(memory.take("requests", 0)).cover(2 * memory.shares["requests"])
            return change(*arguments, **options)

        return changed

    memory = client.pipeline.memory
    for method, name in (("PUT", "upload"), ("DELETE", "remove_upload")):
        monkeypatch.setattr(client.pipeline, name, overdrawing(getattr(client.pipeline, name)))
        with ExitStack() as stack:
            assert client.call(method, "/documents/a.txt", "text").status == 200


def test_a_name_taken_while_a_large_file_is_read_is_not_overwritten(client, embedder):
    large = client.send("PUT", "/documents/large.txt", LARGE, {"If-None-Match": "*"})
    assert embedder.is_waiting.wait(60)
    small = client.send("PUT", "/documents/large.txt", "Small.")
    until(lambda: waiting(client))
    embedder.permits.release(100)
    assert (finish(small).status, finish(large).status) == (200, 412)
    assert (stored(client), found(client, "small word")) == ({"large.txt": "Small."}, ["Small."])


def test_a_file_that_the_index_does_not_hold_can_still_be_removed(client):
    (client.pipeline.settings.index / "uploads").mkdir()
    (client.pipeline.settings.index / "uploads/orphan.txt").write_text("text")
    assert (client.call("DELETE", "/documents/orphan.txt").status, stored(client)) == (200, {})


def test_an_upload_that_cannot_be_written_says_so(fake, tmp_path):
    fake.pipeline.settings.index.rename(tmp_path / "moved")
    fake.pipeline.settings.index.write_text("a file where the folder should be")
    reply = fake.call("PUT", "/documents/a.txt", "text")
    assert reply.status == 507
    assert "could not be stored" in reply.error


def test_a_disk_that_fills_during_the_change_says_so_and_keeps_the_earlier_version(client, monkeypatch):
    def fill(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    client.call("PUT", "/documents/a.txt", "one")
    monkeypatch.setattr(shutil, "copyfileobj", fill)
    assert (client.call("PUT", "/documents/a.txt", "two").status, stored(client)) == (507, {"a.txt": "one"})
