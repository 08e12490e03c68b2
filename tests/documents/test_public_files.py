import csv
import json

from ragserve.documents.pdf import ocr

REFUSED = {"password.pdf": "locked: "} | ({} if ocr.is_installed() else {"scanned.pdf": "scanned: "})


def test_every_public_document_yields_its_phrase_or_its_cause(public_data, texts, refusal):
    with (public_data / "documents.tsv").open(encoding="utf-8") as file:
        phrases = {row["file"]: row["phrase"] for row in csv.DictReader(file, delimiter="\t")}
    assert phrases.keys() == {path.name for path in (public_data / "documents").iterdir()}
    for name, phrase in phrases.items():
        path = public_data / "documents" / name
        if name in REFUSED:
            assert refusal(path).startswith(REFUSED[name])
        else:
            assert any(phrase in " ".join(text.replace(" | ", " ").split()) for text in texts(path, [])), name


def test_a_hundred_word_record_normally_stays_one_passage(public_data, write, read):
    lines = (public_data / "nq-open" / "corpus.jsonl").read_bytes().splitlines()[::4]
    path, records = write("corpus.jsonl", b"\n".join(lines)), list(map(json.loads, lines))
    passages = read(path)
    assert {(page, title) for title, _, page in passages} == set(enumerate((r["title"] for r in records), start=1))
    assert len(passages) < 1.02 * len(records)
