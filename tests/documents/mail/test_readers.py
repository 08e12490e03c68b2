import io
import mailbox
import random
import re
import sys
from email.message import EmailMessage

import pytest
from compressed_rtf import compress

from harness import samples
from harness.samples import outlook
from ragserve.documents.blocks import ReadOptions, SourceFile
from ragserve.documents.mail import read_outlook
from ragserve.documents.reading import read_blocks
from ragserve.units import MIB

ENVELOPE = "From: Zoé <zoe@example.org>\nTo: office@example.org\nDate: 2025-06-02 09:30+00:00\nSubject: Café order"


def message(body="The desks arrive.", subject="Café order", **options):
    mail = EmailMessage()
    mail["From"], mail["To"], mail["Subject"] = "Zoé <zoe@example.org>", "office@example.org", subject
    mail["Date"] = "Mon, 02 Jun 2025 09:30:00 +0000"
    mail.set_content(body, **options)
    return mail


def attach(mail, name, content):
    mail.add_attachment(content, maintype="application", subtype="octet-stream", filename=name)
    return mail


@pytest.mark.parametrize(
    ("body", "charset", "transfer"),
    [("Größe: 5 €", "utf-8", "base64"), ("Größe", "iso-8859-1", "quoted-printable"), ("会議", "iso-2022-jp", "7bit")],
)
@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
def test_a_message_reads_the_same_however_it_was_sent(write, read, body, charset, transfer, line_end):
    path = write("a.eml", bytes(message(body, charset=charset, cte=transfer)).replace(b"\n", line_end))
    assert read(path) == [("Café order", f"{ENVELOPE}\n\n{body}", None)]


def test_raw_headers_flowed_lines_and_loose_labels_are_read(write, texts):
    head = "Subject: Café\nContent-Type: text/plain; charset=iso-8859-1; format=flowed\n\n".encode()
    assert texts(write("a.eml", head + b"It costs \n5 \x80.\n")) == ["Subject: Café\n\nIt costs 5 €."]


def test_the_richest_form_of_a_body_is_read_once_and_its_logos_are_not(write, texts):
    mail = message("3045 days")
    mail.add_alternative("<title>x</title><p><s>30</s>45 days<img src='cid:logo'>", subtype="html")
    mail.get_payload()[1].add_related(b"logo", maintype="image", subtype="png", cid="<logo>")
    assert texts(write("a.eml", bytes(mail))) == [f"{ENVELOPE}\n\n45 days"]


def test_attachments_are_read_under_their_names_and_a_bad_one_costs_only_itself(tmp_path, write, read):
    mail = attach(message(), "März.pdf", samples.pdf(tmp_path / "a.pdf", [samples.pdf_text("Invoice.")]).read_bytes())
    attach(attach(mail, "broken.docx", b"junk"), "large.zip", random.Random(0).randbytes(300_000))
    mail.add_attachment("Town,Fee\nŁódź,5\n", subtype="csv", charset="iso-8859-2", filename="fees.csv")
    mail.add_attachment(attach(message("Inner.", "Earlier"), "note.txt", b"Deep."))
    warnings = []
    passages = [(title, text.rpartition("\n\n")[2]) for title, text, _ in read(write("a.eml", bytes(mail)), warnings)]
    assert [passage for passage in passages if passage[0] != "Café order"] == [
        ("Café order > März.pdf", "Invoice."),
        ("Café order > fees.csv", "Town | Fee\nŁódź | 5"),
        ("Café order > attachment.eml > Earlier", "Inner."),
        ("Café order > attachment.eml > Earlier > note.txt", "Deep."),
    ]
    assert [warning.split(": ")[:2] for warning in warnings] == [
        ["attachment broken.docx", "corrupt"],
        ["attachment large.zip", "unknown type"],
    ]


def test_a_message_gives_its_metadata(write):
    found = {}
    list(read_blocks(write("a.eml", bytes(message())), pytest.fail, describe=found.update))
    assert found.pop("title") == "Café order"
    assert found == {name.lower(): value for name, value in (line.split(": ") for line in ENVELOPE.split("\n"))}


def test_messages_within_messages_end_at_the_limit(write, texts):
    mail, warnings = message("Core."), []
    for _ in range(12):
        mail = attach(message(), "inner.eml", bytes(mail))
    assert "Core." not in "".join(texts(write("a.eml", bytes(mail)), warnings))
    assert ["too deep" in warning for warning in warnings] == [True]


def test_a_message_that_is_cut_short_is_reported(write, texts):
    warnings = []
    assert texts(write("a.eml", bytes(attach(message(), "a.txt", b"words " * 99))[:-200]), warnings)
    assert any("cut short" in warning for warning in warnings)


