import json
import re
import subprocess
import sys
import tomllib
from pathlib import Path
from xml.etree import ElementTree

import pytest

from ragserve.cli import run
from ragserve.config import Settings
from ragserve.generation import probe
from ragserve.profiler import profiling
from tests import tiny
from tests.handbook import MODEL, write_handbook

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli")
    assert run(["ingest", str(write_handbook(folder / "handbook")), "--index", str(folder / "index")]) == 0
    return folder / "index"


@pytest.fixture
def command(capsys, index, monkeypatch):
    monkeypatch.setenv("RAGSERVE_INDEX", str(index))
    monkeypatch.setenv("RAGSERVE_MODEL", MODEL)

    def command(*arguments, status=0):
        capsys.readouterr()
        actual, output = run(list(map(str, arguments))), capsys.readouterr()
        assert actual == status, output.err
        return output.err if status else json.loads(output.out) if "--json" in arguments else output.out

    return command


def test_help_imports_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "ragserve", "ask", "--help"],
        capture_output=True,
        text=True,
        cwd=ROOT,
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "--gpu-memory" in done.stdout and "pydantic" in imported
    assert not imported & {"torch", "numpy", "faiss", "aiohttp", "transformers"}


def test_ingest_info_search_and_remove(command, tmp_path):
    (tmp_path / "note.txt").write_text("The wifi password is \x1b[31mtangerine.")
    (tmp_path / "blob.bin").write_bytes(bytes(range(256)))
    report = command("ingest", tmp_path, "--json")
    assert (report["added"], len(report["skipped"])) == (1, 1)
    assert command("info", "--json")["documents"] == 4 and "Verified" in command("info")
    assert set(command("search", "wifi", "--mode", "keyword", "--json")[0]) >= {
        "source",
        "page",
        "text",
        "score",
        "kept",
    }
    assert "is tangerine" in command("search", "wifi password")
    assert "Removed 1 document." in command("remove", tmp_path)
    assert "holds nothing" in command("remove", tmp_path, status=1)
    assert "nothing could be read" in command("ingest", tmp_path / "blob.bin", status=1)


@pytest.mark.parametrize(("question", "mode"), [("How much may a room cost?", "hybrid"), ("hotel limit", "keyword")])
def test_search_shows_the_sentences_that_match_and_not_the_rest(command, question, mode):
    shown = command("search", question, "--mode", mode, "--top-k", 1)
    assert "140 euros" in shown and "receipts" not in shown


def test_serve_ingests_its_docs_before_the_model_loads(command, tmp_path, monkeypatch, caplog):
    (tmp_path / "good.txt").write_text("text")
    (tmp_path / "bad.bin").write_bytes(b"\0")
    documents = []
    monkeypatch.setattr("ragserve.server.lifecycle.serve", lambda rag, load, on_ready: load())
    monkeypatch.setattr("ragserve.pipeline.RagPipeline.load", lambda rag: documents.append(len(rag.documents())))
    command("serve", "--docs", tmp_path, "--index", tmp_path / "index")
    assert documents == [1] and "bad.bin: unknown type" in caplog.text


def test_ask_prints_the_answer_and_then_its_sources(command):
    answer, _, sources = command("ask", "How long is parental leave?", "--max-tokens", 16).partition("Sources:")
    assert "26 weeks" in answer and "leave.md" in sources


def test_explain_shows_what_was_searched_for_and_kept(command):
    shown = command("ask", "How long is parentl leave?", "--max-tokens", 1, "--explain")
    assert "Searched for: How long is parental leave?" in shown and "Parental leave lasts 26 weeks." in shown


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["serach", "x"], 2, "did you mean search"),
        (["ask", "x", "--gpu-mem", "8GiB"], 2, "did you mean --gpu-memory"),
        (["ask", "two", "words"], 2, "put quotes"),
        (["ask", "x", "--ram", "8"], 2, "8GiB"),
        (["ask", "x", "--config", "missing.toml"], 2, "cannot read missing.toml"),
        (["ask", "x", "--model", "./missing"], 1, "not a folder"),
        (["bench", "questions.txt", "--url", "x", "--burst", 2, "--rate", 1], 2, "--burst or --rate"),
        (["profile", "--rate", 0], 2, "above 0"),
    ],
)
def test_a_mistake_gets_one_line_and_no_traceback(command, arguments, status, message):
    assert message in command(*arguments, status=status).splitlines()[-1]


def test_flags_win_over_the_environment_and_that_over_the_file(tmp_path, monkeypatch):
    (tmp_path / "settings.toml").write_text("top_k = 1\nmax_tokens = 1\nseed = 1")
    monkeypatch.setenv("RAGSERVE_MAX_TOKENS", "2")
    monkeypatch.setenv("RAGSERVE_SEED", "2")
    settings = Settings.load(tmp_path / "settings.toml", seed="3")
    assert (settings.top_k, settings.max_tokens, settings.seed) == (1, 2, 3)


