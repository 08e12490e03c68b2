import numpy as np
import pytest

from ragserve.compression import load_scorer
from ragserve.errors import ModelError
from ragserve.weights.hub import fetch_helper

NAME = "cross-encoder/ms-marco-MiniLM-L6-v2"
MULTILINGUAL = "cross-encoder/mmarco-mMiniLMv2-L12-H384-v1"
QUESTION = "How long is parental leave?"
ANSWER = "New mothers and fathers may take sixteen weeks off."
OTHERS = ["The canteen opens at noon.", "Visitors sign in at the front desk and wear a badge at all times.", "Hi."]


@pytest.fixture(scope="module")
def scorer():
    return load_scorer(NAME)


def test_batched_scores_match_sentence_transformers(scorer):
    from sentence_transformers import CrossEncoder

    pairs = [(QUESTION, text) for text in [*OTHERS, ANSWER, "Parental leave lasts a year. " * 20, *OTHERS * 4]]
    expected = CrossEncoder(str(fetch_helper(NAME)), device="cpu").predict(pairs)
    assert scorer(pairs) == pytest.approx(expected.tolist(), abs=0.15)


def test_a_multilingual_scorer_matches_sentence_transformers_and_keeps_their_order():
    from sentence_transformers import CrossEncoder

    texts = [
        ANSWER,
        "员工可以休十六周的育儿假。",
        "Отпуск длится\n шестнадцать недель. 𓀀",
        "Die Kantine öffnet um 12 Uhr.",
    ]
    pairs = [("Wie lange dauert die Elternzeit?", text) for text in texts]
    expected = CrossEncoder(str(fetch_helper(MULTILINGUAL)), device="cpu").predict(pairs)
    scores = np.array(load_scorer(MULTILINGUAL)(pairs))
    assert scores == pytest.approx(expected, abs=0.2)
    assert scores.argsort().tolist() == expected.argsort().tolist()


def test_a_scorer_that_is_of_no_known_family_runs_on_transformers(scorer, monkeypatch):
    monkeypatch.setattr("ragserve.models.encoder.Encoder.load", None)
    pairs = [(QUESTION, text) for text in [*OTHERS, ANSWER, "A [SEP] is text."]]
    assert load_scorer(NAME)(pairs) == pytest.approx(scorer(pairs), abs=0.3)  # bf16, where the CPU has it


def test_the_real_scorer_puts_a_paraphrased_answer_first(scorer):
    assert np.argmax(scorer([(QUESTION, text) for text in [*OTHERS, ANSWER]])) == len(OTHERS)


@pytest.mark.parametrize(
    ("question", "sentence", "readable"),
    [
        ("育儿假有多长？", "员工可以休十六周的育儿假。", False),
        ("Сколько длится отпуск?", "Отпуск длится шестнадцать недель.", False),
        ("Πόσο διαρκεί η άδεια;", "Η άδεια διαρκεί δεκαέξι εβδομάδες.", False),
        ("كم مدة الإجازة؟", "تستمر الإجازة ستة عشر أسبوعا.", False),
        ("휴직은 얼마나 됩니까?", "휴직은 십육 주입니다.", False),
        ("Wie lange dauert die Elternzeit?", "Die Elternzeit dauert sechzehn Wochen.", True),
        ("What is the total of INV-2024-0042?", "Invoice | Total: INV-2024-0042 | 1,250.75", True),
    ],
)
def test_only_a_script_that_the_vocabulary_covers_gets_scores(scorer, question, sentence, readable):
    assert len(scorer([(question, sentence)])) == readable


def test_a_huge_pair_is_cut_to_fit(scorer):
    assert scorer([("why " * 5000, "because " * 5000)]) == scorer([("why " * 96, "because " * (384 - 96 - 3))])
    assert scorer([(QUESTION, "Hello. " * 170 + ANSWER)]) != scorer([(QUESTION, "Hello. " * 170 + OTHERS[0])])


def test_a_model_that_is_no_reranker_is_refused_by_name():
    with pytest.raises(ModelError, match=r"all-MiniLM-L6-v2 as the scorer .* choose a reranker"):
        load_scorer("sentence-transformers/all-MiniLM-L6-v2")
