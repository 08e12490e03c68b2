"""A PDF reads as its pages look, in whatever order the file holds their text."""

import itertools
import random
import textwrap

import pytest

from harness.samples import pdf, pdf_at
from ragserve.documents.headings import with_headings
from ragserve.documents.passages import assemble
from ragserve.documents.pdf import reader
from ragserve.documents.pdf.geometry import Box, Fragment, Page
from ragserve.documents.tables.model import separate_tables

pytestmark = pytest.mark.usefixtures("in_this_process")

LEFT = "Visitors must sign in at the gatehouse and wear a badge while they are on the site. Badges go back at night."
RIGHT = "Deliveries are accepted only in the morning, and the driver must stay with the vehicle until it is counted."
HEADER = ["Town", "Standard fee", "Express fee", "Note"]
ROWS = [
    [f"Town {chr(65 + n % 26)}{n // 26}", f"{10 + n * 7 % 40}", f"{50 + n}" * (n % 5 > 0), "Daily"] for n in range(60)
]


@pytest.fixture
def pages(tmp_path, read):
    return lambda *content, **options: [passage[1:] for passage in read(pdf(tmp_path / "a.pdf", content, **options))]


@pytest.mark.parametrize("order", ["by line", "by column", "right first", "out of step"])
def test_columns_are_read_one_after_the_other(pages, order):
    left, right = (
        [pdf_at(x, 700 - 13 * n - drop, line) for n, line in enumerate(textwrap.wrap(text, 36))]
        for x, text, drop in [(50, LEFT, 0), (250, RIGHT, 6 * (order == "out of step"))]
    )
    by_line = [line for pair in zip(left, right, strict=True) for line in pair]
    lines = {"by line": by_line, "right first": right + left}.get(order, left + right)
    title = pdf_at(120, 740, "The rules of the site, in brief", size=16)
    assert pages(b"".join(lines) + title) == [(f"{LEFT}\n\n{RIGHT}", 1)]


@pytest.mark.parametrize("number", ["{}", "- {} -", "Page {} of 3", "Acme Ltd | 1{}"])
def test_a_sentence_crosses_a_page_without_its_header_footnote_or_number(tmp_path, read, number):
    bodies = [
        pdf_at(50, 130, "A member who returns a cello late must pay a penalty of")
        + pdf_at(50, 100, "* Or so.", size=7),
        pdf_at(50, 700, "18 pounds for each week. Stands are free."),
        pdf_at(50, 700, "Rooms are not."),
    ]
    content = [
        pdf_at(50, 760, "Rules 2025") + body + pdf_at(300, 30, number.format(n)) for n, body in enumerate(bodies, 1)
    ]
    assert read(pdf(tmp_path / "a.pdf", content)) == [
        (
            "a (Rules 2025)",
            "A member who returns a cello late must pay a penalty of 18 pounds for each week.\n\n* Or so.",
            1,
        ),
        ("a (Rules 2025)", "Stands are free.", 2),
        ("a (Rules 2025)", "Rooms are not.", 3),
    ]


def test_numbers_that_differ_from_page_to_page_are_not_taken_for_running_text(pages):
    def invoice(n):
        return pdf_at(50, 760, f"Invoice {1000 + n}") + pdf_at(50, 500, "Thanks.") + pdf_at(50, 40, f"Total {n * 9}")

    assert pages(invoice(1), invoice(2)) == [(f"Invoice {1000 + n}\n\nThanks.\n\nTotal {n * 9}", n) for n in (1, 2)]


def table(rows, is_ruled, by_column):
    cells = [(column, row) for row in range(len(rows)) for column in range(4)]
    content = b"".join(
        pdf_at(54 + 90 * column, 748 - 18 * row, rows[row][column])
        for column, row in sorted(cells) * by_column or cells
    )
    return content + b"".join(b" %d %d 90 18 re S" % (50 + 90 * c, 743 - 18 * r) for c, r in cells * is_ruled)


@pytest.mark.parametrize("repeats_header", [False, True])
@pytest.mark.parametrize(("is_ruled", "by_column"), [(True, False), (False, False), (False, True)])
def test_a_table_keeps_its_header_and_its_empty_cells_on_every_page(pages, is_ruled, by_column, repeats_header):
    parts = [[HEADER, *ROWS[:20]], [HEADER] * repeats_header + ROWS[20:40], [HEADER] * repeats_header + ROWS[40:]]
    passages = pages(*(table(rows, is_ruled, by_column) for rows in parts))
    assert {text.partition("\n")[0] for text, _ in passages} == {" | ".join(HEADER)}
    assert [line.split(" | ") for text, _ in passages for line in text.split("\n")[1:]] == ROWS


def test_a_wrapped_cell_stays_in_its_row_and_a_list_is_no_table(pages):
    rows = pdf_at(50, 700, "Item", "Desk", "", "Lamp") + pdf_at(150, 700, "Note", "Made of oak", "and steel", "Brass")
    steps = pdf_at(50, 500, "1.", "2.") + pdf_at(80, 500, "Open it.", "Shut it.")
    assert [text for text, _ in pages(rows + steps)] == [
        "Item | Note\nDesk | Made of oak and steel\nLamp | Brass",
        "1. Open it.\n\n2. Shut it.",
    ]


