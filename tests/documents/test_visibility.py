"""What cannot be seen is not content, and what can be seen counts, in every format."""

import io
import zipfile
from contextlib import nullcontext
from unittest.mock import Mock

import pytest
from PIL import Image

from harness import samples
from harness.samples import pdf, pdf_at, shape
from ragserve.documents import reading
from ragserve.documents.blocks import ReadOptions

pytestmark = pytest.mark.usefixtures("in_this_process")

DOUBT, COVERED = "text that may have its background's colour", "a shape or picture may hide text"
SHEET_ELSEWHERE, RULE_UNREAD = "a style sheet in another file may hide", "a style that was not applied may hide"
FEE = pdf_at(50, 700, "The fee is 480 pounds.")
PATCH = b" 94.5 697 17.5 12 re f "
WHITE_PICTURE = b" q 17.5 0 0 12 94.5 697 cm BI /W 1 /H 1 /BPC 8 /CS /G ID \xff EI Q "
BLUE_PICTURE = b" q 300 0 0 30 40 590 cm BI /W 1 /H 1 /BPC 8 /CS /RGB ID \0\0\x66 EI Q "
BLACK_PICTURE = BLUE_PICTURE.replace(b"\x66", b"\0")
PAGES = {
    "white box": (FEE + b"1 g" + PATCH + b"0 g" + pdf_at(95, 700, "525"), "The fee is 525 pounds."),
    "black box": (FEE + b"0 g" + PATCH, "The fee is pounds."),
    "picture": (FEE + WHITE_PICTURE + pdf_at(95, 700, "525"), "The fee is 525 pounds."),
    "one digit": (FEE + b"1 g 102.2 697 5.6 12 re f 0 g" + pdf_at(102.25, 700, "9"), "The fee is 490 pounds."),
    "box behind": (b"1 1 0 rg" + PATCH + b"0 g" + FEE, "The fee is 480 pounds."),
    "frame in front": (FEE + b"40 690 200 30 re 44 694 192 22 re f*", "The fee is 480 pounds."),
    "clipped line": (b"q 40 690 300 30 re W n" + FEE + pdf_at(50, 600, "It was 9.") + b"Q", "The fee is 480 pounds."),
    "clipped end": (b"q 40 690 72.5 30 re W n" + FEE + b"Q", "The fee is 480"),
    "white on dark": (b"0 0 .4 rg 40 690 300 30 re f 1 g" + FEE + pdf_at(50, 600, "Or 9."), "The fee is 480 pounds."),
    "blue on a blue picture": (FEE + BLUE_PICTURE + b"0 0 .4 rg" + pdf_at(50, 600, "Or 9."), "The fee is 480 pounds."),
    "black on a black picture": (FEE + BLACK_PICTURE + pdf_at(50, 600, "Or 9."), "The fee is 480 pounds."),
    "white on a black picture": (BLACK_PICTURE + b"1 g" + pdf_at(50, 600, "It is 9." * 5), "It is 9." * 5),
    "blue on blue": (FEE + b"0 0 .4 rg 40 590 300 30 re f" + pdf_at(50, 600, "Or 9."), "The fee is 480 pounds."),
}


def causes(warnings):
    known = (DOUBT, COVERED, SHEET_ELSEWHERE, RULE_UNREAD)
    return [next((cause for cause in known if warning.startswith(cause)), warning) for warning in warnings]


@pytest.mark.parametrize("name", PAGES)
def test_a_pdf(tmp_path, texts, name):
    content, text = PAGES[name]
    assert texts(pdf(tmp_path / "a.pdf", [content])) == [text]


def test_a_box_that_was_added_as_a_note_covers_text(tmp_path, texts):
    box = b"<</Subtype/Square/F 4/IC[1 1 1]/C[1 1 1]/Rect[40 590 200 615]>>"
    path = pdf(tmp_path / "a.pdf", [FEE + pdf_at(50, 600, "Or 9.")], annotations=[box])
    assert texts(path) == ["The fee is 480 pounds."]


def test_text_under_a_scan_says_what_the_scan_shows(tmp_path, texts):
    lines = ["The fee is 480 pounds for each year, and is due in the spring."] * 5
    assert texts(pdf(tmp_path / "a.pdf", [pdf_at(50, 500, *lines) + samples.PDF_IMAGE]))[0].count("480") == 5


