"""Files as offices make them, each with a fact that is easily put in the wrong place."""

import pytest

from harness import samples
from harness.samples import pdf, pdf_at
from ragserve.documents.office.number_formats import show_number

pytestmark = pytest.mark.usefixtures("in_this_process")


def table(xs, rows, y=680, step=15):
    """With no rules, under a bold header."""
    cells = (
        (x, y - step * n, cell, n) for n, row in enumerate(rows) for x, cell in zip(xs, row.split(" | "), strict=False)
    )
    return b"".join(pdf_at(x, y, cell, font="F" if n else "B") for x, y, cell, n in cells if cell)


@pytest.mark.parametrize(
    ("rows", "step"),
    [
        (["Service | Members | Visitors", "Pool | Free | Free", "Gym | 5.00 | 8.00", "Squash | 6.00 | 9.00"], 15),
        (["Item | Price", "Chair | 450", "Stool | 90", "Table | 1999", "Lamp | 80", "Desk | 700"], 15),
        (["Item | Net | Gross", "Oak | 4 | 5", "Ash | 6 | 7", "Post | Free | Free", "Elm | 8 | 9", "Fir | 2 | 3"], 22),
        (["Device | Owner | Town", "Dell laptop | Anna | Leeds", "iPad | Ben | York", "Printer | Carla | Hull"], 15),
        (
            [
                "Day | Class | Leader",
                "Monday | Hot yoga | Ann Lee",
                " | Spin class | Bob Ray",
                "Friday | Judo | Di Fox",
            ],
            15,
        ),
        (["Item | Price | Stock", "Chair | 45,- $ | 4", "Desk | 90,- $ | 7"], 15),
    ],
    ids=["words first", "like a year", "words later", "a small initial", "an empty label", "a dash for cents"],
)
def test_each_row_of_a_pdfs_table_stays_a_row(tmp_path, texts, rows, step):
    assert texts(pdf(tmp_path / "a.pdf", [table([50, 250, 400], rows, step=step)])) == ["\n".join(rows)]


def test_a_line_under_an_item_is_not_the_next_items_name(tmp_path, texts):
    page = table([50, 330, 420], ["Item | Units | Amount", "Design | 1 | 900.00", "Hosting | 12 | 120.00"])
    page += pdf_at(50, 638, "Includes daily backups and email support for all of your staff", size=9)
    page += b"".join(pdf_at(x, 624, cell) for x, cell in [(50, "Domain"), (330, "1"), (420, "15.00")])
    assert "\nDomain | 1 | 15.00" in texts(pdf(tmp_path / "a.pdf", [page]))[0]


def test_amounts_between_the_lines_of_a_label_are_its_own(tmp_path, texts):
    page = table([50, 330, 420], ["Item | Units | Amount"])
    for y, name, amount in [(660, "Oak table", "900.00"), (630, "Pine chair", "50.00"), (600, "Elm shelf", "70.00")]:
        page += pdf_at(50, y, name) + pdf_at(50, y - 12, "Colour: natural")
        page += pdf_at(330, y - 6, "1") + pdf_at(420, y - 6, amount)
    [text] = texts(pdf(tmp_path / "a.pdf", [page]))
    assert "Pine chair Colour: natural | 1 | 50.00\nElm shelf Colour: natural | 1 | 70.00" in text


@pytest.mark.parametrize(
    "rows",
    [
        ["Room | Single | Double", "Deluxe | 80 | 110", "Suite | 120 | 150"],
        ["Road | Day | Bin", "Elm | Mon | A", "Oak | Fri | B"],
    ],
)
def test_centred_names_stand_over_cells_that_are_flush_left(tmp_path, texts, rows):
    page = table([130, 300, 470], rows[:1]) + table([50, 240, 410], ["", *rows[1:]])
    assert texts(pdf(tmp_path / "a.pdf", [page])) == ["\n".join(rows)]


def test_a_statement_is_not_torn_between_its_debits_and_credits(tmp_path, texts):
    rows = ["Rent | 80 |  | 20", "Food | 5 |  | 15", "Fuel | 6 |  | 9"]
    rows += ["Pay |  | 90 | 99", "Refund |  | 2 | 101", "Interest |  | 1 | 102"]
    page = table([50, 250, 330, 410], ["", *rows])  # A later page, where the header is not repeated.
    assert texts(pdf(tmp_path / "a.pdf", [page])) == ["\n".join(rows)]


def test_bold_labels_above_the_first_amount_are_not_one_header(tmp_path, texts):
    rows = {"Guest": "Mary Jones", "Hotel": "The Grand", "Room": "Double", "Nights": "3", "Total": "412.00"}
    page = b"".join(
        pdf_at(50, 700 - 18 * n, label, font="B") + pdf_at(200, 700 - 18 * n, rows[label])
        for n, label in enumerate(rows)
    )
    assert texts(pdf(tmp_path / "a.pdf", [page])) == ["\n".join(map(" | ".join, rows.items()))]