@pytest.mark.parametrize("name", ["a.mbox", "Inbox"])
def test_each_message_of_a_mailbox_is_a_page(tmp_path, read, name):
    box = mailbox.mbox(tmp_path / name)
    for mail in (
        message("From now on, no.", "A"),
        message("-----BEGIN PGP MESSAGE-----"),
        attach(message("Two.", "B"), "n.txt", b"Note."),
    ):
        box.add(io.BytesIO(bytes(mail)))
    box.close()
    with (tmp_path / name).open("ab") as file:
        file.write(b"From - Mon Jun  2 09:30:00 2025\r\nSubject: C\r\n\r\nFrom 9:00 until 2026 we\r\nare: closed\r\n")
    warnings = []
    assert [(title, text.rpartition("\n\n")[2], page) for title, text, page in read(tmp_path / name, warnings)] == [
        ("A", "From now on, no.", 1),
        ("Café order", ENVELOPE, 2),
        ("B", "Two.", 3),
        ("B > n.txt", "Note.", 3),
        ("C", "From 9:00 until 2026 we\nare: closed", 4),
    ]
    assert [warning.startswith("message 2: locked") for warning in warnings] == [True]


@pytest.mark.parametrize(
    "body",
    [
        {0x1000: "Größe: 45"},
        {0x1000: "3045", 0x1013: "Größe: <s>30</s>45".encode("cp1252"), 0x3FDE: 1252},
        {0x1000: "3045", 0x1009: compress(rb"{\rtf1 Gr\'f6\'dfe: {\strike 30}45}")},
    ],
    ids=["plain", "html", "rtf"],
)
def test_an_outlook_message(tmp_path, read, body):
    sent = (1_748_856_600 + 11_644_473_600) * 10**7
    inner = outlook(
        {0x1A: "IPM.Note", 0x37: "Earlier", 0x1000: "Inner."},
        24,
        attach=outlook({0x3707: "n.txt", 0x3701: b"Deep."}, 8),
    )
    tree = outlook(
        {0x37: "Café order", 0xC1A: "Zoé", 0xC1F: "/O=EXCHANGE", 0x5D01: "zoe@example.org", 0x39: sent, **body},
        recip=outlook({0x3003: "office@example.org", 0xC15: 1}, 8),
        attach=outlook({0x3701: inner}, 8),
    )
    first, *others = read(samples.compound(tmp_path / "a.msg", tree))
    assert first == ("Café order", f"{ENVELOPE}\n\nGröße: 45", None)
    assert [text for _, text, _ in others] == ["Subject: Earlier\n\nInner.", "Deep."]


@pytest.mark.parametrize("encoding", ["base64", "quoted-printable", "8bit", "odd lines", "inner message"])
def test_a_long_attachment_arrives_whole(write, in_this_process, encoding):
    text = "".join(f"Zeile {n} = größer{' ' * (n % 2)}\n" + "-- \n" * (n % 10_000 == 0) for n in range(15_000))
    mail = message()
    mail.add_attachment(text, filename="a.txt", cte=encoding if encoding in ("quoted-printable", "8bit") else "base64")
    if encoding == "odd lines":
        part = mail.get_payload()[-1]
        part.set_payload(re.sub("(.{75})", "\\1\n", "".join(part.get_payload().split())))
    if encoding == "inner message":
        inner, mail = mail, message()
        mail.add_attachment(inner)
    found = "".join(block.text for block in read_blocks(write("a.eml", bytes(mail)), pytest.fail))
    assert found.rstrip().endswith(text.rstrip())


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the memory limit")
def test_a_message_keeps_its_body_beside_an_attachment_larger_than_memory(write):
    mail, warnings = attach(message("The body."), "cells.ipynb", b'{"cells": [' + b"{}," * 1_500_000 + b"{}]}"), []
    blocks = read_blocks(write("a.eml", bytes(mail)), warnings.append, ReadOptions(worker_bytes=32 * MIB))
    assert "The body." in "".join(block.text for block in blocks)
    assert [warning.split(": ")[:2] for warning in warnings] == [["attachment cells.ipynb", "too large"]]


def test_an_outlook_message_keeps_its_body_beside_an_attachment_larger_than_memory(tmp_path):
    tree, warnings = outlook({0x1000: "The body."}, attach=outlook({0x3707: "n.txt", 0x3701: bytes(4000)}, 8)), []
    with samples.compound(tmp_path / "a.msg", tree).open("rb") as file:
        parts = list(read_outlook(SourceFile(file, "a.msg", warnings.append, ReadOptions(worker_bytes=8000))))
    assert parts[-1].text == "The body."
    assert [warning.split(": ")[:2] for warning in warnings] == [["attachment n.txt", "too large"]]


@pytest.mark.parametrize("kind", ["text/plain", "application/octet-stream"])
def test_a_file_among_the_forms_of_a_body_is_an_attachment(write, texts, kind):
    mail, file = message(), EmailMessage()
    mail.add_alternative("<p>The desks arrive.", subtype="html")
    file.set_content(b"Twelve desks.", *kind.split("/"), filename="order.txt")
    mail.attach(file)
    assert texts(write("a.eml", bytes(mail))) == [f"{ENVELOPE}\n\nThe desks arrive.", "Twelve desks."]