def test_word(tmp_path, texts):
    def run(text, colour="FFFFFF", paragraph=""):
        look = f'<w:rPr><w:color w:val="{colour}"/></w:rPr>'
        return f"<w:p><w:pPr>{paragraph}</w:pPr><w:r>{look}<w:t>{text}</w:t></w:r></w:p>"

    def table(text, properties="", cell=""):
        row = f"<w:tr><w:tc><w:tcPr>{cell}</w:tcPr>{run(text)}</w:tc></w:tr>"
        return f"<w:tbl><w:tblPr>{properties}</w:tblPr>{row}</w:tbl>"

    dark = '<w:shd w:val="clear" w:fill="002060"/>'
    styles = f'<w:style w:type="table" w:styleId="T"><w:tblStylePr><w:tcPr>{dark}</w:tcPr></w:tblStylePr></w:style>'
    body = run("lost") + run("A.", paragraph=dark) + run("lost", "002060", dark) + table("B.", cell=dark)
    body += table("lost") + table("C.", '<w:tblStyle w:val="T"/>') + run("lost") + run("D.", "auto")
    path = samples.docx(tmp_path / "a.docx", body, styles=styles)
    assert " ".join(texts(path, warnings := [])).split() == ["A.", "B.", "C.", "D."]
    assert causes(warnings) == [DOUBT]  # A table's style may shade any part of it.


def test_a_sheet(tmp_path, texts):
    styles = (
        '<fonts><font/><font><color rgb="FFFFFFFF"/></font></fonts><fills><fill><patternFill/></fill>'
        '<fill><patternFill patternType="solid"><fgColor rgb="FF002060"/></patternFill></fill></fills>'
        '<cellXfs><xf/><xf fontId="1"/><xf fontId="1" fillId="1"/></cellXfs>'
    )
    rows = "".join(
        f'<row><c s="{style}"><v>{value}</v></c></row>' for style, value in [(0, 400), (1, 320), (2, 7), (1, 8)]
    )
    rule = '</sheetData><conditionalFormatting sqref="A4:B9"/><sheetData>'
    path = samples.xlsx(tmp_path / "a.xlsx", {"S": rows + rule}, styles=styles)
    assert texts(path, warnings := [])[0].split() == ["400", "7", "8"]
    assert causes(warnings) == [DOUBT]


def test_slides(tmp_path, texts):
    shapes = shape("lost", 0, 0, ink="FFFFFF") + shape("A", 0, 10, ink="FFFFFF", fill="002060")
    shapes += shape("", 0, 20, fill="002060") + shape("B", 0, 20, ink="FFFFFF")
    shapes += shape("covered", 0, 30) + shape("C", 0, 30, fill="FFFFFF") + shape("beside the slide", 200, 0)
    dark = '<p:bg><p:bgPr><a:solidFill><a:srgbClr val="000000"/></a:solidFill></p:bgPr></p:bg>'
    path = samples.pptx(
        tmp_path / "a.pptx", shapes, dark + shape("D", 0, 0, ink="FFFFFF") + shape("lost", 0, 9, ink="000000")
    )
    assert texts(path) == ["A\n\nB\n\nC", "D"]


@pytest.mark.parametrize(
    ("markup", "text"),
    [
        ('<p style="color:#fff">lost<p>A', "A"),
        ('<font color="white">lost</font><td bgcolor="#002060"><font color="white">A</font>', "A"),
        ("<style>#x p {color: rgb(255, 255, 255)} .d {background: navy}</style><div id=x><p>lost<p class=d>A", "A"),
        ("<style>body {background: #000; color: #fff} i {color: black}</style><p>A<i>lost</i>", "A"),
        (
            "<style>#old, ul > .gone {display: none}</style><p id=old>lost<ul><li class=gone>lost</ul><p class=gone>A",
            "A",
        ),
        ('<p style="color:#fff; background: linear-gradient(#fff, #fefefe)">lost<p>A', "A"),
        ('<p style="color:#fff; background: linear-gradient(#000, #002060)">A', "A"),
        ("<blockquote>12<br>each<blockquote>10</blockquote></blockquote>14", "> 12\n> each\n\n>> 10\n\n14"),
    ],
)
def test_a_web_page(write, texts, markup, text):
    assert texts(write("a.html", markup)) == [text]


