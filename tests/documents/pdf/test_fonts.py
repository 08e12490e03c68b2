"""A font that names other characters than it draws is reported, and a sound one is not."""

import ctypes
from itertools import permutations
from string import ascii_letters, digits

import pypdfium2 as pdfium
import pypdfium2.raw as pdfium_c
import pytest

from harness.samples import pdf, pdf_at

pytestmark = pytest.mark.usefixtures("in_this_process", "without_ocr")

GREEK = dict(zip("abgdlqxy", "αβγδλθξψ", strict=True))
"""As the Symbol font draws them."""
OWN = b"Own/Encoding<</Differences[97/alpha/beta 100/delta 103/gamma 108/lambda 113/theta 120/xi/psi]>>"


@pytest.fixture
def is_reported(tmp_path, texts):
    def is_reported(text, letters, **font):
        texts(pdf(tmp_path / "a.pdf", [pdf_at(50, 700, text, font="U")], letters=letters, **font), warnings := [])
        assert all(warning.startswith("garbled: a font on page 1 names the wrong") for warning in warnings)
        return bool(warnings)

    return is_reported


def program_of(font):
    document, size = pdfium.PdfDocument.new(), ctypes.c_size_t()
    handle, data = pdfium_c.FPDFText_LoadStandardFont(document, font), (ctypes.c_uint8 * 2**20)()
    pdfium_c.FPDFFont_GetFontData(handle, data, len(data), size)
    return bytes(data)[: size.value]


@pytest.mark.parametrize(
    "letters",
    [
        {letter: chr(ord(letter) + 3) for letter in "Thefispound"},
        {"T": "W"},
        {"T": "о"},
        {"o": "î"},
        {"4": "."},
        {"u": "e", "e": "e"},
        {"8": "6", "6": "8"},
    ],
    ids=["the letters", "one letter", "Cyrillic", "another code page", "a sign", "a second e", "swapped digits"],
)
def test_wrong_letters(is_reported, letters):
    assert is_reported("The fee is 480 pounds.", letters)


@pytest.mark.parametrize("font", [b"Helvetica", b"Times-BoldItalic"])
def test_a_digit_that_bears_a_similar_ones_name(is_reported, font):
    """The right glyph of that name is in the font too, before or after it."""
    sound = dict(zip(digits, digits, strict=True))
    pairs = [*permutations("3568", 2), *permutations("09"), *permutations("17"), *permutations("24")]
    assert [pair for pair in pairs if not is_reported(f"Pay {pair[0]}.", sound | dict([pair]), font=font)] == []


def test_two_letters_of_another_script_that_bear_one_name(is_reported, monkeypatch):
    monkeypatch.setattr("ragserve.documents.pdf.fonts._MAX_PROGRAM_BYTES", 0)  # As if it had no table of its own.
    assert is_reported("abgd", GREEK | {"d": "λ"}, font=OWN, program=program_of(b"Symbol"))


@pytest.mark.parametrize("wrong", [{"d": "ζ"}, {"d": "λ", "l": "δ"}, {"d": "ж"}])
def test_a_letter_that_the_embedded_font_knows_as_another(is_reported, wrong):
    assert is_reported("abgd", GREEK | wrong, font=OWN, program=program_of(b"Symbol"))


def test_sound_fonts(is_reported):
    assert not is_reported("".join(GREEK), GREEK, font=OWN, program=program_of(b"Symbol"))
    assert not is_reported(f"{ascii_letters} {digits} $&?%", {}, font=b"Times-Italic")
    assert not is_reported("rare RARE", {"R": "r", "A": "a", "E": "e"})  # Small capitals.
