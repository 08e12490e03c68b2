"""Marks that carry meaning survive, in the markup that each format has for them."""

import pytest

from harness import samples
from harness.samples import rels, word_paragraph, xml

WEB_PAGES = {
    "$250<sup>1</sup> a year, 10<sup>-3</sup>m, 1<sup>st</sup>, X<sup>®</sup>": "$250^1 a year, 10^-3 m, 1st, X®",
    "H<sub>2</sub>O, 101<sub>2</sub>, 2<sup>n+1</sup>, 1<sup>1</sup>/<sub>2</sub>": "H2O, 101_2, 2^(n+1), 1 1/2",
    "<del>30</del>45 <s>old </s><span style='text-decoration: line-through'>9</span>days": "45 days",
    "<a href='https://a.example/x'>Form</a>.": "Form (https://a.example/x).",
    "<a href='https://b.example/'>b.example</a>, <a href='#top'>top</a>": "b.example, top",
    "<img src='a.png' alt='Exit on the left'> <img src='a.png' alt='a.png'>": "[Picture: Exit on the left]",
    "<input type='checkbox' checked> Tea <input type='radio'> Milk <input value='Ann'>": "☒ Tea ☐ Milk Ann",
    "<ol start='3' type='a'><li><p>x</p></li><li value='9'>y</li><li>z</li></ol>": "c. x\n\ni. y\n\nj. z",
}


@pytest.mark.parametrize("markup", WEB_PAGES, ids=range(len(WEB_PAGES)))
def test_html_wherever_it_is(tmp_path, write, texts, markup):
    paths = [
        write("a.html", markup),
        write("a.md", markup),
        write("a.eml", f"Content-Type: text/html; charset=utf-8\n\n{markup}"),
        samples.epub(tmp_path / "a.epub", {"a.xhtml": markup}),
    ]
    assert [texts(path) for path in paths] == [[WEB_PAGES[markup]]] * len(paths)


@pytest.mark.parametrize(
    ("markup", "text"),
    [
        ("<style>.a{vertical-align:super}.b{display:none}</style>10<i class=a>6</i><p class=b>Draft", "10^6"),
        ("<style>@media print{.b{display:none}} .c{display:none} .c.on{display:block}</style><p class='b c'>A", "A"),
        ("<p>Price.<p hidden>Draft<p style='visibility:hidden'>Draft<p style='font-size:0'>Draft", "Price."),
        ("<a aria-controls=x>Hours</a><p>.</p><div id=x hidden>6:30</div>", "Hours\n\n.\n\n6:30"),
        ("<div role=tabpanel hidden>Free</div><div class=tab-pane style='display:none'>Paid</div>", "Free\n\nPaid"),
        ("<button>More</button><div hidden>Yes</div><p>Towels?<p hidden>No", "More\n\nYes\n\nTowels?\n\nNo"),
        ("Pay <select><option>Monthly<option selected>Quarterly</select>", "Pay Quarterly"),
        (
            "<math><mfrac><mrow><mi>a</mi><mo>+</mo><mn>1</mn></mrow><msqrt><mn>2</mn></msqrt></mfrac></math>",
            "(a+1)/(√(2))",
        ),
        ("<table><tr><th>A<th>B<tr><td style='text-decoration:line-through'>1<td>2</table>", "A | B\n | 2"),
    ],
)
def test_styles_panels_and_formulas_of_a_page(write, texts, markup, text):
    assert texts(write("a.html", markup)) == [text]


def test_markdown_marks(write, texts):
    source = "~~30~~45 days: [form][f]\n\n1. One\n1. Two\n\n[f]: https://example.org/f"
    assert texts(write("a.md", source)) == ["45 days: form (https://example.org/f)\n\n1. One\n\n2. Two"]


def run(text, properties=""):
    return f"<w:r><w:rPr>{properties}</w:rPr><w:t>{text}</w:t></w:r>"


def field(instruction, data="", result=""):
    return f"""<w:r><w:fldChar w:fldCharType="begin"><w:ffData>{data}</w:ffData></w:fldChar></w:r>
        <w:r><w:instrText>{instruction}</w:instrText></w:r><w:r><w:fldChar w:fldCharType="separate"/></w:r>{result}
        <w:r><w:fldChar w:fldCharType="end"/></w:r>"""


def math(name, **parts):
    inner = "".join(f"<m:{part}><m:r><m:t>{text}</m:t></m:r></m:{part}>" for part, text in parts.items())
    return f"<m:oMath><m:{name}>{inner}</m:{name}></m:oMath>"