def test_a_mail_marks_what_it_quotes(write, texts):
    body = '<div>See below.</div><blockquote type="cite">It is 12 pounds.</blockquote><div>It is 14 pounds.</div>'
    [text] = texts(write("a.eml", f"Subject: Re\nContent-Type: text/html\n\n{body}"))
    assert text.endswith("See below.\n\n> It is 12 pounds.\n\nIt is 14 pounds.")


def test_rich_text(write, texts):
    colours = r"{\colortbl;\red255\green255\blue255;\red0\green0\blue90;}"
    assert texts(write("a.rtf", rf"{{\rtf1{colours}A {{\cf1 lost}}{{\cf1\highlight2 B}}{{\cf2  C}}}}")) == ["A B C"]


def test_an_open_document(tmp_path, texts):
    styles = "".join(
        f'<style:style style:name="{name}"><style:text-properties style:color="#ffffff" {more}/></style:style>'
        for name, more in [("W", ""), ("D", 'style:background-color="#002060"')]
    )
    body = '<office:body><text:p text:style-name="W">lost</text:p><text:p text:style-name="D">A</text:p></office:body>'
    assert texts(samples.archive(tmp_path / "a.odt", {"content.xml": samples.xml("office:d", styles + body)})) == ["A"]


def test_a_white_box_on_part_of_a_slides_text_is_reported(tmp_path, texts):
    warnings, patch = [], shape("", 10, 0, fill="FFFFFF").replace('cx="40"', 'cx="9"')
    assert texts(samples.pptx(tmp_path / "a.pptx", shape("It is 480", 0, 0) + patch), warnings) == ["It is 480"]
    assert causes(warnings) == [COVERED]


def test_a_loss_that_an_open_sheet_shows_in_red_alone(tmp_path, texts):
    cells = "".join(
        f'<table:table-cell office:value="{value}"><text:p>{text}</text:p></table:table-cell>'
        for value, text in [(-43, "£43"), (-7, "(7)"), (12, "£12")]
    )
    table = f"<table:table><table:table-row>{cells}</table:table-row></table:table>"
    assert texts(samples.opendocument(tmp_path / "a.ods", "spreadsheet", table)) == ["-£43 | (7) | £12"]


def test_white_words_that_a_floating_shape_may_lie_behind_are_read_and_reported(tmp_path, texts):
    body = '<w:p><w:anchor behindDoc="1"/><w:r><w:rPr><w:color w:val="FFFFFF"/></w:rPr><w:t>A</w:t></w:r></w:p>'
    warnings = []
    assert texts(samples.docx(tmp_path / "a.docx", body), warnings) == ["A"]
    assert causes(warnings) == [DOUBT]


def test_a_layer_that_is_switched_off(tmp_path, texts):
    path = pdf(tmp_path / "a.pdf", [b"/OC /On BDC" + FEE + b"EMC /OC /Off BDC" + pdf_at(50, 600, "Or 9.") + b"EMC"])
    off = b"<</Type/OCG/Usage<</View<</ViewState/OFF>>>>>>"
    path.write_bytes(
        path.read_bytes().replace(b"/Resources<<", b"/Resources<</Properties<</On<</Type/OCG>>/Off%s>>" % off)
    )
    assert texts(path) == ["The fee is 480 pounds."]


@pytest.mark.parametrize(
    "markup",
    [
        '<p style="color:#fff; background: url(sea.png)">A',
        '<p style="color:#fff; background: linear-gradient(#000, #fff)">A',
        '<p style="color:navy; background: url(sea.png)">A',
        '<table background="night.png"><tr><td>A',
    ],
)
def test_words_on_an_unknown_background_are_read_and_reported(write, texts, markup):
    assert (texts(write("a.html", markup), warnings := []), causes(warnings)) == (["A"], [DOUBT])


def test_white_words_that_another_files_styles_may_set_off_are_read(write, texts):
    path = write("a.html", '<link rel="stylesheet" href="dark.css"><p style="color:#fff">A')
    assert (texts(path, warnings := []), causes(warnings)) == (["A"], [DOUBT, SHEET_ELSEWHERE])


