"""One model of a table: its title and units, spans, sections, neighbours, and the types of its cells."""

import random
from datetime import datetime

import pytest

from harness import samples
from harness.samples import pdf, pdf_at, sheet_rows, xlsx
from ragserve.documents.blocks import Row
from ragserve.documents.passages import assemble, read_passages
from ragserve.documents.reading import read_blocks
from ragserve.documents.tables.model import find_table, kind_of, separate_tables

pytestmark = pytest.mark.usefixtures("in_this_process")

HEADER = ["Room", "Spring", "Summer", "Autumn"]
ROOMS = [[f"Hall {n}", str(n + 40), str(n + 60), str(n + 50)] for n in range(60)]


@pytest.fixture
def passages(splitter):
    return lambda path: list(read_passages(path, splitter, pytest.fail))


def html_rows(rows):
    return "".join("<tr>" + "".join(f"<td>{cell}" for cell in row) for row in rows)


def word_table(rows):
    """A cell that starts with * spans three columns."""

    def cell(text):
        span = '<w:tcPr><w:gridSpan w:val="3"/></w:tcPr>' * text.startswith("*")
        return f"<w:tc>{span}{samples.word_paragraph(text.lstrip('*'))}</w:tc>"

    return "<w:tbl>" + "".join(f"<w:tr>{''.join(map(cell, row))}</w:tr>" for row in rows) + "</w:tbl>"


def rich_row(cells):
    edges = "".join(rf"\cellx{1000 * n}" for n in [*range(1, len(cells)), 4])
    return rf"\trowd{edges}\intbl " + "".join(rf"{cell}\cell " for cell in cells) + r"\row"


def merges(*areas):
    return "</sheetData>" + "".join(f'<mergeCell ref="{area}"/>' for area in areas) + "<sheetData>"


def test_a_cell_merged_across_stands_in_each_of_its_columns(tmp_path, write, texts):
    rows = [HEADER, ["Barn", "45"], ROOMS[0]]
    page = b"".join(
        pdf_at(54 + 90 * c, 748 - 18 * r, cell)
        + b"%d %d %d 18 re S" % (50 + 90 * c, 743 - 18 * r, 270 if cell == "45" else 90)
        for r, row in enumerate(rows)
        for c, cell in enumerate(row)
    )
    for path in [
        xlsx(tmp_path / "a.xlsx", {"S": sheet_rows(rows) + merges("B2:D2")}),
        samples.docx(tmp_path / "a.docx", word_table([HEADER, ["Barn", "*45"], ROOMS[0]])),
        write("a.html", f"<table>{html_rows(rows).replace('<td>45', '<td colspan=3>45')}"),
        pdf(tmp_path / "a.pdf", [page]),
        write("a.rtf", rf"{{\rtf1{''.join(map(rich_row, rows))}}}"),
    ]:
        assert texts(path) == ["Room | Spring | Summer | Autumn\nBarn | 45 | 45 | 45\nHall 0 | 40 | 60 | 50"], path


def test_a_header_of_three_merged_rows(tmp_path, texts):
    rows = [
        ["Shop", "Sales"],
        ["", "2023", "", "2024"],
        ["", "In", "Out", "In", "Out"],
        *[["Kelby", "1", "2", "3", "4"]] * 3,
    ]
    [text] = texts(xlsx(tmp_path / "a.xlsx", {"S": sheet_rows(rows) + merges("A1:A3", "B1:E1", "B2:C2", "D2:E2")}))
    assert text.startswith("Shop | Sales 2023 In | Sales 2023 Out | Sales 2024 In | Sales 2024 Out\nKelby")


def test_a_sign_in_a_cell_of_its_own_joins_its_amount(write, texts):
    rows = "<tr><td><td colspan=2>2022<td colspan=2>2021<tr><td>Sales<td>$<td>16<td>$<td>14"
    rows += "<tr><td>Fees<td colspan=2>5<td colspan=2>6<tr><td>Rent<td colspan=2>7<td colspan=2>8"
    assert texts(write("a.html", f"<table>{rows}")) == [" | 2022 | 2021\nSales | $16 | $14\nFees | 5 | 6\nRent | 7 | 8"]


def test_a_blank_row_does_not_part_a_header_from_its_rows(tmp_path, read):
    rows = [["Takings"], [], ["In thousands", "", "", "First half"], ["", *HEADER[1:]], [], *ROOMS]
    found = {
        (title, text.partition("\n")[0]) for title, text, _ in read(xlsx(tmp_path / "a.xlsx", {"S": sheet_rows(rows)}))
    }
    assert found == {("a > S > Takings > In thousands First half", " | Spring | Summer | Autumn")}


