"""With real models."""

import json
import os
import random
import shutil
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.store import Store
from ragserve.config import DEFAULT_EMBEDDER
from ragserve.errors import KnowledgeBaseError, ModelError
from ragserve.index.embedder import encoder_of, load_embedder
from ragserve.memory import heap
from ragserve.models.encoder_tokens import batches, load_tokenizer
from ragserve.records import Query, no_progress
from ragserve.units import MIB
from ragserve.weights.hub import fetch_helper

E5, MINILM = "intfloat/e5-small-v2", "sentence-transformers/all-MiniLM-L6-v2"
HANDBOOK = {
    "cars.md": "\n\n".join(
        f"# {car}\n\n## Tyres\n\nA set of tyres for the {car} costs {tyres} euros.\n\n"
        f"## Service\n\nThe yearly service of the {car} costs {service} euros."
        for car, tyres, service in [("Model S", 1400, 480), ("Model 3", 900, 260), ("Model Y", 1100, 310)]
    ),
    "leave.md": "# Parental leave\n\nNew parents get sixteen weeks of paid leave.",
    "office.md": "# Office\n\nThe building opens at seven. Bicycles go in the cellar.",
    "blob.txt": "x7Qp" * 750 + " The vault code is tangerine.",
}


@pytest.fixture(scope="module", params=[DEFAULT_EMBEDDER, E5])
def handbook(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("handbook")
    for name, text in HANDBOOK.items():
        (root / name).write_text(text)
    index = Store.open(root / ".ragserve", embedder=request.param, create=True)
    index.ingest([root])
    yield index
    index.close()


def best(index, question, **options):
    return index.search([Query(question, **options)])[0][0].text


def test_a_question_finds_a_passage_with_which_it_shares_no_word(handbook):
    assert "sixteen weeks" in best(handbook, "How much time off after having a baby?")


def test_a_fact_after_3000_unbroken_characters_is_found(handbook):
    assert "tangerine" in best(handbook, "What is the vault code?", mode="dense")


def test_tokenizing_new_words_takes_no_memory_for_good(handbook):
    draw, tokenizer = random.Random(0), handbook.index.warm_up().tokenizer
    heap.trim()
    before_bytes = heap.rss_bytes()
    for _ in range(2000):
        tokenizer.encode("".join(draw.choices("车间的员工每年有多少天假期", k=80)))
    assert heap.rss_bytes() - before_bytes < 2 * MIB


def test_an_unrelated_question_finds_nothing(handbook):
    assert handbook.search([Query("Who painted the Mona Lisa?")]) == [[]]


def test_e5_gets_its_prefixes_once_and_passages_leave_room_for_them():
    from sentence_transformers import SentenceTransformer

    embedder = load_embedder(E5, no_progress)
    reference = SentenceTransformer(str(fetch_helper(E5)), device="cpu")
    texts = ["leave", "Parents get sixteen weeks.", "word " * 40]
    for embed, prefix in ((embedder.embed_queries, "query: "), (embedder.embed_passages, "passage: ")):
        candidates = [reference.encode([start + text for text in texts]) for start in (prefix, "", prefix * 2)]
        once, never, twice = (np.linalg.norm(embed(texts) - vectors, axis=1) for vectors in candidates)
        assert (4 * once < np.minimum(never, twice)).all()
    assert embedder.passage_tokens == 256 - len(["passage", ":"])


@pytest.mark.parametrize(
    ("file", "changes", "is_plain"),
    [
        ("config.json", {}, True),
        ("1_Pooling/config.json", {"pooling_mode_mean_tokens": False, "pooling_mode_cls_token": True}, True),
        ("1_Pooling/config.json", {"pooling_mode_mean_tokens": False, "pooling_mode_max_tokens": True}, False),
        ("sentence_bert_config.json", {"max_seq_length": 24, "do_lower_case": True}, True),
        ("config_sentence_transformers.json", {"prompts": {"query": "ask: ", "document": "tell: "}}, True),
        ("config_sentence_transformers.json", {"prompts": {"corpus": "tell: "}}, True),
        ("config.json", {"hidden_act": "relu"}, False),
        ("tokenizer_config.json", {"do_lower_case": False}, False),
    ],
)
def test_vectors_are_those_of_sentence_transformers(tmp_path, file, changes, is_plain):
    from sentence_transformers import SentenceTransformer

    folder = shutil.copytree(fetch_helper(MINILM), tmp_path / "model", copy_function=os.symlink)
    settings = json.loads((folder / file).read_text()) | changes
    (folder / file).unlink()
    (folder / file).write_text(json.dumps(settings))
    texts = ["", "Leave", " Málaga’s 数据库 [SEP] 😊\n", "Parents get sixteen weeks. " * 60]
    embedder, reference = load_embedder(str(folder), no_progress), SentenceTransformer(str(folder), device="cpu")
    assert (encoder_of(embedder) is not None) == is_plain
    queries = reference.encode_query(texts, normalize_embeddings=True)
    assert (embedder.embed_queries(texts) @ queries.T).diagonal().min() > 0.997
    # The library documents the corpus prompt, but its own empty default for documents hides it.
    passages = reference.encode_document(texts, prompt=reference.prompts.get("corpus"), normalize_embeddings=True)
    cosines = embedder.embed_passages(texts) @ passages.T
    assert cosines.diagonal().min() > 0.997


@pytest.mark.parametrize("routed", [False, True])
def test_static_and_routed_embedders_give_the_librarys_vectors(tmp_path, routed):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Router, StaticEmbedding

    tokenizer = load_tokenizer(fetch_helper(MINILM))
    first, second = (StaticEmbedding(tokenizer, embedding_dim=8) for _ in range(2))
    reference = SentenceTransformer(modules=[Router.for_query_document([first], [second]) if routed else first])
    reference.save(str(tmp_path), create_model_card=False)
    embedder, texts = load_embedder(str(tmp_path), no_progress), ["Parents get sixteen weeks."]
    assert np.allclose(
        embedder.embed_queries(texts), reference.encode_query(texts, normalize_embeddings=True), atol=1e-5
    )
    assert embedder.embed_passages(texts) @ reference.encode_document(texts, normalize_embeddings=True).T > 0.999


def test_the_default_embedder_loads_without_transformers():
    code = f"""import sys; from ragserve.index.embedder import load_embedder
load_embedder({DEFAULT_EMBEDDER!r}, print).embed_queries(["leave"]); sys.exit("transformers" in sys.modules)"""
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


def test_an_embedder_is_known_by_its_weights_and_not_its_name(tmp_path):
    (tmp_path / "a.txt").write_text("Parents get sixteen weeks.")
    Store.open(tmp_path / "index", embedder=MINILM, create=True).ingest([tmp_path / "a.txt"])
    copy = shutil.copytree(fetch_helper(MINILM), tmp_path / "copy", copy_function=os.symlink)
    assert best(Store.open(tmp_path / "index", embedder=str(copy)), "parents")
    with pytest.raises(KnowledgeBaseError, match=f"{MINILM}, not {E5}"):
        Store.open(tmp_path / "index", embedder=E5)


def test_a_folder_that_is_no_model_is_named_and_does_not_stick_to_the_index(tmp_path):
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/model.safetensors").touch()
    (tmp_path / "a.txt").write_text("Text.")
    index = Store.open(tmp_path / "index", embedder=str(tmp_path / "broken"), create=True)
    with pytest.raises(ModelError, match=r"cannot load .*broken as an embedder"):
        index.ingest([tmp_path / "a.txt"])
    assert Store.open(tmp_path / "index").info().embedder == DEFAULT_EMBEDDER


@given(st.lists(st.integers(1, 300)), st.booleans())
def test_batches_cover_every_row_within_the_budget(lengths, padded):
    groups = list(batches(lengths, 256, padded))
    assert sorted(row for group in groups for row in group) == list(range(len(lengths)))
    for sizes in ([lengths[row] for row in group] for group in groups):
        assert len(sizes) == 1 or (len(sizes) * max(sizes) if padded else sum(sizes)) <= 256


def test_an_index_that_was_built_without_its_embedders_corpus_prompt_goes_on_without_it(tmp_path):
    folder = shutil.copytree(fetch_helper(MINILM), tmp_path / "model", copy_function=os.symlink)
    (tmp_path / "a.txt").write_text("Parents get sixteen weeks.")
    Store.open(tmp_path / "old", embedder=str(folder), create=True).ingest([tmp_path / "a.txt"])
    (folder / "config_sentence_transformers.json").unlink()
    (folder / "config_sentence_transformers.json").write_text('{"prompts": {"corpus": "Represent this passage: "}}')
    (tmp_path / "b.txt").write_text("Bicycles go in the cellar.")
    scores = {}
    for name in ("old", "new"):
        index = Store.open(tmp_path / name, embedder=str(folder), create=True)
        index.ingest([tmp_path / "b.txt"])
        scores[name] = index.search([Query("b Bicycles go in the cellar.", mode="dense")])[0][0].score
    assert scores["old"] > 0.995 > scores["new"]