def test_a_slides_gradients_and_shades_are_worked_out(tmp_path, texts):
    def gradient(*colours):
        stops = "".join(f'<a:gs><a:srgbClr val="{colour}"/></a:gs>' for colour in colours)
        return f"<p:bg><p:bgPr><a:gradFill>{stops}</a:gradFill></p:bgPr></p:bg>"

    grey = shape("lost", 0, 20, ink="808080", fill="FFFFFF")
    grey = grey.replace('"FFFFFF"/>', '"FFFFFF"><a:lumMod val="50000"/></a:srgbClr>')
    white = shape("A", 0, 0, ink="FFFFFF") + shape("B", 0, 10) + grey
    path = samples.pptx(tmp_path / "a.pptx", gradient("000000", "002060") + white, gradient("FFFFFF", "FAFAFA") + white)
    assert texts(path) == ["A\n\nB", "B"]


def test_a_tinted_page_of_an_open_document(tmp_path, texts):
    page = (
        '<office:automatic-styles><style:page-layout-properties background-color="#002060"/></office:automatic-styles>'
    )
    styles = "".join(
        f'<style:style style:name="{name}"><style:text-properties style:color="{colour}"/></style:style>'
        for name, colour in [("W", "#ffffff"), ("D", "#002060")]
    )
    body = '<office:body><text:p text:style-name="D">lost</text:p><text:p text:style-name="W">A</text:p></office:body>'
    parts = {"content.xml": samples.xml("office:d", styles + body), "styles.xml": samples.xml("office:d", page)}
    assert texts(samples.archive(tmp_path / "a.odt", parts)) == ["A"]


BOX = '<p:spPr><a:solidFill><a:srgbClr val="FFFFFF"/></a:solidFill></p:spPr>'


@pytest.mark.parametrize(
    ("floating", "expected"),
    [
        (f"<w:anchor><w:wrapNone/><w:wsp>{BOX}</w:wsp></w:anchor>", [COVERED]),
        ("<w:anchor><w:wrapNone/><a:pic/></w:anchor>", [COVERED]),
        ('<w:rect style="position:absolute;z-index:2"/>', [COVERED]),
        (f"<w:anchor><w:wrapSquare/><w:wsp>{BOX}</w:wsp></w:anchor>", []),
        ("<w:anchor><w:wrapNone/><w:wsp><p:spPr><a:noFill/></p:spPr></w:wsp></w:anchor>", []),
    ],
)
def test_a_shape_that_floats_over_the_words_is_reported(tmp_path, texts, floating, expected):
    path = samples.docx(tmp_path / "a.docx", f"<w:p><w:r>{floating}<w:t>It is 480</w:t></w:r></w:p>")
    assert (texts(path, warnings := []), causes(warnings)) == (["It is 480"], expected)


@pytest.mark.parametrize(("column", "expected"), [(1, [COVERED]), (2, [])])
def test_a_shape_on_a_filled_cell_is_reported(tmp_path, texts, column, expected):
    path = samples.xlsx(tmp_path / "a.xlsx", {"S": samples.sheet_rows([["Fee", "480"]])})
    corners = f"<from><col>{column}</col><row>0</row></from><to><col>{column + 1}</col><row>1</row></to>"
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("xl/_rels/0.xml.rels", samples.rels(("drawing", "drawing.xml")))
        archive.writestr("xl/drawing.xml", samples.xml("d", f"<twoCellAnchor>{corners}<sp>{BOX}</sp></twoCellAnchor>"))
    assert (texts(path, warnings := []), causes(warnings)) == (["Fee | 480"], expected)


def test_a_conditional_format_that_hides_cells_is_reported(tmp_path, texts):
    rule = '</sheetData><conditionalFormatting sqref="A1"><cfRule dxfId="0"/></conditionalFormatting><sheetData>'
    styles = '<dxfs><dxf><font><color rgb="FFFFFFFF"/></font></dxf></dxfs>'
    texts(samples.xlsx(tmp_path / "a.xlsx", {"S": samples.sheet_rows([["480"]]) + rule}, styles=styles), warnings := [])
    assert [warning.startswith("a conditional format may hide") for warning in warnings] == [True]


