"""When a file is read, with which options, and what the index keeps of that."""

import os
from pathlib import Path

import pytest

from ragserve.documents import reading
from ragserve.documents.limits import UnreadableError
from ragserve.documents.pdf import ocr
from ragserve.index import partitions
from ragserve.ingest import Editor, file_reader, survey
from ragserve.memory.keeper import RamKeeper
from ragserve.memory.shares import shares_for
from ragserve.records import Task
from ragserve.units import MIB

MAIL = """From: Ann <ann@example.org>\nDate: {date}\nSubject: Boiler\nContent-Type: multipart/mixed; boundary=b\n
--b\n\nIt is fixed.\n--b\nContent-Disposition: attachment; filename=bill.csv\n\nPart,Price\nValve,40\n--b--\n"""


def test_a_run_reads_and_hashes_only_what_has_changed(library, read, monkeypatch):
    paths = library.fill("notes", 20)
    library.ingest()
    version, opened = library.index.index.version(), []
    monkeypatch.setattr(survey, "digest_of", lambda path: opened.append(path.name) or b"")
    monkeypatch.setattr(partitions.Partition, "read", lambda each, _: opened.append(each.checksum))
    read.clear()
    assert (library.ingest().unchanged, read, opened, library.index.index.version()) == (20, [], [], version)
    paths[3].write_text("Note X of notes.")
    assert (library.ingest().updated, read, opened) == (1, ["3.txt"], ["3.txt", None])


def test_a_newer_reader_reads_again_and_embeds_only_the_passages_that_differ(library, read, monkeypatch):
    paragraphs = library.paragraphs(4)
    library.write("long.txt", *paragraphs)
    library.write("short.txt", "As before.")
    library.ingest()
    older = file_reader.read_passages

    def better(*arguments):
        return (type(p)(p.text.replace(paragraphs[2], "Better."), p.title, p.page) for p in older(*arguments))

    monkeypatch.setattr(file_reader, "read_passages", better)
    monkeypatch.setattr(reading, "READER_VERSION", reading.READER_VERSION + 1)
    report = library.ingest()
    assert (report.updated, report.unchanged, library.embedded) == (1, 1, ["long\nBetter."])
    read.clear()
    assert (library.ingest().unchanged, read) == (2, [])


def test_gaining_ocr_is_a_reason_to_read_again_and_losing_it_is_not(library, read, monkeypatch):
    library.write("README", "Text.")
    counts = []
    for is_installed in (False, True, False, True):
        monkeypatch.setattr(ocr, "is_installed", lambda is_installed=is_installed: is_installed)
        library.ingest()
        counts.append(len(read))
    assert counts == [1, 2, 2, 2]


def test_a_refused_file_is_not_read_again_until_it_or_its_reader_changes(library, read, monkeypatch):
    path = library.write("a.docx", "Not an archive.")
    [first], [second] = (library.ingest().skipped for _ in range(2))
    assert (first, first.is_new, second.is_new, len(read)) == (second, True, False, 1)
    assert library.index.info().skipped == (first,)
    monkeypatch.setattr(reading, "READER_VERSION", reading.READER_VERSION + 1)
    assert library.ingest().skipped[0].is_new
    path.write_text("Still not an archive.")
    assert library.ingest().skipped[0].is_new and len(read) == 3
    path.unlink()
    assert library.ingest().skipped == library.index.info().skipped == ()


@pytest.mark.parametrize(
    ("reason", "readers_mib"),
    [("internal error: it broke", 128), ("unreadable: I/O error", 128), ("too large: it", 512)],
)
def test_a_refusal_that_is_not_the_files_fault_is_tried_again(library, monkeypatch, reason, readers_mib):
    def ingest(readers_mib):
        ram = RamKeeper(shares_for() | {"readers": readers_mib * MIB})
        return Editor(library.index.index, ram).ingest([library.docs])

    def refuse(*_):
        raise UnreadableError(*reason.split(": "))
        yield

    library.write("a.txt", "Sound.")
    with monkeypatch.context() as patch:
        patch.setattr(file_reader, "read_passages", refuse)
        assert ingest(128).skipped[0].reason == reason
    assert ingest(readers_mib).added == 1


def test_a_file_that_is_put_back_as_it_was_is_no_longer_refused(library):
    path = library.write("a.txt", "Text.")
    library.ingest()
    path.write_bytes(bytes(range(256)) * 8)
    assert [len(library.ingest().skipped) for _ in range(2)] == [1, 1]
    path.write_text("Text.")
    assert (library.ingest().unchanged, library.index.info().skipped) == (1, ())


def test_a_stated_encoding_is_remembered_until_another_is_given(library):
    (library.docs / "price.txt").write_bytes("да".encode("koi8-r"))
    library.ingest(encoding="cp1251")
    assert library.ingest(encoding="koi8-r").updated == 1
    (library.docs / "sub").mkdir()
    (library.docs / "sub/more.txt").write_bytes("нет".encode("koi8-r"))
    assert (library.ingest(library.docs / "sub").warnings, library.refresh().unchanged) == ((), 2)
    assert sorted(library.texts("x", mode="dense")) == ["да", "нет"]
    assert "guessed" in library.refresh(encoding="auto").warnings[0]


@pytest.mark.parametrize(("date", "shown"), [("Tue, 4 May 2021 09:30:00 +0100", "2021-05-04"), ("soon", "2001-09-09")])
def test_a_message_has_its_own_date_and_its_attachment_is_a_section_of_it(library, date, shown):
    path = library.write("mail.eml", MAIL.format(date=date))
    os.utime(path, (1e9, 1e9))
    library.ingest()
    [source] = library.search("valve", mode="keyword")
    assert (source.source, source.title, source.date) == (str(path), "Boiler > bill.csv", shown)


def test_progress_names_each_file_with_its_number_and_ends_a_readers_own_task(library, monkeypatch):
    def with_ocr(path, splitter, warn, options, describe):
        options.progress(f"OCR of {path.name}", 1, 3)
        return plain(path, splitter, warn, options, describe)

    plain, calls = file_reader.read_passages, []
    monkeypatch.setattr(file_reader, "read_passages", with_ocr)
    library.fill(Path(), 2)
    library.write("photo.raw", "No reader takes this.")
    library.index.ingest([library.docs], progress=lambda *call: calls.append(call))
    details = dict.fromkeys(task.detail for task, _, _ in calls if isinstance(task, Task))
    assert list(details) == ["1 of 2, 0.txt", "2 of 2, 1.txt"]
    assert [call[1:] for call in calls if call[0] == "OCR of 0.txt"] == [(1, 3), (3, 3)]