def test_plan_predicts_a_70b_model_on_a_described_card_from_its_configuration_alone(command, tmp_path):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}
    config = {"model_type": "llama", "num_key_value_heads": 8, "vocab_size": 128256, "dtype": "bfloat16", **sizes}
    (tmp_path / "config.json").write_text(json.dumps(config))
    arguments = ("plan", "--model", tmp_path, "--hardware", ROOT / "examples" / "24gb-card.toml")
    plan = command(*arguments, "--json")
    assert sum(plan["layers"].values()) == 80 and min(plan["layers"].values()) > 0
    assert 0.9 * plan["gpu_budget_bytes"] < sum(plan["gpu_bytes"].values()) <= plan["gpu_budget_bytes"] < 24 * 2**30
    assert all(option["predicted"]["answer_s"] < plan["predicted"]["answer_s"] for option in plan["options"])
    assert all(words in command(*arguments) for words in ("Predicted:", "reading weights from disk", "--quantize int4"))


def test_plan_reports_a_spoilt_probe_and_keeps_a_quiet_one(command, tiny_llama, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(probe, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(probe, "measure", lambda *_: tiny.MACHINE)
    for share, is_spoilt in ((0.5, True), (0.0, False)):
        caplog.clear()
        monkeypatch.setattr(probe, "watch_others", lambda share=share: lambda: share)
        command("plan", "--model", tiny_llama[0])
        assert ("Other programs used 50% of the cores" in caplog.text) == is_spoilt
        assert (tmp_path / "probes").exists() != is_spoilt


def test_profile_writes_a_file_that_config_takes_and_keeps_what_the_file_held(command, tmp_path, monkeypatch, caplog):
    quick = {"_TRIAL_S": 0, "_BACKLOG": 6, "_QUESTIONS": 4, "_ROUNDS": 2, "_CHALLENGERS": 1, "_WORTHWHILE": 9}
    for name, value in (quick | {"watch_others": lambda: lambda: 0.5}).items():
        monkeypatch.setattr(profiling, name, value)
    used_j, real_trial = [0.0], profiling.trial

    def metered_trial(*arguments):
        latencies_s = real_trial(*arguments)
        used_j.append(40.0 * len(latencies_s))
        return latencies_s

    monkeypatch.setattr(profiling, "trial", metered_trial)
    monkeypatch.setattr("ragserve.device.cpu.CpuDevice.energy_j", lambda _: sum(used_j))
    output = tmp_path / "tuned.toml"
    output.write_text("port = 9000")
    report = command("profile", "--output", output, "--max-tokens", 4, "--rate", 2, "--json")
    assert len(report["candidates"]) == 7 and "40 J" in report["measured"].values()
    assert [c["measured_s"] > 0 for c in report["candidates"] if c["chosen"]] == [True]
    assert "saturation" in "".join(ElementTree.parse(report["chart"]).getroot().itertext())
    written = tomllib.loads(output.read_text())
    assert (written["port"], written["profile"]["format"]) == (9000, 2)
    assert "using 50% of the cores" in caplog.text and "machine" not in written["profile"]
    fastest_s = min(candidate["predicted_s"] for candidate in report["candidates"])
    assert 0.3 * fastest_s < report["plan"]["predicted"]["answer_s"] < 1.5 * fastest_s
    assert command("plan", "--config", output, "--json")["layers"]["ram"] == 30 and "Ignoring" not in caplog.text
    command("plan", "--config", output, "--index", tmp_path / "other")
    assert "Ignoring the profile" in caplog.text


def test_eval_scores_a_file_of_questions(command, tmp_path):
    (tmp_path / "q.jsonl").write_text('{"question": "What is the hotel limit?", "answers": ["140 euros"]}')
    assert command("eval", tmp_path / "q.jsonl", "--retrieval-only", "--json")["answer_in_context"] == 1


def test_the_reference_lists_each_setting_once_with_its_default():
    reference = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
    table, listed = reference.partition("## Settings")[2].partition("\n## ")[0], []
    for cells in re.findall(r"(?m)^\| (`[^|]*)\|([^|]*)\|", table):
        names, shown = (re.findall("`(.+?)`", cell) for cell in cells)
        defaults = (Settings.model_fields[name].default for name in names)
        stated = {f"{each:g}" if isinstance(each, float) else str(each) for each in defaults if each}
        assert stated <= set(shown), names
        listed += names
    assert sorted(listed) == sorted(Settings.model_fields)
