import base64
import hashlib
import json
import random
import textwrap

import pytest

from ragserve.documents.reading import read_blocks

RECORDS = [
    {"_id": "a", "title": "Málaga", "text": "El año pasado.", "metadata": {}},
    {"_id": "b", "title": "", "text": "No title."},
    {},
    {"name": "Zoé", "pay": 1.5, "tags": ["x", "y"], "boss": None, "home": {"city": "Nîmes", "owned": True}},
]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]
RECORD_PASSAGES = [
    ("Málaga", "El año pasado.", 1),
    ("", "No title.", 2),
    ("a", "name: Zoé\npay: 1.5\ntags: x, y\nhome.city: Nîmes\nhome.owned: true", 4),
]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
@pytest.mark.parametrize(
    "content",
    [
        "\n".join(LINES),
        "\r\n\r\n".join(LINES).encode("utf-16"),
        json.dumps(RECORDS, indent=2),
        "\n".join(json.dumps(record, indent=2) for record in RECORDS),
        "// Exported today\n" + "\n".join(line.replace(', "', ', /* a\nb */ "', 1) + " // c" for line in LINES),
    ],
    ids=["lines", "utf-16", "array", "indented", "comments"],
)
def test_records_read_the_same_however_they_are_saved(write, read, name, content):
    assert read(write(name, content)) == RECORD_PASSAGES


def test_a_bad_line_is_reported_and_costs_no_other_record(write, read):
    warnings = []
    passages = read(write("a.jsonl", f'{LINES[0]}\n{{"text": "cut sho\n{LINES[1]}\n'), warnings)
    assert passages == [RECORD_PASSAGES[0], ("a", '{"text": "cut sho', 2), ("", "No title.", 3)]
    assert ["line 2" in warning for warning in warnings] == [True]


@pytest.mark.parametrize(
    "content",
    ["{'a': 1}", '[{"a": 1},', '{"a": NaN}', '{"a": [1, 2,]}', '```json\n{"a": 1}\n```'],
)
def test_invalid_json_is_read_and_reported(write, texts, content):
    warnings = []
    assert texts(write("a.json", content), warnings) == [content]
    assert ["not valid JSON" in warning for warning in warnings] == [True]


def test_json_larger_than_the_window_reads_like_json_within_it(write, read, monkeypatch):
    people = [{"name": f"p{n}", "age": n * 1000, "ok": n % 2 == 0, "bio": "é😊" * (n % 9)} for n in range(300)]
    nested = write("a.json", json.dumps({"team": {"people": people}, "last": "word"}))
    long_text = write("b.jsonl", json.dumps({"title": "Book", "text": "Long words. " * 300}))
    expected = read(nested), read(long_text)
    monkeypatch.setattr("ragserve.documents.text.json.HELD_CHARS", 300)
    monkeypatch.setattr("ragserve.documents.text.plain.CHUNK", 37)
    assert (read(nested), read(long_text)) == expected


def test_markdown_passages_follow_headings(write, read):
    source = """---
title: "Handbook"
owner: HR
---
# Leave #
Ask first.

Parental
--------
```sh
# not a heading
```
## Empty
# C#
| A | B |
|:--|--:|
| x \\| y | 2 |

After.
"""
    assert read(write("a.md", source)) == [
        ("Handbook", "owner: HR", None),
        ("Handbook > Leave", "Ask first.", None),
        ("Handbook > Leave > Parental", "```sh\n# not a heading\n```", None),
        ("Handbook > Leave", "Empty", None),
        ("Handbook > C#", "A | B\nx \\| y | 2", None),
        ("Handbook > C#", "After.", None),
    ]


@pytest.mark.parametrize("size", [10, 50_000])
def test_a_picture_inside_markdown_is_not_text(write, texts, size):
    source = f"See ![Map](data:image/png;base64,{'iVB/' * size}==) first.\nThen go."
    assert texts(write("a.md", source)) == ["See [Picture: Map] first.\nThen go."]


