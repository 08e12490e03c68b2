import sys

import psutil
import pytest

from harness.samples import PDF_IMAGE, pdf, pdf_text
from ragserve.documents.passages import read_passages
from ragserve.units import MIB

pytestmark = pytest.mark.usefixtures("without_ocr")
FOOTER = (
    b" BT /F 7 Tf 50 30 Td (Signed electronically. Envelope 7F3A. Confidential: not for onward distribution.) Tj ET"
)


@pytest.mark.parametrize(
    "scan", [PDF_IMAGE, PDF_IMAGE + pdf_text("2"), PDF_IMAGE + FOOTER], ids=["bare", "stamped", "footer"]
)
def test_a_scanned_page_is_named_in_a_warning(tmp_path, read, in_this_process, scan):
    warnings = []
    passages = read(pdf(tmp_path / "REPORT.PDF", [pdf_text("One."), scan, pdf_text("Three."), b""]), warnings)
    assert (passages[0], passages[-1]) == (("REPORT", "One.", 1), ("REPORT", "Three.", 3))
    [warning] = warnings
    assert warning.startswith("scanned: no text layer on page 2;") and 'pip install ".[ocr]"' in warning


def test_a_wholly_scanned_file_is_refused(tmp_path, refusal):
    path = pdf(tmp_path / "a.pdf", [PDF_IMAGE, PDF_IMAGE, b"", PDF_IMAGE], bookmarks=[("Start", 1)])
    assert refusal(path).startswith("scanned: no text layer on pages 1-2, 4;")


def test_wrapped_lines_are_joined_and_table_rows_are_not(tmp_path, texts, in_this_process):
    prose = [
        "The committee met last spring in the old hall of",
        "Vienna and agreed on a long and very compli-",
        "cated plan for the coming year, which was then",
        "signed.",
    ]
    rows = ["Austria 8.9 83,879 Vienna German Europe Alps", "Belgium 11.5 30,689 Brussels Dutch Europe Sea"]
    assert texts(pdf(tmp_path / "a.pdf", [pdf_text(*prose, *rows)])) == [
        "The committee met last spring in the old hall of Vienna and agreed on a long and very complicated "
        "plan for the coming year, which was then signed.\n\n" + "\n".join(rows)
    ]


def test_a_hyphen_that_belongs_to_a_word_survives_the_end_of_a_line(tmp_path, texts, in_this_process):
    page = pdf_text("Please pay the invoice INV-", "2024-0042 to the Franco-", "German office.")
    assert texts(pdf(tmp_path / "a.pdf", [page])) == [
        "Please pay the invoice INV-2024-0042 to the Franco-German office."
    ]


def test_a_field_with_no_label_on_the_page_goes_by_its_name(tmp_path, texts, in_this_process):
    fields = [
        b"/FT/Tx/T(f1)/TU(Surname)/V(Ib\xe1\xf1ez)/Rect[50 150 200 170]",
        b"/FT/Tx/T(city)/V(Leeds)",
        b"/FT/Tx/T(x)",
    ]
    assert texts(pdf(tmp_path / "a.pdf", [pdf_text("Claim")], fields=fields)) == [
        "Claim\n\nSurname: Ibáñez\n\ncity: Leeds"
    ]


@pytest.mark.parametrize("lines", [1, 5])
def test_glyph_numbers_in_place_of_letters_are_reported(tmp_path, texts, in_this_process, lines):
    glyphs = r"7KH\003TXLFN\003EURZQ\003IR[\003"
    warnings = []
    assert texts(pdf(tmp_path / "a.pdf", [pdf_text("One."), pdf_text(*[glyphs] * lines)]), warnings)[0] == "One."
    assert [warning.startswith("garbled: a font on page 2 ") for warning in warnings] == [True]


def test_bookmarks_become_headings(tmp_path, read):
    pages = [pdf_text("Preface.", "2.1 Leave", "Ask first."), pdf_text("More."), pdf_text("Rates.")]
    assert read(pdf(tmp_path / "2504.15302", pages, bookmarks=[("Leave", 1), ("Pay", 3)])) == [
        ("2504.15302", "Preface.", 1),
        ("2504.15302 > 2.1 Leave", "Ask first.", 1),
        ("2504.15302 > 2.1 Leave", "More.", 2),
        ("2504.15302 > Pay", "Rates.", 3),
    ]


def test_every_page_of_a_long_file_is_read(tmp_path, read, in_this_process, monkeypatch):
    monkeypatch.setattr("ragserve.documents.pdf.extraction._PAGES_PER_OPENING", 20)
    passages = read(pdf(tmp_path / "données 索引.pdf", [pdf_text(f"Page {n}.") for n in range(1, 46)]))
    assert [(text, page) for _, text, page in passages] == [(f"Page {n}.", n) for n in range(1, 46)]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the memory limit")
def test_a_page_that_unpacks_past_the_limit_costs_only_that_page(tmp_path, texts, refusal, monkeypatch):
    monkeypatch.setattr("ragserve.documents.limits.MAX_WORKER_BYTES", 64 * MIB)
    huge = b" " * (40 * MIB)
    warnings = []
    assert texts(pdf(tmp_path / "a.pdf", [pdf_text("One."), huge, pdf_text("Three.")]), warnings) == ["One.", "Three."]
    assert [warning.startswith("too large: reading page 2 ") for warning in warnings] == [True]
    assert refusal(pdf(tmp_path / "b.pdf", [pdf_text("One."), *[huge] * 5])).startswith("too large: reading pages 2-5 ")


def test_stopping_early_leaves_no_worker(tmp_path, splitter):
    before = set(psutil.Process().children())
    passages = read_passages(pdf(tmp_path / "a.pdf", [pdf_text(*["Words " * 15] * 50)] * 50), splitter, pytest.fail)
    next(passages)
    assert set(psutil.Process().children()) - before
    passages.close()
    assert not set(psutil.Process().children()) - before
