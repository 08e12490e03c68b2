"""Position gives the order, and what stands in a margin is not prose."""

import textwrap

import pytest

from harness import samples
from harness.samples import pdf, pdf_at, shape
from ragserve.documents.blocks import Paragraph
from ragserve.documents.passages import assemble

pytestmark = pytest.mark.usefixtures("in_this_process")

RULES = (
    "The board makes the following rules for the inner basin, which apply to all craft from the first day of the "
    "season and until its last, and every owner shall hold a permit and shall show it on request, and an owner who "
    "moors there without one is liable to pay a fine of 200 pounds for each day, and the board may also remove any "
    "craft that blocks the fairway and may recover the cost from the owner, who may not store fuel on the pontoons."
)


@pytest.mark.parametrize(("step", "x"), [(1, 40), (5, 40), (5, 400)])
def test_line_numbers_are_left_out(tmp_path, texts, step, x):
    lines = textwrap.wrap(RULES, 44)
    numbers = (pdf_at(x, 713 - 13 * n, str(n)) for n in range(step, len(lines) + 1, step))
    assert texts(pdf(tmp_path / "a.pdf", [pdf_at(70, 700, *lines) + b"".join(numbers)])) == [RULES]


def test_numbered_steps_and_rows_keep_their_numbers(tmp_path, texts):
    steps = [
        "Open the valve on the left of the tank",
        "Wait until the tank is full to the top",
        "Shut it with the key at hand",
    ]
    [text] = texts(pdf(tmp_path / "a.pdf", [pdf_at(40, 700, "1", "2", "3") + pdf_at(70, 700, *steps)]))
    assert [line[0] for line in text.split("\n")] == ["1", "2", "3"]


def test_close_columns_of_text(tmp_path, texts):
    left = ["The pool opens at six each morning and", "closes at nine, and children must always", "come with an adult."]
    right = ["The gym is on the first floor and is open", "to members over sixteen, who will need an", "induction."]
    path = pdf(tmp_path / "a.pdf", [pdf_at(50, 700, *left) + pdf_at(234, 700, *right)])
    assert texts(path) == [f"{' '.join(left)}\n\n{' '.join(right)}"]


def test_close_columns_of_figures(tmp_path, texts):
    rows = [["Item", "Box", "Sum"], ["Hinges", "120", "540"], ["Bolts", "315", "378"], ["Hooks", "144", "439"]]
    cells = (
        pdf_at(x, 700 - 14 * n, cell) for n, row in enumerate(rows) for x, cell in zip((50, 100, 121), row, strict=True)
    )
    assert texts(pdf(tmp_path / "a.pdf", [b"".join(cells)])) == ["\n".join(map(" | ".join, rows))]


LABELS = pdf_at(50, 700, "Date taken:") + pdf_at(50, 670, "Back on __________ at noon.")


def test_form_fields_stand_by_their_labels(tmp_path, texts):
    fields = [
        b"/FT/Tx/T(Text1)/V(19 May)/Rect[90 666 146 682]",
        b"/FT/Tx/T(Text2)/V(2 May)/Rect[160 696 280 712]",
        b"/FT/Btn/T(Box1)/V/Off/AS/Off/Rect[50 638 61 649]",
        b"/FT/Btn/T(Box2)/V/Yes/AS/Yes/Rect[150 638 161 649]",
    ]
    page = LABELS + pdf_at(66, 640, "Insured") + pdf_at(166, 640, "Not insured")
    [text] = texts(pdf(tmp_path / "a.pdf", [page], fields=fields))
    assert text.split("\n\n") == ["Date taken: 2 May", "Back on 19 May at noon.", "☐ Insured ☒ Not insured"]


def test_typed_notes_stand_by_their_labels(tmp_path, texts):
    notes = [
        b"<</Subtype/FreeText/Contents(19 May)/Rect[90 666 146 682]>>",
        b"<</Subtype/FreeText/Contents(2 May)/Rect[160 696 280 712]>>",
    ]
    assert texts(pdf(tmp_path / "a.pdf", [LABELS], annotations=notes)) == [
        "Date taken: 2 May\n\nBack on 19 May at noon."
    ]


@pytest.mark.parametrize(("footer", "x"), [("2021 FORM 10-K {}", 50), ("{}", 300)])
def test_a_footer_is_left_out_wherever_the_page_ends(tmp_path, texts, footer, x):
    body = pdf_at(50, 700, *textwrap.wrap(RULES, 70))
    pages = [body + pdf_at(x, 500 - 90 * n, footer.format(57 + n)) for n in range(3)]
    assert texts(pdf(tmp_path / "a.pdf", pages)) == [RULES] * 3