@pytest.mark.parametrize(("x", "expected"), [(0, [DOUBT]), (30, [])], ids=["on it", "at its rim"])
def test_coloured_words_on_a_slides_picture_are_reported(tmp_path, texts, x, expected):
    picture = shape("", 0, 0).replace("p:sp>", "p:pic>")
    path = samples.pptx(tmp_path / "a.pptx", picture + shape("A", x, 0, ink="002060"))
    assert (texts(path, warnings := []), causes(warnings)) == (["A"], expected)


def test_coloured_words_that_a_picture_may_lie_behind_are_reported(tmp_path, texts):
    run = '<w:r><w:rPr><w:color w:val="002060"/></w:rPr><w:t>A</w:t></w:r>'
    path = samples.docx(tmp_path / "a.docx", f'<w:p><w:anchor behindDoc="1"><a:pic/></w:anchor>{run}</w:p>')
    assert (texts(path, warnings := []), causes(warnings)) == (["A"], [DOUBT])


LINKED = (
    '<link rel="stylesheet" href="../css/my%20site.css?v=2"/><p><i class="c">I</i>t is <b class="{}">12 </b>14.</p>'
)
SHEET = ".x {display: none} .c {float: left}"


def test_a_style_sheet_in_the_same_file_hides_text(tmp_path, write, texts):
    book = {
        "META-INF/container.xml": '<rootfile full-path="a.opf"/>',
        "a.opf": '<item id="a" href="text/a.html"/><item href="css/my%20site.css"/><itemref idref="a"/>',
    }
    book = {name: samples.xml("root", content) for name, content in book.items()}
    book |= {"text/a.html": LINKED.format("x"), "css/my site.css": SHEET}
    page = f"Content-Type: multipart/related; boundary=b\n\n--b\nContent-Type: text/html\n\n{LINKED.format('x')}\n--b\n"
    page += f"Content-Type: text/css\nContent-Location: https://example.org/css/my%20site.css?v=2\n\n{SHEET}\n--b--\n"
    assert texts(samples.archive(tmp_path / "a.epub", book)) == texts(write("a.mhtml", page)) == ["It is 14."]


@pytest.mark.parametrize(
    ("head", "count"),
    [
        ('<link rel="stylesheet" href="site.css">', 1),
        ("<style>@import url('site.css');</style>", 1),
        ('<style>@import "site.css" print;</style><link rel="stylesheet" media="print" href="site.css">', 0),
        ('<link rel="alternate stylesheet" href="site.css"><link rel="icon" href="a.png">', 0),
    ],
)
def test_a_style_sheet_in_another_file_is_never_opened_and_is_reported(write, texts, head, count):
    write("site.css", ".note {display: none}")
    assert texts(write("a.html", f"{head}It is <b class=note>12 </b>14."), warnings := []) == ["It is 12 14."]
    assert causes(warnings) == [SHEET_ELSEWHERE] * count


def test_a_saved_page_follows_its_imports(write, texts):
    page = "Content-Type: multipart/related; boundary=b\n\n--b\nContent-Type: text/html\n\n"
    page += '<link rel="stylesheet" href="a.css"><link rel="stylesheet" href="a.css">It is <b class=x>12 </b>14.\n'
    for name, sheet in {"a.css": '@import url("b.css");', "b.css": f"@import 'a.css'; {SHEET}"}.items():
        page += f"--b\nContent-Type: text/css\nContent-Location: {name}\n\n{sheet}\n"
    assert texts(write("a.mhtml", f"{page}--b--\n")) == ["It is 14."]


@pytest.mark.parametrize(
    ("sheet", "count"),
    [
        (".n {visibility: hidden}", 1),
        ("p > :first-child {display: none}", 1),
        ("[data-was='1'] {text-decoration: line-through}", 1),
        ("i + b {display: none}", 1),
        ("[hidden], b::after, b:empty, u:first-child {display: none}", 0),
        (".n {opacity: 0} .n.shown {opacity: 1}", 0),
    ],
)
def test_a_rule_that_is_not_applied_is_reported_where_it_may_hide_text(write, texts, sheet, count):
    path = write("a.html", f"<style>{sheet}</style><p>It is <b class=n data-was=1>12 </b>14.")
    assert (texts(path, warnings := []), causes(warnings)) == (["It is 12 14."], [RULE_UNREAD] * count)


