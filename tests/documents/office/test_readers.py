import pytest
import xlsxwriter

from harness import samples
from harness.samples import rels, word_paragraph, xml
from ragserve.documents.office.number_formats import show_number


def run(text):
    return f"<w:r><w:t>{text}</w:t></w:r>"


def test_docx_has_insertions_controls_and_text_boxes_but_no_deletions(tmp_path, texts):
    box = f"<w:txbxContent>{word_paragraph('Boxed.')}</w:txbxContent>"
    body = f"""<w:p><w:pPr><w:tabs><w:tab w:val="left"/></w:tabs></w:pPr>{run("Leave is ")}
        <w:del><w:r><w:delText>30</w:delText></w:r></w:del><w:moveFrom>{run("moved")}</w:moveFrom>
        <w:ins>{run("14")}</w:ins>
        <mc:AlternateContent><mc:Choice>{box}</mc:Choice><mc:Fallback>{box}</mc:Fallback></mc:AlternateContent>
        <w:r><w:instrText>PAGE</w:instrText></w:r>{run(" days.")}</w:p>
        <w:sdt><w:sdtContent>{word_paragraph("Controlled.")}</w:sdtContent></w:sdt>"""
    assert texts(samples.docx(tmp_path / "a.docx", body)) == ["Boxed.\n\nLeave is 14 days.\n\nControlled."]


def test_docx_headings_tables_and_footnotes(tmp_path, read):
    styles = """<w:style w:styleId="berschrift1"><w:name w:val="heading 1"/></w:style>
        <w:style w:styleId="Mine"><w:name w:val="Mine"/><w:pPr><w:outlineLvl w:val="1"/></w:pPr></w:style>"""
    a, b, c, wide, last = (word_paragraph(text) for text in ("A", "B", "C", "wide", "3"))
    table = f"""<w:tbl><w:tr><w:tc>{a}</w:tc><w:tc>{b}</w:tc><w:tc>{c}</w:tc></w:tr>
        <w:tr><w:tc><w:tcPr><w:gridSpan w:val="2"/></w:tcPr>{wide}</w:tc><w:tc>{last}</w:tc></w:tr></w:tbl>"""
    body = word_paragraph("Pay", "berschrift1") + word_paragraph("Rates", "Mine") + table
    path = samples.docx(tmp_path / "a.docx", body, styles=styles, footnotes=word_paragraph("A note."))
    assert read(path) == [("a > Pay > Rates", "A | B | C\nwide |  | 3", None), ("a", "A note.", None)]


def test_slides_come_in_show_order_with_titles_and_notes(tmp_path, read):
    def shape(text, kind="body"):
        return f'<p:sp><p:ph type="{kind}"/><a:p><a:r><a:t>{text}</a:t></a:r></a:p></p:sp>'

    parts = {
        "ppt/presentation.xml": xml("p:deck", "".join(f'<p:sldId r:id="r{n}" id="9"/>' for n in (1, 0, 2))),
        "ppt/_rels/presentation.xml.rels": rels(*(("slide", f"slides/{name}.xml") for name in "abc")),
        "ppt/slides/a.xml": xml("p:sld", shape("Untitled.")),
        "ppt/slides/b.xml": xml("p:sld", shape("Body.") + shape("Plan", "title")),
        "ppt/slides/_rels/b.xml.rels": rels(("notesSlide", "../notes.xml")),
        "ppt/notes.xml": xml("p:notes", shape("Say this.")),
    }
    warnings = []
    passages = read(samples.archive(tmp_path / "a.pptx", parts), warnings)
    assert passages == [("a > Plan", "Body.\n\nSay this.", 1), ("a", "Untitled.", 2)]
    assert ["slide 3" in warning for warning in warnings] == [True]


