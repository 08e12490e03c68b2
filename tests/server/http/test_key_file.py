import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.client import PATIENCE_S, until
from ragserve import UsageError
from ragserve.cli import run
from ragserve.config import Settings
from ragserve.server import lifecycle
from tests.server.modelless import modelless, write_files


@pytest.fixture
def key(tmp_path, capsys, monkeypatch):
    """Runs `ragserve key`, and gives its JSON or its error."""
    monkeypatch.setattr(lifecycle, "_KEYS_POLL_S", 0.02)

    def key(*arguments):
        status = run(["key", *map(str, arguments), "--index", str(tmp_path / "index"), "--json"])
        said = capsys.readouterr()
        return said.err if status else json.loads(said.out)

    return key


def listed(client, key):
    try:
        reply = client.get("/documents", {"Authorization": f"Bearer {key}"})
    except ConnectionError:  # The key was removed in mid-request.
        return None
    return [each["path"] for each in reply.json] if reply.status == 200 else reply.status


def test_a_running_server_takes_up_a_new_key_and_drops_a_removed_one_and_stays_locked(key, tmp_path):
    drive = write_files(tmp_path / "drive", {"hr/a.txt": "Text.", "it/b.txt": "Text."})
    with modelless(tmp_path / "index", drive) as client:
        made = key("add", "--folder", "hr", "Zoë", "--write")["key"]
        until(lambda: listed(client, made) == ["drive/hr/a.txt"])
        assert listed(client, "other") == 401
        assert key("list") == [{"name": "Zoë", "folders": ["hr"], "write": True}]
        assert made not in (tmp_path / "index.keys").read_text()
        key("remove", "Zoë")
        until(lambda: listed(client, made) == 401)
    with modelless(tmp_path / "index") as client:
        assert client.get("/documents").status == 401


def test_a_removed_key_loses_the_answer_that_it_was_waiting_for(key, tmp_path):
    headers = {"Authorization": f"Bearer {key('add', 'anna', '--folder', '*')['key']}"}
    with modelless(tmp_path / "index", write_files(tmp_path / "drive", {"a.txt": "The rent is 9."})) as client:
        client.parrot.speaking.clear()
        with ThreadPoolExecutor(1) as pool:
            asking = pool.submit(client.post, "/query", {"question": "What is the rent?"}, headers)
            until(lambda: client.parrot.futures)
            key("remove", "anna")
            assert isinstance(asking.exception(PATIENCE_S), ConnectionError)
        until(client.parrot.futures[0].cancelled)


def test_a_key_of_the_settings_file_works_beside_them_until_it_is_removed(key, tmp_path, caplog):
    (config := tmp_path / "a.toml").write_text('[[keys]]\nname = "old"\nkey = "hush"\nfolders = "*"')
    made = key("add", "new", "--folder", "*")["key"]
    with modelless(tmp_path / "index", config=config) as client:
        assert listed(client, "hush") == listed(client, made) == []
        key("remove", "old", "--config", config)
        until(lambda: listed(client, "hush") == 401)
        (tmp_path / "index.keys").write_text("keys = 7")
        until(lambda: "not taken up" in caplog.text)
        assert (listed(client, "hush"), listed(client, made)) == (401, [])
    with pytest.raises(UsageError, match=r"index\.keys"):
        modelless(tmp_path / "index").__enter__()


def test_a_folder_on_a_drive_that_is_still_empty_opens_when_its_files_come(key, tmp_path):
    (tmp_path / "drive/hr").mkdir(parents=True)
    made = key("add", "hr", "--folder", "hr")["key"]
    with modelless(tmp_path / "index", docs=str(tmp_path / "drive")) as client:
        client.pipeline.ingest(write_files(tmp_path / "drive", {"hr/a.txt": "Text.", "b.txt": "Text."}))
        assert listed(client, made) == ["drive/hr/a.txt"]


def test_mistakes_are_refused_with_their_cure_and_change_nothing(key, tmp_path, monkeypatch):
    monkeypatch.chdir(write_files(tmp_path / "drive", {"hr/a.txt": "Text."}))
    key("add", "anna", "--folder", "hr")
    assert "already called anna" in key("add", "anna", "--folder", "*")
    assert "--folder FOLDER" in key("add", "ben")
    assert "is a file" in key("add", "ben", "--folder", "hr/a.txt")
    assert "did you mean anna" in key("remove", "ana")
    assert "set keys_file" in key("add", "ben", "--folder", "*", "--keys-file", "hr/a.txt/keys")
    assert key("list") == [{"name": "anna", "folders": [str(tmp_path / "drive/hr")], "write": False}]
    assert Settings.load(index=tmp_path / "index").needs_key
