"""Where a file marks no headings, its type gives them."""

import pytest

from harness import samples

pytestmark = pytest.mark.usefixtures("in_this_process")

LINES = [("Terms", 22), ("Bronze plan", 16), ("Notice is 30 days.", 0), ("Gold plan", 16), ("Notice is 90 days.", 0)]
LINES += [("Guests", 11), ("They pay at the desk.", 0), ("Never lend your card.", 11), ("It is yours alone.", 0)]
SECTIONS = [
    ("a > Terms > Bronze plan", "Notice is 30 days."),
    ("a > Terms > Gold plan", "Notice is 90 days."),
    ("a > Terms > Gold plan > Guests", "They pay at the desk.\n\nNever lend your card.\n\nIt is yours alone."),
]


def word(lines):
    def paragraph(text, size):
        look = f'{"<w:b/>" * bool(size)}<w:sz w:val="{2 * (size or 11)}"/>'
        return f"<w:p><w:r><w:rPr>{look}</w:rPr><w:t>{text}</w:t></w:r></w:p>"

    return "".join(paragraph(*line) for line in lines)


def test_large_and_bold_lines_are_headings_in_every_format(tmp_path, write, read):
    page = (
        samples.pdf_at(50, 700 - 40 * n, text, size=size or 11, font="B" if size else "F")
        for n, (text, size) in enumerate(LINES)
    )
    html = (f'<p style="font-size: {size or 11}pt">{f"<b>{text}</b>" if size else text}' for text, size in LINES)
    rtf = (rf"{{\fs{2 * (size or 11)}\b{int(size > 0)} {text}}}\par" for text, size in LINES)
    for path in [
        samples.pdf(tmp_path / "a.pdf", [b"".join(page)]),
        samples.docx(tmp_path / "a.docx", word(LINES)),
        write("a.html", "".join(html)),
        write("a.rtf", rf"{{\rtf1 {''.join(rtf)}}}"),
    ]:
        assert [passage[:2] for passage in read(path)] == SECTIONS, path


def test_a_file_that_marks_its_headings_is_taken_at_its_word(tmp_path, read):
    body = samples.word_paragraph("Fees", "H") + word(LINES[1:3])
    styles = '<w:style w:styleId="H"><w:name w:val="heading 1"/></w:style>'
    path = samples.docx(tmp_path / "a.docx", body, styles=styles)
    assert read(path) == [("a > Fees", "Bronze plan\n\nNotice is 30 days.", None)]


def test_a_name_in_capitals_may_end_with_a_stop(tmp_path, read):
    page = samples.pdf_at(50, 700, "ACME, INC.", size=30) + samples.pdf_at(50, 650, "Notice is 30 days, in writing.")
    assert read(samples.pdf(tmp_path / "a.pdf", [page])) == [("a > ACME, INC.", "Notice is 30 days, in writing.", 1)]