def test_rules_for_the_screen_apply_and_those_for_print_do_not(write, texts):
    sheets = "<style media=print>i {display: none}</style><style>@media screen {b {display: none}}</style>"
    assert texts(write("a.html", f"{sheets}<i>A</i><b>lost</b>")) == ["A"]


def png(colour, patch=None):
    """`patch` is a black area, in hundredths of the picture."""
    picture, file = Image.new("RGB", (100, 100), colour), io.BytesIO()
    picture.paste("black", patch or (0, 0, 0, 0))
    picture.save(file, "PNG")
    return file.getvalue()


def with_parts(path, parts):
    with zipfile.ZipFile(path) as archive:
        return samples.archive(path, {name: archive.read(name) for name in archive.namelist()} | parts)


LINK, BLIP = samples.rels(("image", "/p.png")), '<a:blipFill><a:blip r:embed="r0"/></a:blipFill>'
PICTURES = {
    "light": (png("ivory"), []),
    "black": (png("black"), [DOUBT]),
    "black patch": (png("ivory", (40, 40, 60, 50)), [DOUBT]),
    "black rim": (png("ivory", (0, 0, 100, 11)), [DOUBT]),
    "no pixels": (b"<svg/>", [DOUBT]),
    "cut short": (png("ivory")[:60], [DOUBT]),
}


def letter(path, picture, shape=f'<w:anchor behindDoc="1"><a:pic>{BLIP}</a:pic></w:anchor>', look=""):
    samples.docx(path, f"<w:p><w:r><w:rPr>{look}</w:rPr><w:t>A</w:t></w:r></w:p>", header=shape)
    return with_parts(path, {"word/_rels/header.xml.rels": LINK, "p.png": picture})


@pytest.mark.parametrize("name", PICTURES)
def test_words_with_no_colour_are_judged_by_the_picture_behind_them(tmp_path, texts, name):
    picture, expected = PICTURES[name]
    sheet = samples.xlsx(
        tmp_path / "a.xlsx", {"S": f'{samples.sheet_rows("A")}</sheetData><picture r:id="r0"/><sheetData>'}
    )
    slide = samples.pptx(tmp_path / "a.pptx", f"<p:bg><p:bgPr>{BLIP}</p:bgPr></p:bg>{shape('A', 0, 0)}")
    page = '<style:page-layout-properties><style:background-image href="p.png"/></style:page-layout-properties>'
    styles = samples.xml("office:d", f"<office:automatic-styles>{page}</office:automatic-styles>")
    text = samples.opendocument(tmp_path / "a.odt", "text", "<text:p>A</text:p>")
    for path in [
        letter(tmp_path / "a.docx", picture),
        letter(tmp_path / "b.docx", picture, '<w:shape style="position:absolute"><w:imagedata r:id="r0"/></w:shape>'),
        with_parts(sheet, {"xl/_rels/0.xml.rels": LINK, "p.png": picture}),
        with_parts(slide, {"ppt/_rels/0.xml.rels": LINK, "p.png": picture}),
        with_parts(text, {"styles.xml": styles, "p.png": picture}),
    ]:
        assert (texts(path, warnings := []), causes(warnings)) == (["A"], expected), path


def test_an_ordinary_letter_gets_no_warning(tmp_path, texts):
    logo = f'<w:anchor behindDoc="1"><w:extent cy="600000"/><a:pic>{BLIP}</a:pic></w:anchor>'
    assert texts(letter(tmp_path / "a.docx", png("white", (10, 2, 40, 3)))) == ["A"]
    assert texts(letter(tmp_path / "a.docx", png("black"), logo)) == ["A"]


def test_white_words_on_a_dark_letterhead_are_read(tmp_path, texts):
    assert texts(letter(tmp_path / "a.docx", png("navy"), look='<w:color w:val="FFFFFF"/>'), []) == ["A"]


@pytest.mark.parametrize(("colour", "expected"), [("white", [DOUBT]), ("black", [])])
def test_a_slides_words_have_their_masters_colour(tmp_path, texts, colour, expected):
    white = '<p:bodyStyle><a:defRPr><a:solidFill><a:srgbClr val="FFFFFF"/></a:solidFill></a:defRPr></p:bodyStyle>'
    parts = {
        "ppt/_rels/0.xml.rels": samples.rels(("slideLayout", "layout.xml")),
        "ppt/layout.xml": samples.xml("p:layout", f"<p:bg><p:bgPr>{BLIP}</p:bgPr></p:bg>{white}"),
        "ppt/_rels/layout.xml.rels": LINK,
        "p.png": png(colour),
    }
    path = with_parts(samples.pptx(tmp_path / "a.pptx", shape("A", 0, 0).replace("<p:sp>", "<p:sp><p:ph/>")), parts)
    assert (texts(path, warnings := []), causes(warnings)) == (["A"], expected)