@pytest.mark.parametrize("name", ["a.xlsx", "a.xls"])
def test_xlsx_cells_read_as_they_are_shown(tmp_path, read, name):
    strings = "<si><r><t>Na</t></r><r><t>me</t></r><rPh><t>no</t></rPh></si><si><t>two_x000D_lines</t></si>"
    styles = """<numFmts><numFmt numFmtId="164" formatCode="0.0%"/></numFmts><cellStyleXfs><xf/></cellStyleXfs>
        <cellXfs><xf numFmtId="0"/><xf numFmtId="14"/><xf numFmtId="164"/></cellXfs>"""
    rows = """<row><c r="B2" t="s"><v>0</v></c><c r="C2" s="1"><v>45322</v></c><c r="D2" t="b"><v>1</v></c></row>
        <row><c r="B9" t="s"><v>1</v></c><c r="C9" s="1"/><c r="D9" s="2"><f>A1</f><v>0.07</v></c></row>
        <row><c r="XFD1048576"><f>A1</f></c></row>"""
    warnings = []
    passages = read(samples.xlsx(tmp_path / name, {"Empty": "<row/>", "Staff": rows}, strings, styles), warnings)
    assert passages == [("a > Staff", "Name | 2024-01-31 | TRUE\ntwo lines |  | 7.0%", 2)]
    assert ["1 formula(s) in sheet 2" in warning for warning in warnings] == [True]


def test_xlsx_dates_may_count_from_1904(tmp_path, texts):
    sheets, styles = {"S": '<row><c s="0"><v>1</v></c></row>'}, '<cellXfs><xf numFmtId="14"/></cellXfs>'
    path = samples.xlsx(tmp_path / "a.xlsx", sheets, styles=styles, properties='<workbookPr date1904="1"/>')
    assert texts(path) == ["1904-01-02"]


@pytest.mark.parametrize(
    ("value", "number_format", "shown"),
    [
        (0.1 + 0.2, "General", "0.3"),
        (4111111111111111.0, "", "4111111111111111"),
        (501.0, "00000", "00501"),
        (12.5, '[Red]#,##0.00 "days"', "12.50 days"),
        (12.0, "#,##0\\ [$kr-41D]", "12 kr"),
        (150000.0, "[$¥-411]#,##0", "¥150,000"),
        (4.5, '0.0" kg"', "4.5 kg"),
        (4.5, 'General" m"', "4.5 m"),
        (3.0, "0\\ \\h", "3 h"),
        (1 / 3, "0.0%", "33.3%"),
        (2.675, "0.00", "2.68"),
        (-5.0, '"£"0.00', "-£5.00"),
        (-1234.5, '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)', "$ (1,234.50)"),
        (0.0, '0;-0;"none"', "none"),
        (7.0, ";;;", ""),
        (59.6 / 86_400, "mm:ss.0", "00:00:59.6"),
        (3660.25 / 86_400, "[h]:mm:ss.00", "01:01:00.25"),
        (45_000 + 1.5 / 86_400, "yyyy-mm-dd hh:mm:ss.000", "2023-03-15 00:00:01.500"),
        (2_500_000.0, '0.0,,"M"', "2.5M"),
        (900.0, '[>=1000]0.0,"k";0', "900"),
        (12345.0, "0.00E+00", "1.23E+04"),
        (1.75, "# ?/?", "1 3/4"),
        (0.5, "?/8", "4/8"),
        (5550100123.0, '"("000") "000-0000', "(555) 010-0123"),
        (45322.5, "dd/mm/yyyy hh:mm", "2024-01-31 12:00:00"),
        (1.0, "d-mmm", "1900-01-01 (January)"),
        (0.75, "h:mm AM/PM", "18:00:00"),
        (1.5, "[h]:mm", "36:00:00"),
        (-1.5 / 24, "[h]:mm", "-01:30:00"),
        (-0.5 / 24, "h:mm", "-00:30:00"),
        (1e9, "yyyy", "1000000000"),
    ],
)
def test_numbers_show_what_they_stand_for(value, number_format, shown):
    assert show_number(value, number_format, from_1904=False) == shown


def test_xls(tmp_path, read):
    path = samples.xls(tmp_path / "a.xls", [["Name", "Joined", "Pay"], ["Zoé", 45322.0, 1200]])
    assert read(path) == [("a > Staff", "Name | Joined | Pay\nZoé | 2024-01-31 | 1200", 1)]


