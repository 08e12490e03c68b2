"""Files that cannot be read are refused with their cause, and files of any size are read in bounded memory."""

import json
import os
import random
import sys
import tracemalloc
import zipfile
from contextlib import nullcontext

import pytest

from harness import samples
from harness.samples import word_paragraph
from ragserve.documents import limits, reading
from ragserve.documents.blocks import ReadOptions
from ragserve.documents.limits import UnreadableError
from ragserve.documents.markup.archive import OLE_SIGNATURE
from ragserve.documents.reading import read_blocks
from ragserve.units import MIB

NOISE = random.Random(0).randbytes(4000)
PIECE = "x" * (limits.MAX_PIECE_CHARS + MIB)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.zip", NOISE, "unknown type"),
        *((f"a.{suffix}", NOISE, "corrupt") for suffix in ("eml", "mbox", "msg", "rtf", "odp", "doc", "ppt")),
        *((f"a.{suffix}", OLE_SIGNATURE + NOISE, "corrupt") for suffix in ("msg", "doc", "ppt")),
        ("a.xml", "<a><b></a>", "corrupt"),
        ("a.xml", '<!DOCTYPE a [<!ENTITY e "x">]><a>&e;</a>', "corrupt"),
        ("a.ipynb", '{"cells": [', "corrupt"),
        ("a.ipynb", '{"cells": [1]}', "corrupt"),
        ("a.eml", "Subject: x\nContent-Type: application/pkcs7-mime\n\nMIAG", "locked"),
        ("a.eml", "Subject: x\n\n-----BEGIN PGP MESSAGE-----\nhQEM", "locked"),
        ("a.eml", "".join(f"Content-Type: multipart/mixed; boundary={n}\n\n--{n}\n" for n in range(2000)), "too deep"),
        ("a.xml", "<a>" * 300, "too deep"),
        ("a.rtf", "{\\rtf1" + "{" * 300, "too deep"),
        ("a.ipynb", "[" * 100_000, "too deep"),
        ("a.md", ">" * 1000 + " deep", "too deep"),
        ("a.xml", f'<a b="{PIECE}"/>', "too large"),
        ("a.txt", NOISE, "unknown type"),
        ("program", NOISE, "unknown type"),
        ("a.docx", OLE_SIGNATURE + NOISE, "unknown type"),
        ("a.xls", '<?xml version="1.0"?><Workbook/>', "unknown type"),
        ("a.xlsx", OLE_SIGNATURE + "EncryptedPackage".encode("utf-16-le"), "locked"),
        ("a.pdf", b"%PDF-1.4" + NOISE, "corrupt"),
        ("a.docx", NOISE, "corrupt"),
        ("a.xls", OLE_SIGNATURE + NOISE, "corrupt"),
        ("a.pdf", "", "empty"),
        ("a.txt", " \n\n", "empty"),
        ("a.html", "<script>x</script>", "empty"),
        ("a.json", '{"a":' * 300 + "1" + "}" * 300, "too deep"),
        ("a.json", "[" * 100_000, "too deep"),
        ("a.html", "<div>" * 3000, "too deep"),
        ("a.csv", f'a,b\n1,"{PIECE}', "too large"),
        ("a.csv", "a," * 20_000, "too large"),
    ],
    ids=lambda value: value if len(value) < 15 and isinstance(value, str) else "",
)
def test_the_cause_comes_first(write, refusal, in_this_process, name, content, cause):
    assert refusal(write(name, content)).startswith(f"{cause}: ")


def test_locked_files(tmp_path, refusal, in_this_process):
    paths = [
        samples.pdf(tmp_path / "a.pdf", [samples.pdf_text("Secret")], password=True),
        samples.xls(tmp_path / "a.xls", [["Secret"]], encrypted=True),
        samples.opendocument(tmp_path / "a.odt", "text", "", manifest="<encryption-data/>"),
        samples.epub(tmp_path / "a.epub", {"a.xhtml": "Secret"}, encrypted="a.xhtml"),
        samples.opendocument(tmp_path / "a.odp", "presentation", "", manifest="<encryption-data/>"),
        samples.compound(tmp_path / "a.doc", {"WordDocument": bytes(11) + b"\1"}),
        samples.compound(tmp_path / "a.ppt", {"PowerPoint Document": b"x", "EncryptedSummary": b"x"}),
        samples.compound(tmp_path / "a.msg", samples.outlook({0x1A: "IPM.Note.SMIME"})),
    ]
    assert [refusal(path).partition(":")[0] for path in paths] == ["locked"] * 8