def test_a_picture_behind_the_words_of_an_older_format_is_reported(tmp_path, write, texts):
    drawn = r"{\shp{\*\shpinst\shptop0\shpbottom%d\shpfblwtxt1{\sp{\sn pib}{\sv {\pict 00}}}}}"
    sheet = samples.xls(tmp_path / "a.xls", [["A"]])
    sheet.write_bytes(sheet.read_bytes() + b"\xe9\0\x0c\0\x09\0\x01\0\0\0\0\0\x0c\0\0\0")
    for path in sheet, write("a.rtf", rf"{{\rtf1{{\header{drawn % 16000}}}A}}"):
        assert (texts(path, warnings := []), causes(warnings)) == (["A"], [DOUBT]), path
    assert texts(write("a.rtf", rf"{{\rtf1{{\header{drawn % 900}}}A}}")) == ["A"]


@pytest.mark.parametrize(
    ("room_bytes", "padding", "expected"), [(2**20, 0, []), (2**14, 0, [DOUBT]), (2**20, 2**20, [DOUBT])]
)
def test_a_picture_is_decoded_only_within_the_room_that_it_is_given(tmp_path, room_bytes, padding, expected):
    options, warnings = ReadOptions(room=lambda wanted_bytes, most_bytes: nullcontext(room_bytes)), []
    list(reading.read_blocks(letter(tmp_path / "a.docx", png("ivory") + bytes(padding)), warnings.append, options))
    assert causes(warnings) == expected


def test_a_picture_that_memory_cannot_hold_costs_only_a_warning(tmp_path, texts, monkeypatch):
    path = letter(tmp_path / "a.docx", png("ivory"))
    monkeypatch.setattr(Image.Image, "resize", Mock(side_effect=MemoryError))
    assert (texts(path, warnings := []), causes(warnings)) == (["A"], [DOUBT])


@pytest.mark.parametrize(("code", "expected"), [(";;;", "Fee"), ("0;-0;;@", "Fee | Old"), ("0;;", "Fee | Old")])
def test_a_format_can_hide_a_cells_text(tmp_path, texts, code, expected):
    styles = f'<numFmt numFmtId="164" formatCode="{code}"/><xf/><xf numFmtId="164"/>'
    rows = samples.sheet_rows([["Fee", "Old"]]).replace("</c><c", '</c><c s="1"')
    assert texts(samples.xlsx(tmp_path / "a.xlsx", {"S": rows}, styles=styles)) == [expected]


@pytest.mark.parametrize("hidden", ["", "frame", "group"])
@pytest.mark.parametrize(
    ("kind", "link"), [("chart", '<a:chart r:id="r0"/>'), ("diagramData", '<a:relIds r:dm="r0"/>')]
)
def test_a_hidden_chart_or_diagram_is_left_out(tmp_path, texts, hidden, kind, link):
    frame, group = (f'<p:nv><p:cNvPr hidden="{int(hidden == one)}"/></p:nv>' for one in ("frame", "group"))
    slide = f"{shape('A', 0, 0)}<p:grpSp>{group}<p:graphicFrame>{frame}{link}</p:graphicFrame></p:grpSp>"
    part = samples.xml("a:d", "<a:t><a:p><a:r><a:t>Draft</a:t></a:r></a:p></a:t>")
    parts = {"ppt/_rels/0.xml.rels": samples.rels((kind, "part.xml")), "ppt/part.xml": part}
    assert ("Draft" in " ".join(texts(with_parts(samples.pptx(tmp_path / "a.pptx", slide), parts), []))) == (not hidden)


def test_a_strike_is_a_mark_in_running_text_and_a_name_among_data(write, texts):
    [text] = texts(write("a.xml", "<o><strike>150</strike><note>It is <strike>12 </strike>14.</note></o>"))
    assert "strike: 150" in text and "It is 14." in text
