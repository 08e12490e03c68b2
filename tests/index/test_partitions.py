import io
from itertools import cycle

import numpy as np
import pytest

from harness.embedders import WordEmbedder
from ragserve.index import database
from ragserve.index.partitions import Partitioning
from ragserve.records import Query
from ragserve.retrieval.dense import PartitionCache
from ragserve.retrieval.fence import Fence

LAYOUT = Partitioning(target_size=32, probes=4)
TOPICS = 16


@pytest.fixture
def clustered(library):
    library.index = library.open(layout=LAYOUT)
    library.corpus = []
    for topic in range(TOPICS):
        paragraphs = library.paragraphs(40, topic)
        library.write(f"{'even' if topic % 2 == 0 else 'odd'}/{topic}.txt", *paragraphs)
        library.corpus += paragraphs
    library.ingest()
    library.questions = [library.paragraphs(1, topic, seed=1)[0] for topic in range(TOPICS)]
    return library


def brute_force(library, question, rows=slice(None)):
    embedder, texts = WordEmbedder(), np.array(library.corpus)[rows]
    scores = embedder.embed_passages([f"1\n{text}" for text in texts]) @ embedder.embed_queries([question])[0]
    best = np.argsort(-scores)[:10]
    return list(texts[best]), pytest.approx(list(scores[best]), abs=1e-3)


def dense(library, question, **options):
    found = library.search(question, mode="dense", top_k=10, **options)
    return [source.text for source in found], [source.score for source in found]


def sizes(library):
    with database.reading(library.folder) as db:
        return [partition.size for partition in LAYOUT.partitions(db)]


def test_a_question_reads_few_partitions_and_finds_what_brute_force_finds(clustered):
    assert dense(clustered, clustered.questions[0]) == brute_force(clustered, clustered.questions[0])
    assert clustered.index.cache.misses == LAYOUT.probes <= len(sizes(clustered)) / 4
    for question in clustered.questions[1:4]:
        assert dense(clustered, question) == brute_force(clustered, question)


def test_a_small_index_is_exact_even_where_clusters_say_nothing(clustered):
    clustered.index = clustered.open(clustered.folder.with_name("exact"), layout=Partitioning(32, probes=48))
    clustered.ingest()
    assert len(sizes(clustered)) > 1
    assert dense(clustered, "unheard words") == brute_force(clustered, "unheard words")


def test_a_batch_visits_each_partition_once_and_equals_its_questions_alone(clustered):
    queries = [Query(text, top_k=1 + number % 3) for number, text in enumerate(clustered.questions)]
    uncached = clustered.open(layout=LAYOUT, cache_bytes=0)
    together = uncached.search(queries)
    assert uncached.cache.hits == 0
    assert uncached.cache.misses <= len(sizes(clustered))
    assert together == [clustered.index.search([query])[0] for query in queries]


def test_a_wide_filter_still_gives_top_k_from_the_partitions(clustered):
    odd = np.arange(len(clustered.corpus)) // 40 % 2 == 1
    assert dense(clustered, clustered.questions[1], where="odd") == brute_force(clustered, clustered.questions[1], odd)
    assert clustered.index.cache.misses > 0
    found = clustered.search(clustered.questions[0], where="odd", top_k=10)
    assert ["/odd/" in source.source for source in found] == [True] * 10


def test_hot_partitions_stay_in_ram_until_the_cache_shrinks(clustered):
    for _ in range(3):
        dense(clustered, clustered.questions[0])
    assert (clustered.index.cache.hits, clustered.index.cache.misses) == (8, 4)
    clustered.index.cache.resize(0)
    dense(clustered, clustered.questions[0])
    assert clustered.index.cache.misses == 8


def test_the_cache_evicts_the_least_recently_used():
    cache = PartitionCache(limit_bytes=25)
    for version, size_bytes in [("a", 10), ("b", 10), ("a", 10), ("c", 10), ("huge", 26)]:
        assert cache.get(version, lambda version=version, size_bytes=size_bytes: (version, size_bytes)) == version
    assert [version for version in ("a", "b", "c", "huge") if version in cache] == ["a", "c"]
    cache.keep_only({"c"})
    assert cache.size_bytes == 10


@pytest.mark.parametrize("layout", [LAYOUT, Partitioning()])
def test_the_shape_states_the_size_of_the_partitions(clustered, layout):
    index = clustered.open(clustered.folder.with_name("other"), layout=layout)
    index.ingest([clustered.docs])
    files = list((clustered.folder.with_name("other") / "partitions").iterdir())
    assert index.index.shape().partitions == len(files)
    assert index.index.shape().size_bytes == pytest.approx(sum(path.stat().st_size for path in files), rel=0.02)


