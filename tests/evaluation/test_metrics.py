import math

import pytest

from ragserve.evaluation.quality import contains_answer, ndcg


@pytest.mark.parametrize(
    ("text", "answer", "expected"),
    [
        ("It went to Wilhelm RONTGEN.", "Wilhelm Röntgen", True),
        ("On May 18 2018", "May\xa018, 2018", True),
        ("They are Beatles", "The Beatles", True),
        ("About 1000 people", "1,000", True),
        ("他有136次擒杀", "136 次", True),
        ("Vitamin A helps", "A", True),
        ("I do not know", "no", False),
        ("In 1901", "190", False),
        ("It is 3.5 km", "5 km", False),
        ("Anything", "?", False),
    ],
)
def test_answers_match_as_whole_words(text, answer, expected):
    assert contains_answer(text, ["never said", answer]) is expected


def test_ndcg_discounts_by_rank_and_stops_at_its_depth():
    grades = {"a": 2, "b": 1}
    assert ndcg(["a", "b"], grades, 10) == 1
    assert ndcg(["x", "b", "a"], grades, 10) == pytest.approx((1 / math.log2(3) + 1) / (2 + 1 / math.log2(3)))
    assert ndcg(["x", "y", "a"], grades, 2) == 0
