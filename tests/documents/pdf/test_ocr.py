import pypdfium2 as pdfium
import pytest

from harness.samples import pdf, pdf_at
from ragserve.documents.blocks import ReadOptions
from ragserve.documents.limits import UnreadableError
from ragserve.documents.pdf import ocr
from ragserve.documents.reading import read_blocks, reader_version
from ragserve.units import MIB

needs_ocr = pytest.mark.skipif(not ocr.is_installed(), reason="needs the ocr extra")
LINES = ["The deposit is 4200 pounds, and it is", "paid back within ten days."]


@pytest.fixture
def scan(tmp_path):
    document = pdfium.PdfDocument(pdf(tmp_path / "typed.pdf", [pdf_at(50, 740, *LINES, size=12)]))
    return document[0].render(scale=2.5, crop=(30, 690, 330, 20)).to_pil()


@needs_ocr
def test_scanned_and_garbled_pages_are_read_with_progress_and_a_warning(tmp_path, scan):
    grey = scan.convert("L")
    picture = b"q 612 0 0 200 0 400 cm BI /W %d /H %d /BPC 8 /CS /G /F /AHx ID %s> EI Q" % (
        *grey.size,
        grey.tobytes().hex().encode(),
    )
    garbled = pdf_at(50, 700, "Total due: 480", size=14, font="U")
    letters = {letter: chr(0xE000 + ord(letter)) for letter in "Totaldue:480"}
    path = pdf(
        tmp_path / "a.pdf", [pdf_at(50, 700, "Typed."), picture + pdf_at(50, 30, "Ref 7F3A"), garbled], letters=letters
    )
    warnings, progress = [], []
    blocks = read_blocks(path, warnings.append, ReadOptions(progress=lambda *step: progress.append(step)))
    assert [(block.text, block.page) for block in blocks] == [
        ("Typed.", 1),
        (" ".join(LINES), 2),
        ("Ref 7F3A", 2),
        ("Total due: 480", 3),
    ]
    assert [warning.startswith("scanned: OCR read pages 2-3,") for warning in warnings] == [True]
    assert progress == [("OCR of a.pdf", 2, 3), ("OCR of a.pdf", 3, 3)]


@needs_ocr
def test_a_picture_is_read_on_every_page_even_askew_or_upside_down(tmp_path, scan, read):
    pages = [scan.rotate(degrees, expand=True, fillcolor="white", resample=3) for degrees in (2, 180)]
    pages[0].save(tmp_path / "a.tiff", save_all=True, append_images=pages[1:])
    assert read(tmp_path / "a.tiff", []) == [("a", " ".join(LINES), page) for page in (1, 2)]


@needs_ocr
def test_a_damaged_or_huge_picture_is_refused(tmp_path, write, refusal):
    from PIL import Image

    Image.new("1", (9000, 9000)).save(tmp_path / "a.png")
    assert refusal(tmp_path / "a.png").startswith("too large: it has more than")
    assert refusal(write("b.png", "not a picture")).startswith("corrupt: ")


@needs_ocr
def test_ocr_is_not_started_without_the_memory_for_it(write):
    small = ReadOptions(worker_bytes=200 * MIB)
    with pytest.raises(UnreadableError, match="raise `ram`"):
        list(read_blocks(write("a.png", "picture"), pytest.fail, small))
    assert reader_version("a.pdf", small) != reader_version("a.pdf", ReadOptions())


def test_without_ocr_a_picture_is_refused_with_the_command_that_installs_it(write, refusal, without_ocr):
    assert 'pip install ".[ocr]"' in refusal(write("a.jpg", "picture"))
