"""A scope against its oracle: an index of its folders alone."""

import random

import pytest

from ragserve.index.partitions import Partitioning
from ragserve.records import Query, Scope
from ragserve.retrieval import fence, keywords
from tests.index.test_migration import TO_FORMAT_1, execute

WORDS = ["".join(random.Random(number).choices("bcdfgklmnprtvz", k=6)) for number in range(60)]


def write_folders(library, files):
    """Interleaves two folders that differ in the length of their passages, and in which words are rare."""
    draw = random.Random(0)
    for number in range(files):
        for folder, words, length in (("in", WORDS, (4, 25)), ("out", WORDS[::-1], (35, 45))):
            weights = [1 / rank for rank in range(1, len(words) + 1)]
            texts = (" ".join(draw.choices(words, weights, k=draw.randint(*length))) for _ in range(12))
            library.ingest(library.write(f"{folder}/{number}.md", *(f"# Part {n}\n{t}" for n, t in enumerate(texts))))


def results(index, scope, queries):
    with index.view(scope) as view:
        return [[(s.source, s.text, round(s.score, 4)) for s in found.sources] for found in view.find(queries)]


def names(library, *folders):
    with library.index.view(Scope.of(*(library.docs / folder for folder in folders))) as view:
        return [document.source.removeprefix(f"{library.docs}/") for document in view.listing()]


def test_a_scope_gets_the_results_and_scores_of_an_index_of_its_folder_alone(library, monkeypatch):
    monkeypatch.setattr(fence, "LEAST_GAP", 4)
    write_folders(library, 10)
    alone = library.open(library.folder.with_name("alone"))
    alone.ingest([library.docs / "in" / f"{number}.md" for number in range(10)])
    draw, scope = random.Random(1), Scope.of(library.docs / "in")
    queries = [
        Query(" ".join(draw.sample(WORDS, 3)), mode=mode, where=where)
        for mode in ("keyword", "dense", "hybrid")
        for where in (None, None, "3.md", "*")
        for _ in range(5)
    ]
    expected = results(alone, Scope(None), queries)
    assert all(len(found) == 5 for found in expected[:5])
    assert results(library.index, scope, queries) == expected
    monkeypatch.setattr(keywords, "CANDIDATE_BUDGET", 30)  # Now most words count as common.
    assert results(library.index, scope, queries) == results(alone, Scope(None), queries)


def test_a_scope_too_large_for_partitions_of_its_own_still_gets_only_its_passages(library):
    library.index = library.open(layout=Partitioning(target_size=8, probes=4))
    write_folders(library, 4)
    found = results(library.index, Scope.of(library.docs / "in"), [Query(WORDS[-1], 20, mode="dense")])[0]
    assert len(found) == 20
    assert all("/in/" in source for source, _, _ in found)


@pytest.mark.parametrize("other", ["hr2", "hr-old", "hr.old", "legal/hr", "h", "HR"])
def test_a_folder_with_a_similar_name_is_outside(library, other):
    library.write("hr/a.txt", "inside")
    library.write(f"{other}/b.txt", "outside")
    library.ingest()
    assert names(library, "hr") == ["hr/a.txt"]


def test_a_link_is_inside_only_if_both_its_ends_are(library):
    (library.docs / "open/to-hr.txt").parent.mkdir()
    (library.docs / "open/to-hr.txt").symlink_to(library.write("hr/pay.txt", "pay"))
    (library.docs / "hr/to-open.txt").symlink_to(library.write("open/menu.txt", "menu"))
    (library.docs / "open/share").symlink_to(library.write("../elsewhere/far.txt", "far").parent)
    library.ingest()
    assert names(library, "open") == ["open/menu.txt"]
    assert names(library, "open/share") == ["open/share/far.txt"]
    assert names(library, "open", "hr") == ["hr/pay.txt", "hr/to-open.txt", "open/menu.txt", "open/to-hr.txt"]
    assert names(library) == []


def test_a_scope_follows_the_index(library):
    library.write("in/a.txt", "walrus")
    library.ingest()
    scope, query = Scope.of(library.docs / "in"), [Query("walrus", mode="dense")]
    assert [text for _, text, _ in results(library.index, scope, query)[0]] == ["walrus"]
    (library.docs / "in/a.txt").rename(library.docs / "a.txt")
    library.write("in/b.txt", "otter")
    library.ingest()
    assert [text for _, text, _ in results(library.index, scope, query)[0]] == ["otter"]


def test_a_link_in_an_index_of_format_1_is_fenced_too(library):
    library.write("open/menu.txt", "menu")
    (library.docs / "open/to-hr.txt").symlink_to(library.write("hr/pay.txt", "pay"))
    library.ingest()
    execute(library.folder, TO_FORMAT_1)
    assert names(library, "open") == ["open/menu.txt"]


def test_an_empty_index_is_empty_in_every_scope(library):
    assert results(library.index, Scope.of(library.docs), [Query("walrus")]) == [[]]