STYLES = """<w:style w:styleId="Note"><w:rPr><w:vanish/></w:rPr></w:style>
    <w:style w:styleId="Aside"><w:basedOn w:val="Note"/></w:style>"""
CHOICES = '<w:ddList><w:result w:val="1"/><w:listEntry w:val="Monthly"/><w:listEntry w:val="Quarterly"/></w:ddList>'
WORD_RUNS = {
    "45": run("30", "<w:dstrike/>") + run("45", '<w:strike w:val="0"/><w:rPrChange><w:strike/></w:rPrChange>'),
    "900.": run("900.") + run(" Take 700.", "<w:vanish/>") + run(" Or 600.", '<w:rStyle w:val="Aside"/>'),
    "50 µg, −20": run("50 ") + run("m", '<w:rFonts w:ascii="Symbol"/>') + run("g, ")
    + '<w:r><w:sym w:font="Symbol" w:char="F02D"/></w:r>' + run("20"),
    "☒ Tea ☐ Milk ✓": field("FORMCHECKBOX", '<w:checkBox><w:default w:val="0"/><w:checked/></w:checkBox>')
    + run(" Tea ") + field("FORMCHECKBOX", '<w:checkBox><w:default w:val="1"/><w:checked w:val="0"/></w:checkBox>')
    + run(" Milk ") + '<w:r><w:sym w:font="Wingdings" w:char="F0FC"/></w:r>',
    "Quarterly": field("FORMDROPDOWN", CHOICES),
    "Form (https://example.org/f)": field('HYPERLINK "https://example.org/f"', result=run("Form")),
    "1 3/4": run("1") + math("f", num="3", den="4"),
    "e^(x+1)": math("sSup", e="e", sup="x+1"),
    "[Picture: Exit]": '<w:r><w:drawing><a:docPr descr="Exit"/></w:drawing></w:r>',
}  # fmt: skip


@pytest.mark.parametrize("text", WORD_RUNS)
def test_word_runs(tmp_path, texts, text):
    assert texts(samples.docx(tmp_path / "a.docx", f"<w:p>{WORD_RUNS[text]}</w:p>", styles=STYLES)) == [text]


def test_a_symbol_that_cannot_be_read_is_reported(tmp_path, texts):
    warnings = []
    texts(samples.docx(tmp_path / "a.docx", '<w:p><w:r><w:sym w:font="Logos" w:char="F041"/></w:r></w:p>'), warnings)
    assert ["font Logos" in warning for warning in warnings] == [True]


def test_word_clause_numbers_follow_styles_restarts_and_deletions(tmp_path, texts):
    def clause(text, depth, number=1, mark=""):
        numbered = f'<w:numPr><w:ilvl w:val="{depth}"/><w:numId w:val="{number}"/></w:numPr><w:rPr>{mark}</w:rPr>'
        return f"<w:p><w:pPr>{numbered}</w:pPr>{text}</w:p>"

    levels = "".join(
        f'<w:lvl w:ilvl="{depth}"><w:start w:val="1"/><w:numFmt w:val="{style}"/><w:lvlText w:val="{pattern}"/></w:lvl>'
        for depth, (style, pattern) in enumerate([("decimal", "%1."), ("decimal", "%1.%2"), ("lowerRoman", "(%3)")])
    )
    numbering = f"""<w:abstractNum w:abstractNumId="7">{levels}</w:abstractNum>
        <w:num w:numId="1"><w:abstractNumId w:val="7"/></w:num><w:num w:numId="2"><w:abstractNumId w:val="7"/>
        <w:lvlOverride w:ilvl="0"><w:startOverride w:val="1"/></w:lvlOverride></w:num>"""
    styles = '<w:style w:styleId="Part"><w:pPr><w:numPr><w:numId w:val="1"/></w:numPr></w:pPr></w:style>'
    body = word_paragraph("A", "Part") + clause(run("B"), 1) + word_paragraph("C", "Part")
    body += clause("", 1, mark="<w:del/>") + clause(run("Struck", "<w:strike/>"), 1) + clause(run("D"), 1)
    body += clause(run("E"), 2) + clause(run("F"), 2) + clause(run("G"), 0, number=2)
    [text] = texts(samples.docx(tmp_path / "a.docx", body, numbering=numbering, styles=styles))
    assert text.split("\n\n") == ["1. A", "1.1 B", "2. C", "2.2 D", "(i) E", "(ii) F", "1. G"]