def test_odt_keeps_notes_out_of_sentences_and_drops_deletions(tmp_path, read):
    body = """<text:tracked-changes><text:p>Deleted.</text:p></text:tracked-changes>
        <text:h text:outline-level="1">Leave</text:h>
        <text:p>It<text:s/>is<text:note><text:note-citation>1</text:note-citation><text:note-body
        ><text:p>A note.</text:p></text:note-body></text:note> <text:span>14</text:span> days.</text:p>"""
    assert read(samples.opendocument(tmp_path / "a.odt", "text", body)) == [
        ("a > Leave", "[1] A note.\n\nIt is[1] 14 days.", None)
    ]


def test_ods_repeats_filled_cells_and_passes_over_empty_ones(tmp_path, read):
    def cell(text, repeat=1):
        return f'<table:table-cell table:number-columns-repeated="{repeat}"><text:p>{text}</text:p></table:table-cell>'

    body = f"""<table:table table:name="Empty"/><table:table table:name="Pay">
        <table:table-row>{cell("A")}{cell("B")}{cell("C")}{cell("", 16381)}</table:table-row>
        <table:table-row>{cell("5", 2)}<table:table-cell office:value="7"/></table:table-row>
        <table:table-row table:number-rows-repeated="1048574">{cell("", 16384)}</table:table-row></table:table>"""
    assert read(samples.opendocument(tmp_path / "a.ods", "spreadsheet", body)) == [
        ("a > Pay", "A | B | C\n5 | 5 | 7", 2)
    ]


def test_equal_rows_that_are_not_all_read_are_reported(tmp_path, texts):
    row = '<table:table-row table:number-rows-repeated="1001"><table:table-cell office:value="7"/></table:table-row>'
    texts(samples.opendocument(tmp_path / "a.ods", "spreadsheet", f"<table:table>{row}</table:table>"), warnings := [])
    assert [warning.startswith("only 1,000 of 1,001 equal rows") for warning in warnings] == [True]


def test_epub_chapters_come_in_reading_order(tmp_path, read):
    chapters = {"z one.xhtml": "<h2>Storm</h2><p>Rain&nbsp;fell.</p>", "gone.xhtml": None, "a.xhtml": "<p>Fin é.</p>"}
    chapters["emptied.xhtml"] = ""
    warnings = []
    passages = read(samples.epub(tmp_path / "a.epub", chapters, encrypted="font.otf"), warnings)
    assert passages == [("Sea Tales > Storm", "Rain fell.", None), ("Sea Tales", "Fin é.", None)]
    assert [warning.split()[2] for warning in warnings] == ["book/gone.xhtml", "book/emptied.xhtml"]


@pytest.mark.parametrize(("result", "rows"), [(0, "Desk | 2 | \nLamp | 0 |"), (200, "Desk | 2 | 200\nLamp | 0 | 0")])
def test_the_zeros_that_a_library_saves_for_formulas_are_no_results(tmp_path, texts, result, rows):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        sheet = book.add_worksheet()
        for number, row in enumerate([["Item", "Count", "Sum"], ["Desk", 2], ["Lamp", 0, "=B3*20"]]):
            sheet.write_row(number, 0, row)
        sheet.write_formula("C2", "=B2*100", None, result)
    assert texts(tmp_path / "a.xlsx", warnings := []) == [f"Item | Count | Sum\n{rows}"]
    assert ["no saved result" in warning for warning in warnings] == [True] * (not result)


@pytest.mark.parametrize("section", ["<w:sectPr>{}</w:sectPr>", "<w:p><w:pPr><w:sectPr>{}</w:sectPr></w:pPr></w:p>"])
@pytest.mark.parametrize(
    ("kind", "switch", "settings", "is_shown"),
    [
        ("default", "", "", True),
        ("first", "", "", False),
        ("first", "<w:titlePg/>", "", True),
        ("even", "", "", False),
        ("even", "", "<w:evenAndOddHeaders/>", True),
    ],
)
def test_a_header_that_is_switched_off_is_not_read(tmp_path, texts, section, kind, switch, settings, is_shown):
    body = word_paragraph("Body.") + section.format(f'<w:headerReference w:type="{kind}" r:id="r0"/>{switch}')
    path = samples.docx(tmp_path / "a.docx", body, header=word_paragraph("Draft"), settings=settings)
    assert texts(path) == ["Body." + "\n\nDraft" * is_shown]
