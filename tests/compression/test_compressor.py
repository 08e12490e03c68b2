import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ragserve.compression import Compressor, kept_text
from ragserve.compression.compressor import PROBES
from ragserve.compression.sentences import split_sentences
from ragserve.documents.passages import guess_blocks
from ragserve.records import Source

FILLER = " ".join(f"Some other matter was {verb} there." for verb in ("raised", "noted", "dropped", "heard", "shelved"))


def count_words(texts):
    return [len(text.split()) for text in texts]


def passages(*texts, title="Handbook"):
    return [
        Source(f"{rank}.md", None, text, 1 - rank / 100, title, blocks=guess_blocks(text))
        for rank, text in enumerate(texts)
    ]


class Scorer:
    """Is convinced by sentences that hold `wanted`."""

    def __init__(self, wanted="nothing holds this"):
        self.wanted = wanted

    def __call__(self, pairs):
        return [10.0 if self.wanted in text or (question, text) in PROBES else -10.0 for question, text in pairs]


def shown(sources):
    return [kept_text(source) for source in sources]


def test_the_scorer_finds_an_answer_that_shares_no_word_with_the_question():
    sources = passages(FILLER, FILLER, f"{FILLER} Parents get sixteen weeks off.")
    compressor = Compressor(Scorer("sixteen"), count_words)
    assert shown(compressor.keep_share("maternity leave?", sources, 0.08)) == ["Parents get sixteen weeks off."]
    assert compressor.judge("maternity leave?", sources, score=False)[0].rank == 0


@pytest.mark.parametrize(
    ("question", "filler", "answer"),
    [
        ("How long is parental leave?", FILLER + " ", "Parental leave is sixteen weeks long."),
        ("Wie lange dauert die Elternzeit?", "Man sprach über vieles. " * 4, "Die Elternzeit dauert sechzehn Wochen."),
        ("育儿假有多长？", "会议讨论了别的事情。" * 4, "育儿假有十六周。"),
    ],
)
def test_where_the_scorer_cannot_read_the_question_still_leads_in_any_language(question, filler, answer):
    kept = Compressor(lambda pairs: [], count_words).keep_share(question, passages(filler + answer, filler), 0.01)
    assert shown(kept) == [answer]


def test_relevance_is_on_one_scale_whatever_the_scorer():
    shifted = Compressor(lambda pairs: [logit / 7 + 3 for logit in Scorer("yes")(pairs)], count_words)
    assert shifted.relevance("q", ["yes", "no"]) == pytest.approx([1, 0])


@pytest.mark.parametrize("scorer", [Scorer("0042"), lambda pairs: []])
def test_a_row_comes_with_its_header(scorer):
    rows = [f"INV-2024-{n:04} | {n}.50 | Paid. Filed." for n in range(30, 50)]
    sources = passages("\n".join(["Invoice | Total | State", *rows]))
    kept = Compressor(scorer, count_words).keep_share("Total of INV-2024-0042?", sources, 0.1)
    assert shown(kept) == ["Invoice | Total | State\nINV-2024-0042 | 42.50 | Paid. Filed."]


def test_neighbouring_sentences_become_one_range():
    sources = passages(f"Leave is paid.  Leave is long. {FILLER}")
    [kept] = Compressor(Scorer("Leave"), count_words).keep_share("leave", sources, 0.2)
    assert kept.kept == ((0, len("Leave is paid.  Leave is long.")),)


@pytest.mark.parametrize("sources", [[], passages("", " \n")])
def test_nothing_to_keep_gives_no_sources(sources):
    assert Compressor(Scorer(), count_words).keep_share("q", sources, 0.5) == []


TEXTS = st.lists(st.sampled_from(["Leave", "is", "long.", "Paid?", "16", "\n", "|", "假。"]), min_size=1, max_size=40)


@given(st.lists(st.tuples(TEXTS.map(" ".join), st.floats(-2, 2)), max_size=5), st.floats(0.01, 0.99), st.booleans())
def test_whole_sentences_are_kept_in_order_within_the_budget(retrieved, keep, score):
    sources = [Source(str(rank), None, text, value, "A title") for rank, (text, value) in enumerate(retrieved)]
    kept = Compressor(Scorer("16") if score else lambda pairs: [], count_words).keep_share(
        "is leave paid", sources, keep
    )

    assert [s.source for s in kept] == sorted({s.source for s in kept})
    assert bool(kept) == any(source.text.strip() for source in sources)
    sentences = 0
    for source in kept:
        edges = [edge for span in source.kept for edge in span]
        assert edges == sorted(set(edges))
        pieces = split_sentences(source.text)
        assert set(edges) <= {edge for s in pieces for edge in (*s.span, *(s.header or ()))}
        sentences += sum(start <= s.span[0] < end for s in pieces for start, end in source.kept)
    # Cutting "假。Leave" adds a word, so both sides are counted by the piece.
    used = sum(words_by_piece(source, source.kept) for source in kept)
    assert used <= keep * sum(words_by_piece(s, [(0, len(s.text))]) for s in sources) or sentences == 1


def words_by_piece(source, ranges):
    spans = {span for s in split_sentences(source.text) for span in (s.span, s.header) if span}
    inside = [source.text[a:b] for a, b in spans if any(start <= a < end for start, end in ranges)]
    return sum(count_words([source.title, *inside]))


def test_importing_the_package_does_not_import_torch():
    check = "import sys, ragserve.compression; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0