def test_the_lines_between_two_rules_are_one_row(tmp_path, texts):
    page = table([50, 150, 400], ["Time | Talk | Speaker"], y=700)
    for y, time in [(675, "09:00"), (635, "10:00"), (595, "11:00")]:
        page += b"45 %d 500 0.5 re f" % (y + 15) + pdf_at(50, y, time)
        page += pdf_at(150, y, "Rail fares", "Main hall") + pdf_at(400, y, "Ben Ray", "Leeds University")
    assert "\n10:00 | Rail fares Main hall | Ben Ray Leeds University\n" in texts(pdf(tmp_path / "a.pdf", [page]))[0]


def test_a_word_that_is_drawn_in_pieces_stays_whole(tmp_path, texts):
    page = table([50, 500], ["Name | Room", "Lee | 1", "Ray | 2", " | 3"], step=11)
    page += pdf_at(50, 647, "F") + pdf_at(56, 647, "o") + pdf_at(61.5, 647, "x")  # As Chrome draws kerned letters.
    assert texts(pdf(tmp_path / "a.pdf", [page])) == ["Name | Room\nLee | 1\nRay | 2\nFox | 3"]


def test_each_invoice_keeps_its_number(tmp_path, texts):
    pages = [
        pdf_at(50, 750, f"Invoice no. INV-{2041 + n}") + pdf_at(50, 650, f"Sold to {to}.") for n, to in enumerate("ABC")
    ]
    assert [f"INV-{2041 + n}" in text for n, text in enumerate(texts(pdf(tmp_path / "a.pdf", pages)))] == [True] * 3


def test_a_long_running_header_is_said_once(tmp_path, texts):
    head = pdf_at(
        50, 760, "Acme Trading Limited, of the Old Brewery in Leeds", "Invoice of 3 March, due on 2 April next"
    )
    pages = [head + pdf_at(50, 650, words) for words in ("Chairs were sold.", "Desks were hired.")]
    assert " ".join(texts(pdf(tmp_path / "a.pdf", pages))).count("due on 2 April") == 1


def test_values_that_are_printed_over_blanks_stand_by_their_labels(tmp_path, texts):
    page = pdf_at(50, 700, f"Name: {'_' * 25} Date: {'_' * 12} Fee: {'_' * 10}")
    page += pdf_at(85, 701, "Mary Jones") + pdf_at(255, 701, "3 March") + pdf_at(345, 701, "45")
    assert texts(pdf(tmp_path / "a.pdf", [page])) == ["Name: Mary Jones Date: 3 March Fee: 45"]


def test_a_forms_list_gives_what_it_shows(tmp_path, texts):
    field = b"/FT/Ch/Ff 131072/T(p)/Rect[100 697 200 712]/Opt[[(1)(Gold)][(2)(Silver)]]/V(2)"
    assert texts(pdf(tmp_path / "a.pdf", [pdf_at(50, 700, "Plan:")], fields=[field])) == ["Plan: Silver"]


def test_a_row_of_words_among_numbers_is_no_header(write, texts):
    rows = "Item,Price,Stock\nKettle,25,12\nToaster,30,4\nBoiler,On request,None\nFan,18,7\nLamp,9,3"
    assert texts(write("a.csv", rows)) == [rows.replace(",", " | ")]


def test_a_row_with_a_cell_too_many_is_reported(write, texts):
    texts(write("a.csv", "Item,Price,Stock\nChair,140,12\nDesk,1,200,3\nLamp,9,3"), warnings := [])
    assert ["more cells than the others" in warning for warning in warnings] == [True]


PLANS = "<tr><td>Gold<td>10<td>100</tr><tr><td>Tin<td>2<td>20</tr></table>"


@pytest.mark.parametrize(
    ("page", "expected"),
    [
        ("50 <span style='font-family:Symbol'>m</span>g <font face=Wingdings>þ</font> Yes", "50 µg ☒ Yes"),
        (f"<table><thead><th>Plan<th>Month<th>Year</thead>{PLANS}", "Plan | Month | Year\nGold | 10 | 100"),
        (f"<table><tr><th style='visibility:hidden'>x<th>Month<th>Year{PLANS}", " | Month | Year\nGold | 10 | 100"),
        (f"<blockquote><table><tr><th>Plan<th>Month<th>Year{PLANS}</blockquote>", "> Plan | Month | Year\n> Gold"),
    ],
    ids=["symbol fonts", "a head with no row", "a hidden corner", "a quoted table"],
)
def test_web_pages(write, texts, page, expected):
    assert texts(write("a.html", page))[0].startswith(expected)