def test_a_long_heading_path_keeps_its_ends_and_loses_no_heading(write, read):
    middle = " ".join(["middle"] * 90)
    assert read(write("a.md", f"# {middle}\n## Inner\nBody")) == [("a > Inner", "Body", None), ("a", middle, None)]


@pytest.mark.parametrize("name", ["main.py", "Makefile", "server.log.1"])
def test_source_code_keeps_its_indentation(write, texts, name):
    assert texts(write(name, "# one\nif a:\n\tb()\n")) == ["# one\nif a:\n\tb()"]


def test_html_gives_what_a_reader_sees(write, read):
    page = """<title>Guide</title><style>p {}</style><nav>Menu</nav><script>if (a<b) "</p>"</script>
        <h1>Ducks <div>&amp; geese</div></h1><p>One <b> bold</b>ly
        said<br> two<!-- no --><p hidden>no<p style="display: none">no</p><pre>a\n  b</pre><ul><li>x<li>y</ul>"""
    assert read(write("a.html", page)) == [
        ("Guide > Ducks & geese", "One boldly said\ntwo\n\na\n  b\n\n- x\n\n- y", None)
    ]


def test_html_cells_stay_under_their_columns(write, texts):
    table = "<table><tr><th>A<th>B<th>C<tr><td rowspan=2>x<td colspan=2>wide<tr><td>1<td><p>2<p>3</table>"
    assert texts(write("a.html", table * 2)) == ["A | B | C\nx | wide | wide\nx | 1 | 2 3"] * 2


def test_a_table_that_lays_out_a_page_is_running_text(write, texts):
    page = "<table><tr><td>Side<td>Intro.<table><tr><td>A<td>B<tr><td>1<td>2</table>End</table>"
    assert texts(write("a.html", page)) == ["Side\n\nIntro.", "A | B\n1 | 2", "End"]


def test_a_very_long_html_paragraph_loses_nothing(write, texts):
    words = [f"w{n}" for n in range(20_000)]
    assert " ".join(texts(write("a.html", f"<p>{' '.join(words)}<p>next"))).split() == [*words, "next"]


def test_json_numbers_keep_their_digits(write, texts):
    content = '{"price": 1.50, "id": 123456789012345678901234, "url": "http://a.example/#b"}'
    assert texts(write("a.json", content)) == ["price: 1.50\nid: 123456789012345678901234\nurl: http://a.example/#b"]


def test_markdown_comments_are_hidden_and_what_only_looks_like_markup_is_kept(write, read):
    kept = "Use List<T> and <name> in \\\\server\\share; 2*3*4 is __init__ & `<b>`."
    assert read(write("a.md", f"<!--\n# x\n-->\n{kept}\n\n%%\n## Data\nsecret\n%%\n\nEnd ^a1b2c3d4")) == [
        ("a", f"{kept}\n\nEnd", None)
    ]


def test_long_markdown_keeps_its_code_tables_and_links_across_windows(write, read, monkeypatch):
    monkeypatch.setattr("ragserve.documents.text.plain.CHUNK", 500)
    monkeypatch.setattr("ragserve.documents.text.markdown.WINDOW_CHARS", 1000)
    code, rows = ("".join(form.format(n) for n in range(400)) for form in ("# step {}\n", "|r|{}|\n"))
    source = f"[Form][f]\n\n```\n{code}```\n\n|A|B|\n|-|-|\n{rows}\n[f]: https://example.org/f"
    passages = read(write("a.md", source))
    lines = [line for _, text, _ in passages for line in text.split("\n")]
    assert {title for title, _, _ in passages} == {"a"}
    assert {*code.splitlines(), *(f"r | {n}" for n in range(400)), "[f]: https://example.org/f"} <= set(lines)


