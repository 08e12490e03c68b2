"""The same documents, saved by LibreOffice in each format, read the same."""

import pytest

from harness import samples
from ragserve.documents.office import legacy
from tests.documents import saved

MARKS = [
    "Rated for 10^6 cycles of CO2 gas.",
    "Notice is 45 days in Łódź and 東京.",
    "this form (https://example.org/leave)",
]
TABLE = "Region | Town | Fee\nNorth | Ashby | 10\nNorth |  | 20"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    if not legacy.find_libreoffice():
        pytest.skip("needs LibreOffice")
    saved.save_all(legacy.find_libreoffice(), folder := tmp_path_factory.mktemp("saved"))
    return folder


@pytest.mark.parametrize("suffix", ["docx", "odt", "rtf", "doc"])
def test_a_text(folder, read, suffix):
    passages = read(folder / f"a.{suffix}")
    text = "\n\n".join(text for _, text, _ in passages)
    assert passages[0][0] == "a > Terms"
    for phrase in [*MARKS, TABLE, "$250[1] a year.\n", "1. Services\n\n2. Payment\n\n(a) Invoices\n\n(b) Interest"]:
        assert phrase in text
    assert "[1] Waived for students." in " ".join(text.split()) and "200" not in text


def test_a_pdf(folder, texts):
    text = "\n\n".join(texts(folder / "a.pdf"))
    for phrase in [MARKS[0], "Notice is 45 days in Łódź", MARKS[2], TABLE, "$250^1 a year."]:
        assert phrase in text


@pytest.mark.parametrize("suffix", ["xlsx", "ods", "xls"])
def test_a_workbook(folder, texts, suffix):
    warnings = []
    prices = "Item | Weight | Price\nAnvil | 4.5 kg | ¥150,000\nTongs | 1.0 kg | ¥900"
    assert texts(folder / f"a.{suffix}", warnings) == [TABLE, prices, "\n".join(MARKS)]
    assert [warning.partition(" left")[0] for warning in warnings] == [
        "hidden: rows or columns of sheet 1 were",
        "hidden: sheet 3 was",
    ]


@pytest.mark.parametrize("suffix", ["pptx", "odp", "ppt"])
def test_a_presentation(folder, read, suffix):
    warnings = []
    (_, first, _), second = read(folder / f"a.{suffix}", warnings)
    # LibreOffice writes no strike-through into the old format.
    for phrase in [MARKS[0], MARKS[2], "1. Services\n\n2. Payment", "b) Interest", *[MARKS[1]] * (suffix != "ppt")]:
        assert phrase in first
    assert second == ("a", TABLE, 2)
    assert [warning.startswith("hidden: slide 3 ") for warning in warnings] == [True]


def test_a_conversion_is_stopped_at_its_time_limit(folder, refusal, monkeypatch):
    monkeypatch.setattr("ragserve.documents.limits.MAX_CONVERSION_S", 0.1)
    assert refusal(folder / "a.doc").startswith("too large: reading it")


def test_without_libreoffice_the_refusal_names_it(tmp_path, refusal, monkeypatch):
    monkeypatch.setattr(legacy, "find_libreoffice", lambda: None)
    assert "needs LibreOffice" in refusal(samples.compound(tmp_path / "a.doc", {"WordDocument": bytes(32)}))


@pytest.mark.parametrize(
    "content", ["{\\rtf1 Text.}", "<html><p>Text.", "MIME-Version: 1.0\nContent-Type: text/html\n\n<p>Text."]
)
def test_other_formats_under_the_suffix_doc_are_read_as_what_they_are(write, texts, content):
    assert texts(write("a.doc", content)) == ["Text."]