def test_words_numbers_are_those_on_the_page(tmp_path, texts):
    def clause(text, mark=""):
        return f'<w:p><w:pPr><w:numPr><w:numId w:val="1"/></w:numPr><w:rPr>{mark}</w:rPr></w:pPr>{text}</w:p>'

    level = '<w:lvl w:ilvl="0"><w:numFmt w:val="decimal"/><w:lvlText w:val="%1."/></w:lvl>'
    numbering = f'<w:abstractNum w:abstractNumId="7">{level}</w:abstractNum>'
    numbering += '<w:num w:numId="1"><w:abstractNumId w:val="7"/></w:num>'
    body = clause("<w:moveFrom><w:t>Moved</w:t></w:moveFrom>", "<w:moveFrom/>")
    body += clause("<w:t>Rent</w:t>", "<w:vanish/><w:specVanish/>") + clause("<w:t>Notice is due.</w:t>")
    body += f"<w:tbl><w:tr><w:tc>{clause('')}</w:tc><w:tc><w:p><w:t>Roof</w:t></w:p></w:tc></w:tr></w:tbl>"
    assert texts(samples.docx(tmp_path / "a.docx", body, numbering=numbering)) == [
        "1. Rent\n\n2. Notice is due.",
        "3. | Roof",
    ]


def test_word_gives_emoji_and_not_what_is_blacked_out(tmp_path, texts):
    blacked = '<w:r><w:rPr><w:highlight w:val="black"/></w:rPr><w:t>Secret</w:t></w:r>'
    body = f'<w:p><w:r><w:t>Roof </w:t><w:symEx w:char="1F534"/></w:r>{blacked}</w:p>'
    assert texts(samples.docx(tmp_path / "a.docx", body)) == ["Roof 🔴"]


def test_a_sheet_that_is_embedded_in_a_slide_is_reported(tmp_path, texts):
    slide = samples.shape("A", 0, 0) + "<p:graphicFrame><p:nv/><p:oleObj/></p:graphicFrame>"
    texts(samples.pptx(tmp_path / "a.pptx", slide), warnings := [])
    assert [warning.startswith("an embedded object") for warning in warnings] == [True]


def test_a_time_past_midnight_is_no_date():
    assert [show_number(value, "h:mm", from_1904=False) for value in (1.0, 1.25)] == ["00:00:00", "06:00:00"]


SQUARE = b"50 %(y)d 10 10 re S "
ON_WHITE = b"1 g 50 %(y)d 10 10 re f 0 g " + SQUARE


@pytest.mark.parametrize("frame", [SQUARE, ON_WHITE], ids=["a border", "a fill and a border"])
@pytest.mark.parametrize(
    "mark",
    [b"52 685 m 54 682 l 59 689 l S ", b"50 680 m 60 690 l 50 690 m 60 680 l S ", b"52.5 682.5 5 5 re f "],
    ids=["a tick", "a cross", "a dot"],
)
def test_boxes_that_a_pdf_draws_keep_their_ticks(tmp_path, texts, frame, mark):
    boxes = frame % {b"y": 700} + frame % {b"y": 680}
    labels = pdf_at(65, 701, "Basic") + pdf_at(65, 681, "Premium")
    assert " ".join(texts(pdf(tmp_path / "a.pdf", [boxes + mark + labels]))).split() == ["☐", "Basic", "☒", "Premium"]
    assert " ".join(texts(pdf(tmp_path / "bullets.pdf", [boxes + labels]))).split() == ["Basic", "Premium"]


@pytest.mark.parametrize(("address_x", "details_xs"), [(50, [350, 470]), (400, [50, 170])], ids=["left", "right"])
@pytest.mark.parametrize("step", [13, 17], ids=["in step", "out of step"])
def test_an_invoices_details_are_not_mixed_with_the_address_beside_them(tmp_path, texts, address_x, details_xs, step):
    address = ["Northwind Ltd", "12 Mill Road", "Leeds LS1 4AB", "VAT GB 123 4567 89"]
    details = ["Invoice | INV-2041", "Issued | 3 March 2024", "Due | 2 April 2024", "Customer | C-118"]
    page = b"".join(pdf_at(address_x, 680 - 13 * n, line) for n, line in enumerate(address))
    page += table(details_xs, details, step=step)
    page += table(
        [50, 200, 470], ["Item | Description | Amount", "Design | A logo | 900.00", "Web | A site | 120.00"], 590
    )
    text = " ".join(" ".join(texts(pdf(tmp_path / "a.pdf", [page]))).split())
    assert " ".join(details) in text and " ".join(address) in text
