"""Embedders without a model, for measuring and testing the index by itself."""

import re
import zlib
from collections.abc import Sequence
from functools import cache

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers


class WordEmbedder:
    """The sum of a random vector for each word: texts are similar as far as they share words."""

    passage_tokens = 48

    def __init__(self, name: str = "words") -> None:
        self.tokenizer = Tokenizer(models.WordLevel({"[UNK]": 0}, unk_token="[UNK]"))
        self.tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
        self._name = name

    def embed_queries(self, texts: Sequence[str]) -> np.ndarray:
        words = ([self._name + word for word in re.findall(r"[^\W\d]+", text.lower())] or [""] for text in texts)
        return _unit(np.array([sum(map(_word_vector, each)) for each in words]))

    embed_passages = embed_queries


class TopicEmbedder:
    """A text's hash picks one of 10,000 topics, and noise of the same length is added to the topic's vector."""

    def __init__(self, name: str = "topics") -> None:
        # As in real embeddings, topics differ mostly along a few directions, so that they have neighbours.
        spread = np.arange(1, 385, dtype=np.float32) ** -0.5
        self._topics = _unit(np.random.default_rng(0).standard_normal((10_000, 384), np.float32) * spread)

    def embed_queries(self, texts: Sequence[str]) -> np.ndarray:
        seeds = [zlib.crc32(text.encode()) for text in texts]
        noise = np.array([np.random.default_rng(seed).standard_normal(384, np.float32) for seed in seeds])
        return _unit(self._topics[np.array(seeds) % len(self._topics)] + _unit(noise))

    embed_passages = embed_queries


@cache
def _word_vector(word: str) -> np.ndarray:
    return np.random.default_rng(zlib.crc32(word.encode())).standard_normal(384, np.float32)


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