@pytest.mark.parametrize(
    "above", [["Takings", "(in thousands)"], ["We did well. These were the takings, in thousands:"]]
)
def test_every_passage_has_the_units_and_the_sections_of_its_rows(tmp_path, write, read, above):
    rows = [HEADER, ["Revenue:", "", "", ""], *ROOMS[:30], ["Total revenue", "1", "2", "3"], *ROOMS[30:]]
    for path in [
        samples.docx(tmp_path / "a.docx", "".join(map(samples.word_paragraph, above)) + word_table(rows)),
        write("a.html", f"<p>{'<p>'.join(above)}<table>{html_rows(rows)}"),
    ]:
        tables = [(title, text) for title, text, _ in read(path) if " | " in text]
        assert len(tables) > 2 and all("in thousands" in title for title, _ in tables)
        for _, text in tables:
            is_revenue = any(f"{row[0]} |" in text for row in rows[2:33])
            assert text.split("\n")[1].startswith("Revenue:") == is_revenue


def test_a_total_ends_every_section_that_it_names(write, texts):
    assets = [["ASSETS", "", "", ""], ["OTHER ASSETS", "", "", ""], *ROOMS[:3], ["TOTAL ASSETS", "1", "2", "3"]]
    rows = [HEADER, *assets, ["DEBTS", "", "", ""], ["LOANS", "", "", ""], *ROOMS[3:]]
    _, *later = texts(write("a.csv", "\n".join(map(",".join, rows))))
    assert later and all("LOANS" in text and "ASSETS" not in text for text in later)


def test_a_record_with_only_its_first_cell_is_not_repeated(write, texts):
    rows = [HEADER, *ROOMS[:5], ["Barn"], *ROOMS[5:]]
    assert "\n".join(texts(write("a.csv", "\n".join(map(",".join, rows))))).count("Barn") == 1


def test_a_financial_statement(tmp_path, passages):
    def row(y, label, *amounts, x=60):
        return pdf_at(x, y, label) + b"".join(pdf_at(440 + 80 * n, y, amount) for n, amount in enumerate(amounts))

    first = pdf_at(230, 740, "Statements of Income", font="B") + pdf_at(255, 726, "(in thousands)")
    first += pdf_at(462, 700, "Years Ended") + b"400 696 160 .5 re f" + row(684, "", "2022", "2021")
    first += row(670, "Revenue:", x=50) + row(656, "Subscription", "16,388", "14,573")
    first += pdf_at(400, 656, "$") + pdf_at(480, 656, "$") + row(642, "Fees for the use of the hall, the yard and")
    first += row(630, "the stables", "532", "555") + b"".join(
        row(616 - 14 * n, f"Shop {n}", "686", "657") for n in range(30)
    )
    second = (
        row(740, "Total revenue", "17,606", "15,785") + row(726, "Tax", "(12)", "-", x=50) + row(680, "See the notes.")
    )
    found = passages(pdf(tmp_path / "a.pdf", [first, second]))
    assert {passage.title for passage in found} == {"a > Statements of Income > (in thousands) > Years Ended"}
    assert all(passage.text.startswith(" | 2022 | 2021\nRevenue: |  | \n") for passage in found)
    assert "16,388 | $14,573\nFees for the use of the hall, the yard and the stables | 532 | 555" in found[0].text
    assert found[-1].text.endswith("Total revenue | 17,606 | 15,785\nTax | (12) | -\n\nSee the notes.")
    assert (found[-1].page, ["table" in passage.continues for passage in found]) == (2, [False, True, True])


@pytest.mark.parametrize("repeats_header", [False, True])
def test_a_table_goes_on_after_a_remark(tmp_path, write, passages, repeats_header):
    remark, first, rest = "The annex opened in May.", [HEADER, *ROOMS[:30]], [HEADER] * repeats_header + ROOMS[30:]

    def page(rows, y):
        return b"".join(
            pdf_at(50 + 60 * c, y - 11 * r, cell, size=8) for r, row in enumerate(rows) for c, cell in enumerate(row)
        )

    for path in [
        write("a.csv", "\n".join(map(",".join, [*first, [], [remark], [], *rest]))),
        write("a.html", f"<table>{html_rows(first)}</table><p>{remark}<table>{html_rows(rest)}</table>"),
        samples.docx(tmp_path / "a.docx", word_table(first) + samples.word_paragraph(remark) + word_table(rest)),
        pdf(tmp_path / "a.pdf", [page(first, 780) + pdf_at(50, 410, remark, size=8) + page(rest, 380)]),
    ]:
        found = passages(path)
        assert [("table" in passage.continues) for passage in found] == [False] + [True] * (len(found) - 1), path
        assert {passage.text.partition("\n")[0] for passage in found} == {" | ".join(HEADER)}, path
        lines = [line.split(" | ")[0] for passage in found for line in passage.text.split("\n")[1:]]
        assert lines == [row[0] for row in [*ROOMS[:30], [remark], *ROOMS[30:]]], path