def test_a_word_footer_has_no_passage_of_its_own(tmp_path, read):
    body = samples.word_paragraph("Text.")
    path = samples.docx(tmp_path / "a.docx", body, footer=samples.word_paragraph("Acme, 1 High St"))
    assert read(path) == [("a", "Text.\n\nAcme, 1 High St", None)]


SLIDES = {
    "one column": [("Approved", 0, 0), ("Roof", 0, 10), ("Rejected", 0, 30), ("Shed", 0, 40)],
    "two columns": [("Approved", 0, 0), ("Roof", 0, 10), ("Gate", 0, 20), ("Rejected", 50, 0), ("Shed", 50, 10)],
    "labels and values": [("Roof", 0, 0), ("400", 50, 0), ("Shed", 0, 10), ("90", 50, 10)],
}


@pytest.mark.parametrize("name", SLIDES)
def test_a_slide_is_read_by_where_its_shapes_are(tmp_path, texts, name):
    shapes = "".join(shape(*one) for one in sorted(SLIDES[name]))
    assert texts(samples.pptx(tmp_path / "a.pptx", shapes))[0].split() == [text for text, _, _ in SLIDES[name]]
    frames = "".join(
        f'<draw:frame draw:x="{x}mm" draw:y="{y}mm" draw:width="40mm" draw:height="8mm">'
        f"<draw:text-box><text:p>{text}</text:p></draw:text-box></draw:frame>"
        for text, x, y in sorted(SLIDES[name])
    )
    path = samples.opendocument(tmp_path / "a.odp", "presentation", f"<draw:page>{frames}</draw:page>")
    assert texts(path)[0].split() == [text for text, _, _ in SLIDES[name]]


def test_a_group_of_shapes_is_where_the_group_was_moved_to(tmp_path, texts):
    moved = (
        '<a:xfrm><a:off x="0" y="50"/><a:ext cx="40" cy="8"/><a:chOff x="0" y="0"/><a:chExt cx="40" cy="8"/></a:xfrm>'
    )
    shapes = f"<p:grpSp><p:grpSpPr>{moved}</p:grpSpPr>{shape('Low', 0, 0)}</p:grpSp>{shape('High', 0, 20)}"
    assert texts(samples.pptx(tmp_path / "a.pptx", shapes)) == ["High\n\nLow"]


@pytest.mark.parametrize(
    ("rule", "text"),
    [
        ("p {display: flex}", "Table 4 12 seats"),
        (".row {display: grid}", "Table 4 12 seats"),
        (".row > span {display: block}", "Table 4\n12 seats"),
        ("span {display: inline-block}", "Table 4 12 seats"),
        ("span {margin-right: 1em}", "Table 4 12 seats"),
        ("span {float: left}", "Table 4 12 seats"),
        ("span {color: red}", "Table 412 seats"),
    ],
)
def test_boxes_that_a_style_sets_apart(write, texts, rule, text):
    assert texts(write("a.html", f"<style>{rule}</style><p class=row><span>Table 4</span><span>12 seats</span>")) == [
        text
    ]


@pytest.mark.parametrize("sign", ["£", "$"])
def test_a_sign_that_follows_its_amount_stays_in_its_column(tmp_path, texts, sign):
    rows = [("Item", "Price", "Stock"), ("Chair", f"45 {sign}", "12"), ("Desk", f"190 {sign}", "3")]
    page = b"".join(pdf_at(50 + 90 * x, 700 - 14 * y, cell) for y, row in enumerate(rows) for x, cell in enumerate(row))
    assert texts(pdf(tmp_path / "a.pdf", [page])) == ["\n".join(map(" | ".join, rows))]


@pytest.mark.parametrize("last", ["482913", "12500", "INV2024"])
def test_a_centred_code_is_no_page_number(tmp_path, texts, last):
    page = pdf_at(50, 700, "Dear member,", "Welcome.", "Keep this safe.", "Your access code is:")
    assert last in " ".join(texts(pdf(tmp_path / "a.pdf", [page + pdf_at(290, 600, last)])))


def test_no_header_is_lost_however_many_there_are(splitter):
    blocks = [Paragraph("Statements."), *(Paragraph(f"Account {1000 + n}", kind="margin") for n in range(120))]
    text = " ".join(passage.text for passage in assemble("a", blocks, splitter))
    assert [n for n in range(120) if f"Account {1000 + n}" not in text] == []
