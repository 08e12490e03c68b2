import pytest

from ragserve import RagPipeline, Scope
from ragserve.cli.arguments import parse
from ragserve.config import Settings
from ragserve.errors import UsageError


def test_the_variables_that_kubernetes_sets_for_a_service_are_ignored(monkeypatch, caplog):
    address = "tcp://10.0.0.1:80"
    links = {"PORT": address, "SERVICE_HOST": "10.0.0.1", "SERVICE_PORT_HTTP": "80", "PORT_80_TCP_PROTO": "tcp"}
    for name, value in {**links, "GPU_PORT": address, "TOP_K": "7"}.items():
        monkeypatch.setenv(f"RAGSERVE_{name}", value)
    assert (Settings.load().model_dump(exclude_unset=True), caplog.text) == ({"top_k": 7}, "")


def test_a_misspelt_variable_is_refused_and_a_strange_one_is_warned_of(monkeypatch, caplog):
    monkeypatch.setenv("RAGSERVE_IMAGE_TAG", "1")
    Settings.load()
    assert "RAGSERVE_IMAGE_TAG is not a setting" in caplog.text
    monkeypatch.setenv("RAGSERVE_APIKEY", "secret")
    with pytest.raises(UsageError, match="did you mean api_key"):
        Settings.load()


def test_reasoning_gets_tokens_of_its_own_unless_max_tokens_is_given():
    default, thinking = Settings.load(), Settings.load(reasoning_effort="medium")
    assert (default.reply_tokens, thinking.reply_tokens, thinking.sampling.reasoning_tokens) == (256, 4352, 4096)
    assert thinking.for_question({"max_tokens": 99}).reply_tokens == 99


def test_every_option_of_serve_is_a_setting():
    options = vars(parse(["serve"])).keys() - {"command", "config", "json"}
    assert {"docs", "watch"} <= options <= Settings.model_fields.keys()


@pytest.mark.parametrize("name", ["~", "~nobody-here", "~$draft"])
def test_a_tilde_means_a_home_folder_only_where_there_is_one(monkeypatch, tmp_path, name):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    folder = tmp_path.resolve() / ("home" if name == "~" else name)
    (folder / "docs").mkdir(parents=True)
    (folder / "docs/a.txt").write_text("Text.")
    (folder / "s.toml").write_text(f"index = '{name}/kb'\ndocs = '{name}/docs'\nquestion_log = '{name}/log'")
    with RagPipeline(f"{name}/s.toml") as rag:
        settings = rag.settings
        assert (settings.keys_path, settings.question_log.resolve()) == (folder / "kb.keys", folder / "log")
        assert rag.ingest(*settings.docs, dry_run=True).added == 1
    assert Scope.of(*settings.docs) == Scope.of(folder / "docs")
