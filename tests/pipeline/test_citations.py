import pytest

from ragserve.compression import whole
from ragserve.pipeline.citations import cite
from ragserve.records import Source

TEXTS = [
    "The ferry leaves at 9 from the north pier.",
    "Tickets cost 12 euros. Children travel free.",
    "渡轮每天九点出发。",
    "Falcon is led by Anna Berg. It launches in March. Osprey is led by Tom Okafor. Osprey is not funded.",
    "Children travel free.",
]
IS_NAME = {"Falcon", "Osprey", "Tom"}.__contains__
SOURCES = [whole(Source("a.md", None, text, 1.0, "Ferry")) for text in TEXTS]


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("It leaves at 9. A ticket costs 12 euros.", {"It leaves at 9.": (0,), "A ticket costs 12 euros.": (1,)}),
        (
            "Ferries leave the north pier, and tickets cost 12 euros.",
            {"Ferries leave the north pier, and tickets cost 12 euros.": (0, 1)},
        ),
        ("1. Children travel free\n2. Dogs need a muzzle", {"1. Children travel free": (1,)}),
        ("渡轮九点出发。", {"渡轮九点出发。": (2,)}),
        ("Tickets cost 15 euros.", {}),
        ("The ferry has a bar and a cinema.", {}),
        ("", {}),
        ("Falcon is led by Anna Berg.", {"Falcon is led by Anna Berg.": (3,)}),
        ("Falcon launches in March.", {"Falcon launches in March.": (3,)}),
        ("No, Osprey isn't funded.", {"No, Osprey isn't funded.": (3,)}),
        ("Falcon is led by Tom Okafor.", {}),
        ("Tom leads Falcon.", {}),
        ("Falcon launches in June.", {}),
        ("Falcon is not led by Anna Berg.", {}),
        ("Osprey is funded.", {}),
        ("The ferry leaves at 12.", {}),
        ("Tickets cost 12 euros [2].", {"Tickets cost 12 euros [2].": (1,)}),
        ("Children travel free. [5] It leaves at 9.", {"Children travel free.": (4,), "It leaves at 9.": (0,)}),
        ("Tickets cost 15 euros [2].", {}),
    ],
)
def test_a_sentence_is_tied_only_to_sources_that_hold_its_words_names_numbers_and_negation(answer, expected):
    assert {answer[each.start : each.end]: each.sources for each in cite(answer, SOURCES, IS_NAME)} == expected


def test_text_that_did_not_reach_the_model_supports_nothing():
    assert cite("Children travel free.", [Source("a.md", None, TEXTS[1], 1.0, kept=((0, 22),))], IS_NAME) == ()