def test_a_file_that_vanished_is_missing(tmp_path, refusal):
    assert refusal(tmp_path / "gone.txt").startswith("missing: ")


def test_a_file_past_the_size_limit_is_refused(write, refusal, monkeypatch):
    monkeypatch.setattr("ragserve.documents.limits.MAX_FILE_BYTES", 10)
    assert refusal(write("a.txt", "eleven byte")).startswith("too large: the file")


def test_archives_are_held_to_the_limits(tmp_path, refusal):
    path = tmp_path / "a.docx"
    assert refusal(samples.docx(path, " " * 65 * MIB)).startswith("too large: its unpacked content")
    assert refusal(samples.docx(path, f'<w:p a="{PIECE}"/>')).startswith("too large: one XML tag")
    assert refusal(samples.docx(path, "<w:p>" * 300 + "</w:p>" * 300)).startswith("too deep")
    assert refusal(samples.archive(path, {f"{n:060000}": "" for n in range(80)})).startswith("too large: its list")
    assert "suffix may be wrong" in refusal(samples.xlsx(path, {"Sheet": ""}))
    with zipfile.ZipFile(path, "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("word/document.xml", "<a/>")
    assert refusal(path).startswith("corrupt: it is packed")


@pytest.mark.parametrize("definition", ['"inner secret"', 'SYSTEM "{uri}"'])
def test_xml_entities_are_never_resolved(tmp_path, write, texts, refusal, definition):
    doctype = f"<!DOCTYPE a [<!ENTITY e {definition.format(uri=write('s.txt', 'outer secret').as_uri())}>]>"
    document = doctype + samples.xml("w:document", word_paragraph("&e;"))
    assert "entities" in refusal(samples.archive(tmp_path / "a.docx", {"word/document.xml": document}))
    assert texts(write("a.xhtml", f"{doctype}<html><p>See &e;</p></html>"))[-1].endswith("See &e;")


def small_files(folder):
    return [
        samples.docx(folder / "a.docx", word_paragraph("Text")),
        samples.xlsx(folder / "a.xlsx", {"S": samples.sheet_rows([["a", "b"]])}),
        samples.opendocument(folder / "a.odt", "text", "<text:p>Text</text:p>"),
        samples.epub(folder / "a.epub", {"a.xhtml": "Text"}),
    ]


def test_damage_anywhere_gives_passages_or_a_refusal_and_prints_nothing(tmp_path, read, capfd):
    generator, refused = random.Random(0), 0
    for path in small_files(tmp_path):
        sound = path.read_bytes()
        for _ in range(60):
            at = generator.randrange(len(sound))
            path.write_bytes(sound[:at] + generator.choice([b"", generator.randbytes(4) + sound[at + 4 :]]))
            try:
                assert read(path, [])
            except UnreadableError as error:
                assert error.cause != "internal error"
                refused += 1
    assert refused > 120
    assert capfd.readouterr() == ("", "")


def large_file(path, cells):
    """A file of the type that `path` names, with each of `cells` in a paragraph or row of its own."""
    match path.suffix:
        case ".docx":
            return samples.docx(path, "".join(map(word_paragraph, cells)))
        case ".xlsx":
            rows = "".join(f'<row><c t="s"><v>{n}</v></c></row>' for n in range(len(cells)))
            return samples.xlsx(path, {"S": rows}, "".join(f"<si><t>{cell}</t></si>" for cell in cells))
        case ".odt":
            return samples.opendocument(path, "text", f"<text:p>{' '.join(cells)}</text:p>")
        case ".json":
            path.write_text(json.dumps({"items": [{"note": cell} for cell in cells]}))
        case ".rtf":
            path.write_text("{\\rtf1 " + "\\par ".join(cells) + "}")
        case ".xml":
            path.write_text(f"<a><b>{'</b><b>'.join(cells)}</b></a>")
        case ".mbox":
            path.write_text(
                "".join(f"From a@example.org Mon May  5 10:00:00 2025\nTo: b\n\n{cell}\n" for cell in cells)
            )
        case _:
            path.write_text({".txt": " ", ".html": "<td>"}.get(path.suffix, "\n").join(cells))
    return path


@pytest.mark.parametrize(
    "suffix", [".csv", ".docx", ".html", ".json", ".mbox", ".md", ".odt", ".rtf", ".txt", ".xlsx", ".xml"]
)
def test_reading_holds_a_small_part_of_a_large_file(tmp_path, suffix):
    cells = [f"{n} " + "words " * 700 for n in range(750)]
    path = large_file(tmp_path / f"large{suffix}", cells)
    list(read_blocks(large_file(tmp_path / f"small{suffix}", cells[:1]), pytest.fail))  # Imports the reader.
    tracemalloc.start()
    try:
        chars = sum(len(repr(block)) for block in read_blocks(path, pytest.fail))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert chars > 3 * MIB
    assert peak < 2 * MIB


@pytest.mark.parametrize("suffix", [".ipynb", ".xls"])
def test_a_file_that_is_held_whole_has_a_limit_of_its_own(write, refusal, suffix):
    path = write(f"a{suffix}", OLE_SIGNATURE)
    os.truncate(path, limits.MAX_HELD_BYTES + 1)
    assert refusal(path).startswith("too large: the file is over the limit of 64")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the memory limit")
def test_a_file_that_swells_when_parsed_is_stopped_at_the_cap(write, refusal, monkeypatch):
    monkeypatch.setattr("ragserve.documents.limits.MAX_WORKER_BYTES", 64 * MIB)
    assert refusal(write("a.ipynb", '{"cells": [' + "{}," * 2_000_000 + "{}]}")).startswith("too large: reading it")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the memory limit")
def test_a_small_compound_file_whose_sectors_form_a_loop_is_stopped(tmp_path, refusal, monkeypatch):
    monkeypatch.setattr("ragserve.documents.limits.MAX_WORKER_BYTES", 32 * MIB)
    path = samples.compound(tmp_path / "a.xls", {"Workbook": b"x" * 128})
    path.write_bytes(path.read_bytes().replace(b"\1\0\0\0\xfe\xff\xff\xff\xff", b"\1\0\0\0\0\0\0\0\xff"))
    assert refusal(path).startswith("too large: reading it")


def test_a_fault_of_ours_is_logged_and_not_blamed_on_the_file(write, refusal, monkeypatch, caplog):
    monkeypatch.setattr("ragserve.documents.text.plain.pieces", None)
    assert refusal(write("a.txt", "Sound.")).startswith("internal error: TypeError")
    assert "Traceback" in caplog.text


@pytest.mark.parametrize(
    "breakage", [("sys.executable", "/no/such/python"), ("sys.path", [])], ids=["absent", "broken"]
)
def test_a_process_that_cannot_start_is_logged_and_not_blamed_on_the_file(tmp_path, read, refusal, caplog, breakage):
    path = samples.pdf(tmp_path / "a.pdf", [samples.pdf_text("Sound.")])
    assert read(path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(*breakage)
        reason = refusal(path)
    assert reason.startswith("internal error: the reader's process could not start")
    assert "No such file" in caplog.text or "ModuleNotFoundError" in caplog.text


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the memory limit")
def test_a_reader_that_is_not_listed_as_safe_is_capped(write, monkeypatch):
    monkeypatch.delitem(reading.IN_PROCESS_BYTES, "text.plain")
    asked = []
    options = ReadOptions(room=lambda wanted_bytes, _: nullcontext(asked.append(wanted_bytes) or wanted_bytes))
    assert [block.text for block in read_blocks(write("a.txt", "Text."), pytest.fail, options)] == ["Text."]
    assert asked == [64 * MIB]


def test_html_inside_rich_text_is_not_held_in_this_process(write):
    path = write("a.rtf", "{\\rtf1\\fromhtml1 " + ("{\\*\\htmltag <p>}" + "words " * 700) * 750 + "}")
    tracemalloc.start()
    try:
        assert sum(len(block.text) for block in read_blocks(path, pytest.fail)) > 3_000_000
        assert tracemalloc.get_traced_memory()[1] < 2 * MIB
    finally:
        tracemalloc.stop()


def test_small_files_start_no_process(tmp_path, write, read, monkeypatch):
    monkeypatch.setattr("sys.executable", "/no/such/python")
    others = [large_file(tmp_path / f"b.{suffix}", ["Text"]) for suffix in ("csv", "html", "json", "mbox", "md", "rtf")]
    assert all(map(read, small_files(tmp_path) + others))


def test_a_refusal_keeps_its_cause_on_the_way_from_the_child(write):
    with pytest.raises(UnreadableError) as caught:
        list(read_blocks(write("a.xls", OLE_SIGNATURE + NOISE), pytest.fail))
    assert caught.value.cause == "corrupt"