def test_paragraphs_say_whether_they_are_items_or_code(write):
    for path in write("a.md", "Do:\n\n1. One\n\n```\nls\n```"), write("a.html", "<p>Do:<ol><li>One</ol><pre>ls</pre>"):
        assert [block.kind for block in read_blocks(path, pytest.fail) if block.text] == ["prose", "item", "code"]


BLOB = base64.b64encode(random.Random(0).randbytes(3001)).decode()


@pytest.mark.parametrize("data", [BLOB, "\n".join(textwrap.wrap(BLOB, 64)), BLOB.encode().hex()], ids=range(3))
@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("a.txt", "Before:\n{}\nAfter."),
        ("a.md", "Before:\n```data\n{}\n```\nAfter."),
        ("a.xml", "<a><b>Before:</b><c>{}</c><d>After.</d></a>"),
        ("a.csv", 'Before:,"{}",After.'),
        ("a.eml", "To: b\n\nBefore:\n{}\nAfter."),
    ],
)
def test_encoded_data_is_not_indexed(write, texts, name, form, data):
    [text] = texts(write(name, form.format(data)))
    assert "Before:" in text and "After." in text and len(text) < 50


def test_keys_hashes_and_long_paths_are_not_taken_for_encoded_data(write, texts):
    lines = [BLOB[:88], *(hashlib.sha256(bytes([n])).hexdigest() for n in range(5)), "src/main/Report/" * 15]
    assert "\n".join(texts(write("a.txt", " .\n".join(lines)))).replace(" .", "").split() == lines


def test_xml_is_read_as_the_text_that_it_holds(write, texts):
    source = """<?xml version="1.0"?><!DOCTYPE news SYSTEM "news.dtd"><news>
        <item><title>Caf&#233;&nbsp;news</title>
        <body>&lt;p&gt;At B&amp;amp;M on &lt;b&gt;4 May&lt;/b&gt;.&lt;/p&gt;</body></item>
        <item><price currency="EUR">5</price>
        <p>It holds 10<sup>3</sup> <b>big</b> <del>red </del>cups.</p></item></news>"""
    assert texts(write("a.xml", source)) == [
        "title: Café news\nbody: At B&M on 4 May.\n\nprice (currency: EUR): 5\np: It holds 10^3 big cups."
    ]


def test_a_notebook_gives_its_text_code_and_output(write, read):
    table = "<table><tr><th>Crop<th>Tons<tr><td>Rye<td>4</table>"
    outputs = [
        {"output_type": "stream", "text": ["one\n", "two\n"]},
        {"data": {"image/png": BLOB, "text/plain": "<Figure size 640x480>"}},
        {"ename": "KeyError", "evalue": "'oats'", "traceback": ["\x1b[31m"]},
        {"data": {"text/html": table, "text/plain": "Crop Tons"}},
    ]
    cells = [
        {"cell_type": "markdown", "source": ["# Yield\n", "It rose."]},
        {"cell_type": "code", "source": "# sum\nif a:\n    b()", "outputs": outputs},
    ]
    assert read(write("a.ipynb", json.dumps({"cells": cells}))) == [
        ("a > Yield", "It rose.\n\n# sum\nif a:\n    b()\n\none\ntwo\n\nKeyError: 'oats'", None),
        ("a > Yield", "Crop | Tons\nRye | 4", None),
    ]


@pytest.mark.parametrize(
    ("page", "expected"),
    [
        ("<span style='font-family:Symbol'>·<span style='font:7.0pt \"Times\"'>&nbsp;</span></span>Pay", "• Pay"),
        ("<font face=Symbol>·&nbsp;</font>Pay", "• Pay"),
        ("<li style='font-family:Symbol'><span style='font:11pt Calibri'>Pay</span>", "- Pay"),
        ("<div style='font-size:0'><div style='font:400 14px/20px Arial'>Pay</div></div>", "Pay"),
    ],
)
def test_outlooks_bullets_and_the_font_shorthand(write, texts, page, expected):
    assert texts(write("a.html", page)) == [expected]