def flip_a_bit(path, _):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


DAMAGES = [
    flip_a_bit,
    lambda path, _: path.unlink(),
    lambda path, _: path.write_bytes(path.read_bytes()[:100]),
    lambda path, other: path.write_bytes(other),
]


@pytest.mark.parametrize("healer", ["search", "ingest"])
def test_a_damaged_partition_is_reported_and_rebuilt(clustered, healer):
    files = {path: path.read_bytes() for path in (clustered.folder / "partitions").iterdir()}
    for damage, path, other in zip(cycle(DAMAGES), files, [*list(files.values())[1:], b""]):
        damage(path, other)
    assert len(clustered.index.info().problems) == len(files)
    if healer == "search":
        assert dense(clustered, clustered.questions[0]) == brute_force(clustered, clustered.questions[0])
        clustered.search("all", mode="dense", top_k=len(clustered.corpus))
    else:
        clustered.ingest()
    assert {path: path.read_bytes() for path in files} == files


def test_partitions_split_and_merge_as_the_corpus_changes(clustered):
    before = sizes(clustered)
    crowd = clustered.write("crowd.txt", *clustered.paragraphs(60, topic=0, seed=2))
    clustered.ingest()
    assert len(sizes(clustered)) > len(before)
    assert max(sizes(clustered)) <= 2 * LAYOUT.target_size
    clustered.index.remove([crowd, *(clustered.docs / f"odd/{topic}.txt" for topic in (1, 3, 5))])
    assert len(sizes(clustered)) < len(before)
    assert min(sizes(clustered)) >= LAYOUT.target_size / 8
    assert len(list((clustered.folder / "partitions").iterdir())) == len(sizes(clustered))
    assert clustered.index.info().problems == ()
    clustered.index.remove([clustered.docs])
    assert sizes(clustered) == list((clustered.folder / "partitions").iterdir()) == clustered.search("x") == []


def test_passages_on_new_subjects_get_partitions_of_their_own(clustered):
    subjects = range(TOPICS, TOPICS + 4)
    for topic in subjects:
        clustered.write(f"new/{topic}.txt", *clustered.paragraphs(20, topic))
    before = set((clustered.folder / "partitions").iterdir())
    clustered.ingest()
    assert before.isdisjoint((clustered.folder / "partitions").iterdir())
    for topic in subjects:
        assert set(dense(clustered, clustered.paragraphs(1, topic, seed=1)[0])[0]) < set(
            clustered.paragraphs(20, topic)
        )


def test_an_upload_leaves_clustering_afresh_to_the_next_ingest(clustered):
    def files():
        return set((clustered.folder / "partitions").iterdir())

    before, content = files(), io.BytesIO("\n\n".join(clustered.paragraphs(100, topic=0, seed=4)).encode())
    clustered.index.editor.upload("large.txt", content, replace=False)
    assert len(before & files()) > len(before) * 3 / 4
    assert max(sizes(clustered)) <= 2 * LAYOUT.target_size
    clustered.ingest()
    assert before.isdisjoint(afresh := files())
    clustered.ingest()
    assert files() == afresh
    assert clustered.index.info().problems == ()


def test_a_filter_that_comes_again_is_listed_once_for_each_version(clustered, monkeypatch):
    listed, plain = [], Fence._passages
    monkeypatch.setattr(Fence, "_passages", lambda *given: listed.append(given) or plain(*given))
    for question in clustered.questions[:3]:
        clustered.search(question, where="odd")
    assert len(listed) == 1
    clustered.write("odd/late.txt", *(late := clustered.paragraphs(1, topic=99)))
    clustered.ingest()
    assert clustered.search(late[0], where="odd")[0].text == late[0]
    assert all("/even/" in source.source for source in clustered.search(late[0], where="even"))


def test_a_small_change_rewrites_only_its_partition(clustered):
    before = set((clustered.folder / "partitions").iterdir())
    clustered.write("one.txt", *clustered.paragraphs(1, seed=3))
    clustered.ingest()
    assert len(before - set((clustered.folder / "partitions").iterdir())) == 1


def test_passages_with_one_vector_are_still_split(library):
    library.index = library.open(layout=LAYOUT)
    library.write("numbers.txt", *(f"{number} " * 30 for number in range(300)))  # The embedder ignores digits.
    assert library.ingest().passages == 300
    assert max(sizes(library)) <= 2 * LAYOUT.target_size
    assert library.index.info().problems == ()