def test_boxes_that_lay_out_a_form_are_not_cells(pages):
    boxes = b"50 600 200 120 re 250 600 200 120 re 50 560 200 40 re 250 560 200 40 re S"
    fields = (
        pdf_at(55, 700, "Name", "Claim", "Phone") + pdf_at(150, 700, "Ann", "SF-10", "555") + pdf_at(255, 700, "New")
    )
    assert "Claim | SF-10" in pages(boxes + fields + pdf_at(55, 580, "Signed") + pdf_at(255, 580, "Dated"))[0][0]


@pytest.mark.parametrize(
    ("lines", "word"),
    [
        (["It needs regular main-", "tenance."], "maintenance"),
        (["Write to help-", "desk@example.org."], "help-desk@example.org"),
        (["Restart the server db-", "primary."], "db-primary"),
        (["She must re-", "sign it."], "re-sign"),
        (["A late-night bus, and a late-", "night train."], "late-night train"),
        (["Both the pre-", "and the post-war rules."], "pre- and"),
    ],
)
def test_a_hyphen_at_the_end_of_a_line(pages, lines, word):
    assert word in pages(pdf_at(50, 700, *lines))[0][0]


def test_raised_struck_hidden_and_linked_text(pages):
    content = b"BT /F 10 Tf 50 700 Td (3045 days at 10) Tj /F 7 Tf 4 Ts (6) Tj /F 10 Tf 0 Ts ( each.) Tj ET"
    content += b" 50 703 m 61 703 l S"
    content += pdf_at(50, 600, "Form") + pdf_at(50, 550, "Old rule.") + b"1 g" + pdf_at(50, 500, "White.")
    content += b"0 g 3 Tr" + pdf_at(50, 400, "Unseen.")
    annotations = [
        b"<</Subtype/Link/Rect[49 597 80 610]/A<</S/URI/URI(https://example.org/f)>>>>",
        b"<</Subtype/StrikeOut/Rect[49 547 99 560]>>",
    ]
    assert pages(content, annotations=annotations) == [("45 days at 10^6 each.\n\nForm (https://example.org/f)", 1)]


def test_code_keeps_its_lines_and_indentation(pages):
    content = pdf_at(50, 700, "if ready:", font="M") + pdf_at(74, 687, "start()", "wait()", font="M")
    assert pages(content) == [("if ready:\n    start()\n    wait()", 1)]


@pytest.mark.parametrize("ligature", ["لا", "\ufefb"])
def test_right_to_left_text_keeps_its_ligatures_and_numbers(pages, ligature):
    letters = {"a": "ا", "b": "ل", "c": "ث", "d": ligature, "e": "ء", "f": "ي", "g": "و", "h": "م", "1": "1", "5": "5"}
    assert pages(pdf_at(50, 700, "15 eacdcba hgf", font="U"), letters=letters) == [("يوم الثلاثاء 15", 1)]


@pytest.mark.parametrize("drawn", ["\\(ab\\) ba", "\\)ab\\( ba"])
def test_brackets_in_right_to_left_text_face_inwards(pages, drawn):
    letters = {"a": "א", "b": "ב", "(": "(", ")": ")"}
    assert pages(pdf_at(50, 700, drawn, font="U"), letters=letters) == [("אב (בא)", 1)]


def test_a_word_that_justification_sets_apart_is_not_a_column(pages):
    start, _, rest = LEFT.partition(" gatehouse ")
    content = pdf_at(50, 700, start) + pdf_at(230, 700, "gatehouse") + pdf_at(50, 687, *textwrap.wrap(rest, 30))
    assert pages(content)[0][0].split() == LEFT.split()


def test_vertical_text_is_read_downwards_and_from_the_right(pages):
    letters = dict(zip("abcdefghijklmn", "風景やみんなと。明滅しながら", strict=True))
    content = b"".join(pdf_at(x, 700, *column, font="U") for x, column in [(300, "ijklmn"), (316, "abcdefgh")])
    assert "".join(pages(content, letters=letters)[0][0].split()) == "風景やみんなと。明滅しながら"


def test_a_page_that_lies_on_its_side_is_turned(pages):
    assert pages(b"0 1 -1 0 612 0 cm" + pdf_at(50, 500, *textwrap.wrap(LEFT, 40))) == [(LEFT, 1)]


CELLS = [
    "Rent",
    "Fees:",
    "2022",
    "1,200",
    "(7)",
    "-",
    "(in thousands)",
    "and so it goes on to the end",
    "It is so.",
    "%",
]


@pytest.mark.parametrize("seed", range(3))
def test_any_arrangement_of_text_and_rules_is_read_and_keeps_its_amounts(splitter, seed):
    draw = random.Random(seed)
    for _ in range(100):
        pages, amounts = [Page(number, 792, width=612) for number in (1, 2)], []
        for page, row in itertools.product(pages, range(draw.randrange(1, 12))):
            for column in draw.sample(range(5), draw.randint(1, 4)):
                text = draw.choice([*CELLS, *[f"{draw.randrange(10, 99)},{len(amounts):03}"] * 6])
                amounts += [text] * (text not in CELLS)
                x, y = 50 + 110 * column + draw.choice([0, 0, 30]), 200 + 14 * row
                page.fragments.append(Fragment(text, x, y, x + 4 * len(text), y + 10, 10, is_bold=draw.random() < 0.2))
                page.rules += [Box(x - 5, y + 11, x + 200, y + 11), Box(x - 5, y, x - 5, y + 40)] * (
                    draw.random() < 0.1
                )
        blocks = separate_tables(with_headings(reader.assemble("a", pages)))
        found = " ".join(f"{passage.title} {passage.text}" for passage in assemble("a", blocks, splitter))
        assert [amount for amount in amounts if amount not in found] == []