def points(role, *values):
    return f"<{role}>" + "".join(f'<pt idx="{n}"><v>{v}</v></pt>' for n, v in enumerate(values) if v) + f"</{role}>"


CHART = "<title><a:p><a:t>Visitors</a:t></a:p></title>" + "".join(
    f"<ser>{points('tx', name)}{points('cat', 'Spring', 'Summer')}{points('val', *values)}</ser>"
    for name, values in {"Adults": (4100, 9300), "Children": (None, 20)}.items()
)
CHART_TABLE = "Category | Adults | Children\nSpring | 4100 | \nSummer | 9300 | 20"


def test_a_chart_gives_its_values(tmp_path, texts):
    deck = {
        "ppt/presentation.xml": xml("p:deck", '<p:sldId r:id="r0"/>'),
        "ppt/_rels/presentation.xml.rels": rels(("slide", "a.xml")),
        "ppt/a.xml": xml("p:sld", ""),
        "ppt/_rels/a.xml.rels": rels(("chart", "chart.xml")),
        "ppt/chart.xml": xml("chart", CHART),
    }
    assert texts(samples.archive(tmp_path / "a.pptx", deck)) == [CHART_TABLE]
    assert texts(samples.docx(tmp_path / "a.docx", '<w:p><a:chart r:id="r0"/></w:p>', chart=CHART)) == [
        CHART_TABLE,
    ]


def test_an_open_presentation_gives_its_title_pictures_charts_and_formulas(tmp_path, read):
    slide = """<draw:page><draw:frame><draw:image/><desc>Exit</desc></draw:frame>
        <draw:frame><draw:object href="./Formula"/></draw:frame><draw:frame><draw:object href="./Chart"/></draw:frame>
        <draw:frame class="title"><draw:text-box><text:p>Plan</text:p></draw:text-box></draw:frame></draw:page>"""
    row = '<table:table-row><table:table-cell string-value="{}"/><table:table-cell value="{}"/></table:table-row>'
    parts = {
        "content.xml": xml("office:document-content", f"<office:body>{slide}</office:body>"),
        "Formula/content.xml": "<math><msup><mn>10</mn><mn>6</mn></msup><annotation>10^6</annotation></math>",
        "Chart/content.xml": xml("office:chart", f"<table:table>{row.format('Spring', 4100)}</table:table>"),
    }
    assert read(samples.archive(tmp_path / "a.odp", parts)) == [
        ("a > Plan", "[Picture: Exit]\n\n10^6", 1),
        ("a > Plan", "Spring | 4100", 1),
    ]


@pytest.mark.parametrize(
    ("markup", "text"),
    [
        (r"\ansicpg1251 \'e4\'e0 {\fonttbl{\f1\fcharset128 Mincho;}}\f1\'93\'8c\'8b\'9e", "да 東京"),
        (r"\uc1\u8364?5 \u-10179?\u-8694? \{a\}\~b", "€5 😊 {a} b"),
        (r"{\fonttbl{\f3\fcharset2{\*\panose 05}Symbol;}}50 {\f3 m}g", "50 µg"),
        (r"{\deleted 30}45\strike  old\strike0  days{\v  secret}{\*\unknown x}{\pict\bin3 }}}}.", "45 days."),
        (r"{\field{\*\fldinst FORMCHECKBOX {\*\formfield{\fftype1\ffres1}}}{\fldrslt }} Tea", "☒ Tea"),
        (r"{\field{\*\fldinst FORMDROPDOWN {\*\formfield{\ffres1{\*\ffl A}{\*\ffl B}}}}{\fldrslt }}", "B"),
        (r"{\mmath{\*\moMath{\mf{\mnum{\mr 3}}{\mden{\mr 4}}}}{\mmathPict x}}", "3/4"),
        (r"\fromhtml1{\*\htmltag <p>10<sup>}\htmlrtf x\htmlrtf0 6{\*\htmltag </sup>}", "10^6"),
    ],
)
def test_rich_text(write, texts, markup, text):
    assert texts(write("a.rtf", "{\\rtf1\\ansi" + markup + "}")) == [text]


def test_rich_text_that_is_cut_short_is_reported(write, texts):
    warnings = []
    assert texts(write("a.rtf", "{\\rtf1 Start {\\b of"), warnings) == ["Start of"]
    assert ["cut short" in warning for warning in warnings] == [True]