DESKS = [["Desk", "Line"], ["Hall", "201"], ["Yard", "202"], ["Shop", "203"]]
VANS = [["Van", "Miles"], ["Blue", "81000"], ["Red", "12400"], ["Grey", "900"]]


@pytest.mark.parametrize("vans", [VANS, VANS[:3]])
def test_tables_side_by_side_are_two(tmp_path, passages, vans):
    rows = [[*desk, "", *van] for desk, van in zip(DESKS, [*vans, []], strict=False)]
    found = passages(xlsx(tmp_path / "a.xlsx", {"S": sheet_rows([["Desks", "", "", "Vans"], *rows])}))
    assert [(passage.title, passage.text, passage.continues) for passage in found] == [
        ("a > S > Desks", "\n".join(map(" | ".join, DESKS)), ()),
        ("a > S > Vans", "\n".join(map(" | ".join, vans)), ("section",)),
    ]


def test_cells_keep_their_types_and_show_what_their_formats_show(tmp_path):
    formats = ["#,##0.00;[Red]#,##0.00", "dddd", "mmmm", "0.0 &quot;kilograms&quot;", "0;[Red](0)"]
    styles = "".join(f'<numFmt numFmtId="{n}" formatCode="{code}"/>' for n, code in enumerate(formats, 200))
    styles += "".join(f'<xf numFmtId="{n}"/>' for n in range(200, 205))
    cells = "".join(f'<c s="{n}"><v>{value}</v></c>' for n, value in enumerate([-4300, 45721, 45721, 4.54, -7]))
    path = xlsx(tmp_path / "a.xlsx", {"S": sheet_rows(["ABCDE"]) + f"<row>{cells}</row>"}, styles=styles)
    [(row, _)] = find_table(block for block in read_blocks(path, pytest.fail) if isinstance(block, Row)).rows
    assert row.cells == ["-4,300.00", "2025-03-05 (Wednesday)", "2025-03-05 (March)", "4.5 kilograms", "(7)"]
    assert [cell.value for cell in row.cells] == [-4300, datetime(2025, 3, 5), datetime(2025, 3, 5), 4.54, -7]
    assert list(map(kind_of, row.cells)) == ["number", "date", "date", "number", "number"]


def test_names_flush_left_over_amounts_flush_right(tmp_path, texts):
    page = pdf_at(50, 700, "Shop", "Kelby", "Oxley") + pdf_at(110, 700, "In") + pdf_at(170, 700, "Out")
    page += pdf_at(150, 687, "12", "43") + pdf_at(210, 687, "10", "20")
    assert texts(pdf(tmp_path / "a.pdf", [page])) == ["Shop | In | Out\nKelby | 12 | 10\nOxley | 43 | 20"]


@pytest.mark.parametrize("seed", range(3))
def test_any_sheet_is_read_and_keeps_its_amounts(splitter, seed):
    draw, others = random.Random(seed), ["", "", "", "Rent", "Fees:", "2022", "$", "It is so here."]
    for _ in range(200):
        rows, gap = [], draw.randrange(8)
        for number in range(draw.randrange(1, 14)):
            cells = [
                draw.choice([*others, f"{number + 10}.{n}5", f"{number + 10}.{n}5"]) * (n != gap)
                for n in range(draw.randrange(7))
            ]
            merged = frozenset(n for n, cell in enumerate(cells) if n and not cell and draw.random() < 0.2)
            rows.append(Row(cells, 1, draw.random() < 0.2, merged))
        found = " ".join(
            f"{passage.title} {passage.text}" for passage in assemble("a", separate_tables(rows), splitter)
        )
        assert [cell for row in rows for cell in row.cells if cell not in others and cell not in found] == [], rows


def test_a_longer_table_beside_another_may_repeat_its_labels(tmp_path, texts):
    trips = [*VANS, *VANS[1:]]
    rows = [[*desk, "", *trip] for desk, trip in zip(DESKS + [["", ""]] * 3, trips, strict=True)]
    found = texts(xlsx(tmp_path / "a.xlsx", {"S": sheet_rows(rows)}))
    assert found == ["\n".join(map(" | ".join, table)) for table in (DESKS, trips)]
