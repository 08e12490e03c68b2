import json

import pytest

from ragserve.errors import UsageError
from ragserve.evaluation.questions import Question, read_questions

TEXTS = ["¿Dónde fue la reunión del año pasado?", "[urgent] Who signed it?"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_plain_lines_read_alike_however_they_were_saved(tmp_path, encoding, newline):
    path = tmp_path / "questions.txt"
    path.write_bytes(newline.join(["", f" {TEXTS[0]} ", "", TEXTS[1]]).encode(encoding))
    assert read_questions(path) == [Question(text) for text in TEXTS]


RECORDS = [{"_id": 7, "text": TEXTS[0], "answers": ["Málaga", 2023]}, {"Question": TEXTS[1], "answer": "Ana"}]


@pytest.mark.parametrize("content", ["\n\n".join(map(json.dumps, RECORDS)), json.dumps(RECORDS, indent=2)])
@pytest.mark.parametrize("name", ["questions.jsonl", "questions.txt"])
def test_json_gives_answers_and_ids(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert read_questions(tmp_path / name) == [
        Question(TEXTS[0], ("Málaga", "2023"), "7"),
        Question(TEXTS[1], ("Ana",)),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n \n", "holds no questions"),
        (b'{"question": "a"}\n\n{"question": \n', "line 3 is not valid JSON"),
        (b'{"question": "a"}\n{"prompt": "b"}', "line 2 has no question"),
        (b'{"question": "a", "answers": {"text": ["b"]}}', "must be a string or a list of strings"),
        (bytes(range(256)) * 4, "not a text file"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, content, message):
    (tmp_path / "questions").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        read_questions(tmp_path / "questions")


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(UsageError, match=r"cannot read .*absent\.txt"):
        read_questions(tmp_path / "absent.txt")
