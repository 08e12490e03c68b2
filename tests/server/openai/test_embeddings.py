"""The oracles are the `openai` client, and sentence-transformers for the vectors."""

import numpy as np
import openai
import pytest
from sentence_transformers import SentenceTransformer

from ragserve.config import DEFAULT_EMBEDDER
from tests.server.office import KEY

TEXTS = [f"Depot {number} stores rope." for number in range(32)] + ["鑫 😊", "word " * 600]


def embed(office, **parameters):
    client = openai.OpenAI(base_url=f"{office.url}/v1", api_key=KEY, max_retries=0)
    return client.embeddings.create(**{"model": "ragserve", "input": "text"} | parameters)


def test_vectors_are_the_models_own_in_either_encoding(office):
    oracle = SentenceTransformer(DEFAULT_EMBEDDER, device="cpu", model_kwargs={"dtype": "float32"})
    oracle.max_seq_length = 512
    expected = np.vstack([oracle.encode(TEXTS[:-1]), oracle.encode(TEXTS[-1:])])  # Or all are padded to the last.
    for options in ({}, {"encoding_format": "float", "model": DEFAULT_EMBEDDER, "dimensions": 384}):
        reply = embed(office, input=TEXTS, **options)
        assert [each.index for each in reply.data] == list(range(len(TEXTS)))
        assert (np.array([each.embedding for each in reply.data]) * expected).sum(1).min() > 0.999
        assert reply.warnings == ["1 of the texts went on past the 512 tokens that the embedder reads"]
    assert embed(office).usage.total_tokens == 3


@pytest.mark.parametrize(
    ("parameters", "status", "words"),
    [
        ({"model": "text-embedding-3-small"}, 404, "use ragserve or"),
        ({"dimensions": 128}, 400, "gives 384"),
        ({"input": [[1, 2]]}, 400, "check_embedding_ctx_length=False"),
        ({"input": []}, 400, "input"),
        ({"input": ["a", ""]}, 400, "input.1"),
    ],
)
def test_what_would_give_other_vectors_is_refused(office, parameters, status, words):
    with pytest.raises(openai.APIStatusError, match=words) as refusal:
        embed(office, **parameters)
    assert refusal.value.status_code == status
