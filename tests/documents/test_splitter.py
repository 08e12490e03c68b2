import json
import sqlite3
import tomllib
from importlib.metadata import version
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from packaging.requirements import Requirement
from tokenizers import Tokenizer, models, pre_tokenizers

from ragserve.documents.blocks import Heading, Paragraph
from ragserve.documents.cleaning import clean_text
from ragserve.documents.passages import assemble
from ragserve.documents.splitter import Splitter
from ragserve.errors import UsageError

PIECES = ["word ", "Unbelievably", ". ", "\n", "\n\n", "数据库", "。", "😊", "x" * 150, "1,234.5", "   ", "é", "[SEP]"]
prose = st.lists(st.sampled_from(PIECES), max_size=300).map("".join)


def whole(tokenizer):
    copy = Tokenizer.from_str(tokenizer.to_str())
    copy.no_truncation()
    copy.no_padding()
    return copy


@pytest.fixture(scope="module", params=["wordpiece", "bytes"])
def small(request, tokenizer):
    """A splitter of 40 tokens, and a tokenizer to check it with."""
    if request.param == "bytes":
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        tokenizer = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    return Splitter(tokenizer, 40), whole(tokenizer)


def passages_of(title, text, splitter):
    return assemble("", [Heading(title, 0), Paragraph(text)], splitter)


@given(title=prose.map(lambda text: text[:200]), text=prose)
def test_no_passage_exceeds_the_limit_and_no_text_is_lost(small, title, text):
    splitter, counter = small
    passages = list(passages_of(title, text, splitter))
    assert all(len(counter.encode(f"{passage.title}\n{passage.text}")) <= 40 for passage in passages)
    joined = "".join("".join(passage.text for passage in passages).split())
    # A title that had to be shortened follows in full.
    assert joined in ("".join(text.split()), "".join((text + title).split()))


@given(text=prose, size=st.integers(1, 500))
def test_text_that_arrives_in_pieces_is_cut_like_the_whole(small, text, size):
    splitter, _ = small
    pieces = [text[start : start + size] for start in range(0, len(text), size)]
    assert list(splitter.split("t", pieces)) == list(splitter.split("t", [text]))


@pytest.mark.parametrize("filler", ["a" * 3000, "数据" * 1500, "ab/" * 1000, "word " * 600], ids=lambda text: text[:3])
def test_a_fact_after_3000_unbroken_characters_is_within_the_embedders_reach(splitter, tokenizer, filler):
    passages = list(passages_of("Notes", f"{filler} The code is 4417.", splitter))
    assert passages[-1].text.endswith("The code is 4417.")
    assert len(whole(tokenizer).encode(f"Notes\n{passages[-1].text}")) <= 256


def test_cuts_fall_between_paragraphs_or_else_sentences(splitter):
    sentence = "Dr. Lee met J. Smith at 3 p.m. to go over the\nwrapped budget lines for the year."
    paragraph = " ".join([sentence] * 3)
    by_paragraph = [passage.text for passage in passages_of("", "\n\n".join([paragraph] * 9), splitter)]
    assert len(by_paragraph) > 1
    assert {part for text in by_paragraph for part in text.split("\n\n")} == {paragraph}
    by_sentence = [passage.text for passage in passages_of("", " ".join([sentence] * 40), splitter)]
    assert len(by_sentence) > 1
    assert not any(text.replace(sentence, "").strip() for text in by_sentence)


def test_a_renamed_copy_is_cut_in_the_same_places(write, texts):
    text = " ".join(f"item{number}" for number in range(900))
    assert texts(write("a.txt", text)) == texts(write("Copy of the final report (2).txt", text))


def test_the_callers_tokenizer_is_left_as_it_was(tokenizer):
    assert tokenizer.truncation
    Splitter(tokenizer, 64)
    assert tokenizer.truncation


def test_a_useless_limit_is_refused(tokenizer):
    with pytest.raises(UsageError, match="too short"):
        Splitter(tokenizer, 4)


def test_nul_and_lone_surrogates_survive_the_tokenizer_sqlite_and_json(splitter):
    [passage] = passages_of("a\ud800", "be\0fore \udc80 after", splitter)
    assert (passage.title, passage.text) == ("a\ufffd", "before \ufffd after")
    database = sqlite3.connect(":memory:")
    assert database.execute("SELECT length(?)", [passage.text]).fetchone() == (len(passage.text),)
    database.close()
    assert json.loads(json.dumps(passage.text, ensure_ascii=False).encode()) == passage.text


def test_cleaning_unifies_spellings_and_keeps_meaning():
    assert clean_text("ﬁnal an\u0303o co\xadop a\xa0b\r\n\x1b[32mok\x1b[0m ⼈") == "final año coop a b\nok 人"
    assert clean_text("10² می\u200cخواهم，\t") == "10² می\u200cخواهم，\t"


def test_lists_and_code_are_marked_wherever_the_cuts_fall(splitter):
    items = [f"Item number {number} goes here" for number in range(90)]
    blocks = [Paragraph("Bring these."), *(Paragraph(item, end="\n", kind="item") for item in items)]
    blocks += [Paragraph("Then  run:  "), Paragraph("ls | wc\nps | wc", kind="code")]
    passages = list(assemble("notes", blocks, splitter))
    marked = [(kind, passage.text[start:end]) for passage in passages for start, end, kind in passage.blocks]
    assert len(passages) > 1 and marked.pop() == ("code", "ls | wc\nps | wc")
    assert [line for kind, text in marked if kind == "list" for line in text.split("\n")] == items


def test_a_step_is_not_cut_from_its_number(splitter):
    text = "\n".join(f"{number}. Turn the wheel once more, slowly." for number in range(1, 80))
    assert all(passage.text.endswith("slowly.") for passage in passages_of("", text, splitter))


def test_no_release_of_tokenizers_without_encode_is_admitted():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    [versions] = [each.specifier for each in map(Requirement, project["dependencies"]) if each.name == "tokenizers"]
    assert version("tokenizers") in versions and "1.0.0" not in versions
