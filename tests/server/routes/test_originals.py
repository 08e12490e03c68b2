import os
from urllib.parse import quote

import pytest

from harness.client import PATIENCE_S
from tests.server.modelless import modelless, write_files

LONG = "word " * 40_000


@pytest.fixture
def drive(tmp_path):
    files = {"hr/pay é%.txt": "Pay: 5 €", "a.md": "A.", "b.csv": "x,y\n1,2", ".env": "SECRET", "c.bin": b"\0SECRET"}
    return write_files(tmp_path.resolve() / "drive", files | {os.fsdecode(b"caf\xe9.txt"): "Latin name."})


@pytest.fixture
def client(tmp_path, drive):
    with modelless(tmp_path / "index", drive) as client:
        yield client


def get(client, name):
    return client.get(f"/documents/{quote(name)}")


def test_a_file_opens_by_each_name_that_the_server_gives_it(client):
    client.call("PUT", "/documents/new/long.html", f"<p>Upload.</p><!-- {LONG} -->")
    assert get(client, "new/long.html").text == f"<p>Upload.</p><!-- {LONG} -->"
    listed = client.get("/documents").json
    assert {get(client, each[field]).status for each in listed for field in ("document", "path", "source")} == {200}
    client.call("DELETE", "/documents/new/long.html")
    reply = get(client, client.post("/search", {"question": "pay"}).json[0]["name"])
    assert (reply.text, reply.headers["Content-Type"]) == ("Pay: 5 €", "text/plain; charset=utf-8")
    assert reply.headers.get_filename() == "pay é%.txt"
    assert get(client, "b.csv").headers.get_content_disposition() == "attachment"


def test_head_gives_the_length_and_no_body(client):
    with client.raw(b"HEAD /documents/drive/a.md HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n") as reply:
        headers, _, body = reply.makefile("rb").read().partition(b"\r\n\r\n")
    assert (b"Content-Length: 2" in headers, body) == (True, b"")


def test_no_file_opens_that_is_not_a_document(client, drive):
    (drive / "later.txt").write_text("SECRET")
    names = [".env", "c.bin", "later.txt", "hr", "hr/../.env", "../index.sqlite", "index.sqlite", "\0", "*"]
    assert {get(client, start + name).status for start in ("", "drive/", f"{drive}/") for name in names} == {404}


@pytest.mark.timeout(PATIENCE_S)
@pytest.mark.parametrize("swap", ["gone", "link", "pipe", "linked folder"])
def test_what_has_taken_a_documents_place_does_not_open(client, drive, swap):
    path = drive / "hr/pay é%.txt"
    path.unlink()
    if swap == "link":
        path.symlink_to(drive / ".env")
    elif swap == "pipe":
        os.mkfifo(path)
    elif swap == "linked folder":
        path.parent.rmdir()
        path.parent.symlink_to(write_files(drive.parent / "other", {path.name: "SECRET"}))
    reply = get(client, str(path))
    assert (reply.status, reply.json["error"]["code"]) == (404, "no_file")


def test_a_path_that_two_documents_share_asks_for_the_id(client, tmp_path):
    client.pipeline.ingest(write_files(tmp_path / "other/drive", {"a.md": "Another."}))
    assert "give the id" in get(client, "drive/a.md").error
