"""Ties an index to the embedder that filled it, since vectors of two models cannot be compared."""

import hashlib
import math
import re
from functools import cached_property
from pathlib import Path
from sqlite3 import Connection

import numpy as np

from ragserve.config import DEFAULT_EMBEDDER
from ragserve.errors import KnowledgeBaseError
from ragserve.index.database import Vectors, get_meta, pack, set_meta, unpack
from ragserve.index.embedder import Embedder, SentenceEmbedder
from ragserve.index.words import FUNCTION_WORDS
from ragserve.paths import at_home

# Part of the format. A model is known by the vector that it gives this text, whatever it is called.
_PROBE = "The quick brown fox jumps over the lazy dog."
_SAME_MODEL = 0.99
# These have nothing in common, so their similarity is what this embedder gives to unrelated texts.
_UNRELATED = (
    "How long should pasta boil?",
    "The tenant pays the deposit before the lease begins.",
    "Which planet has the most moons?",
    "Restart the router, then reinstall the driver.",
    "Who won the cup final?",
    "Insulin lowers the level of glucose in the blood.",
)
_NAME_ODDS = 0.5
_RUNNING_WORD = re.compile(r"(?<![\w./@-])[^\W\d_]+(?![\w/@(=-]|\.\w)")
_LEAST_SAMPLE_BYTES = 20
_ONE_LANGUAGE_VOCABULARY = 70_000  # Multilingual models have 100,000 tokens or more.
# Bytes of letters to a token, in an English vocabulary: over 4 for English, under 3 for most other languages.
_FOREIGN_BYTES_PER_TOKEN = 3.3
_ENGLISH_SHARE = 0.2  # Function words make up a third of English, and a few of them are words elsewhere too.


class NamedEmbedder:
    """A loaded embedder, with what an index needs to recognise it and to judge its similarities."""

    def __init__(self, name: str, model: Embedder) -> None:
        self.name = name
        self.model = model
        self._examples: dict[tuple[str, ...], Vectors] = {}
        passages = model.embed_passages([_PROBE, *_UNRELATED[1::2]])
        self._fingerprint = passages[0]
        self.id = hashlib.sha256(name.encode() + pack(self._fingerprint)).digest()[:8]
        self._unrelated_similarity = float(np.mean(model.embed_queries(_UNRELATED[::2]) @ passages[1:].T))

    def nearness(self, similarity: float) -> float:
        """A similarity on a scale from 0, for unrelated texts, to 1, for equal ones."""
        return (similarity - self._unrelated_similarity) / (1 - self._unrelated_similarity)

    def knows(self, word: str) -> bool:
        """Whether the vocabulary holds the word whole, which a misspelling seldom is."""
        encode = self.model.tokenizer.encode
        forms = (encode(f" {form}", add_special_tokens=False).tokens for form in (word.lower(), word.capitalize()))
        return any(len(tokens) == 1 and word.lower() in tokens[0].lower() for tokens in forms)

    def is_name(self, word: str) -> bool:
        """Whether the word is usually written with a capital."""
        return self.capital_odds(word) > _NAME_ODDS

    def capital_odds(self, word: str) -> float:
        """About the log-odds that the word has a capital in a text: a vocabulary lists its commonest tokens first.

        They are 0 for every word if the vocabulary has no capitals.
        """
        lower, capital = (
            sum(map(math.log1p, self.model.tokenizer.encode(f" {form}", add_special_tokens=False).ids))
            for form in (word.lower(), word.capitalize())
        )
        return lower - capital

    def examples(self, texts: tuple[str, ...]) -> Vectors:
        """The vectors of fixed texts, which are embedded once."""
        if texts not in self._examples:
            self._examples[texts] = self.model.embed_queries(texts)
        return self._examples[texts]

    def language_warning(self, text: str) -> str | None:
        """The cause and the cure, if the vocabulary can only spell the text out."""
        tokenizer = self.model.tokenizer
        words = _RUNNING_WORD.findall(text)
        sample = " ".join(words)
        if len(sample.encode()) < _LEAST_SAMPLE_BYTES or not 1 < tokenizer.get_vocab_size() < _ONE_LANGUAGE_VOCABULARY:
            return None
        is_running_text = not sample.isascii() or sum(map(str.islower, words)) >= max(3, len(words) / 3)
        is_english = sum(word.lower() in FUNCTION_WORDS for word in words) >= max(
            _ENGLISH_SHARE * len(words), 1 if sample.isascii() else 2
        )
        tokens = len(tokenizer.encode(sample, add_special_tokens=False))
        if is_english or not is_running_text or len("".join(words).encode()) > _FOREIGN_BYTES_PER_TOKEN * tokens:
            return None
        return (
            f"the embedder {self.name} does not seem to know the language, so search finds little but exact words; "
            f"run `ragserve reembed {DEFAULT_EMBEDDER}`, or start a new index with that --embedder"
        )

    def bind(self, db: Connection, *, replace: bool = False) -> None:
        """Records this embedder in an index that has none."""
        if replace or stored_name(db) is None:
            set_meta(db, "embedder", self.name)
            set_meta(db, "fingerprint", pack(self._fingerprint))

    def checked(self, db: Connection, folder: Path) -> "NamedEmbedder":
        """This model, run in the way that filled the index. Any other model is refused."""
        name = stored_name(db)
        if name is None:
            return self
        stored = unpack([get_meta(db, "fingerprint")])[0]
        best = max(filter(None, [self, self._as_first_released]), key=lambda way: way._likeness(stored))
        if best._likeness(stored) < _SAME_MODEL:
            given = f"not {self.name}" if name != self.name else "whose weights have changed since"
            raise KnowledgeBaseError(
                f"the index in {folder} was built with the embedder {name}, {given}; "
                f"use the model that built it, or change over with `ragserve reembed {self.name}`"
            )
        return best

    def _likeness(self, fingerprint: Vectors) -> float:
        return float(fingerprint @ self._fingerprint) if fingerprint.shape == self._fingerprint.shape else 0.0

    @cached_property
    def _as_first_released(self) -> "NamedEmbedder | None":
        model = self.model.as_first_released() if isinstance(self.model, SentenceEmbedder) else None
        return NamedEmbedder(self.name, model) if model else None


def stored_name(db: Connection) -> str | None:
    return get_meta(db, "embedder")


def portable_name(name: str) -> str:
    """A Hub name as it is, and a folder as a path that holds from any working directory."""
    folder = at_home(name)
    return str(folder.resolve()) if folder.is_dir() else name
