"""Turns text into unit vectors with a sentence-transformers model, and ties an index to it. Any thread may call it."""

import copy
import hashlib
import json
import math
import re
import threading
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from tokenizers import Tokenizer, normalizers

from ragserve.config import DEFAULT_EMBEDDER
from ragserve.errors import KnowledgeBaseError, reading_model
from ragserve.index.database import Database, Vectors, pack, unpack
from ragserve.index.words import FUNCTION_WORDS
from ragserve.models.encoder_tokens import MAX_TOKENS, Tokens, batches, load_tokenizer, plain
from ragserve.paths import at_home
from ragserve.records import Progress
from ragserve.threads import Check
from ragserve.units import round_up
from ragserve.weights.hub import fetch_helper

if TYPE_CHECKING:
    from ragserve.device.base import Device
    from ragserve.models.encoder import Encoder

_WIDTH_STEP = 16  # oneDNN keeps a kernel for each shape that it meets, so batches come in few widths.
_PASSAGE_TOKENS = 256  # Longer passages blur their vector and fill the generator's window.
_READ_CHARS_PER_TOKEN = 32  # The tokenizer takes memory for all that it is given, however little of it the model reads.
_PARSING_BYTES = 12  # For each byte of a tokenizer's file.
_STEP_CHARS = 1000
_UNLIMITED_TOKENS = 2**20  # A static embedder reads any length.
_GENERAL_FILE = "config_sentence_transformers.json"
_MEAN, _FIRST = "pooling_mode_mean_tokens", "pooling_mode_cls_token"
_E5 = re.compile(r"(?<![a-z0-9])e5-(small|base|large)(?!.*instruct)", re.IGNORECASE)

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


@dataclass
class Embedder(ABC):
    """A loaded model. Its tokenizer neither pads nor truncates."""

    tokenizer: Tokenizer
    max_tokens: int
    prompts: dict[str, str | None]
    lock: threading.Lock = field(default_factory=threading.Lock, kw_only=True)
    """Held for one batch, so a question waits for one batch of an ingest at most."""

    @property
    def passage_prefix(self) -> str:
        return self.prompts.get("document") or self.prompts.get("passage") or self.prompts.get("corpus") or ""

    @cached_property
    def passage_tokens(self) -> int:
        """The most tokens that are embedded whole: title, text and special tokens."""
        prefix_tokens = len(self.tokenizer.encode(self.passage_prefix, add_special_tokens=False))
        return min(self.max_tokens, _PASSAGE_TOKENS) - prefix_tokens

    def embed_queries(self, texts: Sequence[str]) -> Vectors:
        return self._embed(texts, self.prompts.get("query") or "", is_query=True)

    def embed_passages(self, texts: Sequence[str]) -> Vectors:
        return self._embed(texts, self.passage_prefix, is_query=False)

    def _embed(self, texts: Sequence[str], prefix: str, is_query: bool) -> Vectors:
        texts = [text[: _READ_CHARS_PER_TOKEN * self.max_tokens] for text in texts]
        vectors: dict[int, Vectors] = {}
        for batch, encoded in self._encode(texts, prefix, is_query):
            vectors.update(zip(batch, encoded, strict=True))
        return np.array([vectors[row] for row in range(len(texts))], np.float32)

    @abstractmethod
    def _encode(self, texts: list[str], prefix: str, is_query: bool) -> Iterator[tuple[list[int], Vectors]]:
        """Each batch's places among the texts, and their unit vectors."""


@dataclass
class PooledEmbedder(Embedder):
    """The commonest kind: an encoder of a known family, and then the first token or the mean."""

    encoder: "Encoder"
    mean: bool

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Raises, in any of several ways, unless the folder asks for nothing that this class does not do."""

        def read(name: str) -> Any:
            return json.loads((folder / name).read_bytes())

        modules, options = read("modules.json"), read("sentence_bert_config.json")
        pooling = read(f"{modules[1]['path']}/config.json")
        modes = [key for key, chosen in pooling.items() if key.startswith("pooling_mode") and chosen]
        general = read(_GENERAL_FILE) if (folder / _GENERAL_FILE).exists() else {}
        kinds, prompts = [module["type"].rpartition(".")[2] for module in modules], general.get("prompts") or {}
        if not (
            kinds in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"])
            and all(module["type"].startswith("sentence_transformers.") for module in modules)
            and options.keys() == {"max_seq_length", "do_lower_case"}
            and modes in ([_MEAN], [_FIRST])
            and (pooling.get("include_prompt", True) or not any(prompts.values()))
            and not general.get("truncate_dim")
        ):
            raise ValueError("it is more than an encoder with pooling")
        tokenizer = load_tokenizer(folder)  # First, so that its peak of memory is not on top of torch's.

        from ragserve.models.encoder import Encoder

        encoder = Encoder.load(folder)
        if options["do_lower_case"]:
            tokenizer.normalizer = normalizers.Sequence(
                [normalizers.Lowercase(), *filter(None, [tokenizer.normalizer])]
            )
        loaded = cls(tokenizer, min(options["max_seq_length"], encoder.max_tokens), prompts, encoder, modes == [_MEAN])
        loaded.embed_queries(["Every weight is there."])
        return loaded

    def on(self, device: "Device") -> Self:
        """The same model on a GPU."""
        return replace(self, encoder=self.encoder.on(device), lock=threading.Lock())

    def _encode(self, texts: list[str], prefix: str, is_query: bool) -> Iterator[tuple[list[int], Vectors]]:
        rows = [Tokens(self._tokenize(prefix + text)) for text in texts]
        for batch in batches([row.room for row in rows], self.encoder.batch_tokens, padded=False):
            with self.lock:
                pooled = self.encoder.pooled([rows[row] for row in batch], self.mean).numpy()
            yield batch, pooled / np.linalg.norm(pooled, axis=1, keepdims=True)

    def _tokenize(self, text: str) -> "array[int]":
        encoding = self.tokenizer.encode(text, add_special_tokens=False)
        encoding.truncate(self.max_tokens - self.tokenizer.num_special_tokens_to_add(is_pair=False))
        return array("i", self.tokenizer.post_process(encoding).ids)


@dataclass
class LibraryEmbedder(Embedder):
    """Any model that sentence-transformers can run. Some send queries and passages through different networks."""

    model: Any

    @classmethod
    def load(cls, folder: Path) -> Self:
        import torch
        from sentence_transformers import SentenceTransformer
        from transformers.utils import logging

        logging.disable_progress_bar()
        logging.set_verbosity_error()
        model = SentenceTransformer(
            str(folder),
            device="cpu",
            local_files_only=True,
            trust_remote_code=False,
            model_kwargs={"use_safetensors": True, "dtype": torch.float32},
        )
        # The model sets padding and truncation on its own tokenizer at each call, so counting needs a copy.
        own = plain(getattr(model.tokenizer, "backend_tokenizer", model.tokenizer))
        tokenizer = plain(copy.deepcopy(own))
        return cls(tokenizer, min(model.max_seq_length or _UNLIMITED_TOKENS, _UNLIMITED_TOKENS), model.prompts, model)

    def _encode(self, texts: list[str], prefix: str, is_query: bool) -> Iterator[tuple[list[int], Vectors]]:
        import torch

        # Where the CPU has instructions for it, bf16 is over twice as fast and moves a cosine by about 0.0001.
        bf16 = not is_query and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
        step = math.gcd(_WIDTH_STEP, self.max_tokens) if bf16 else 1
        lengths = [round_up(min(len(self.tokenizer.encode(prefix + text)), self.max_tokens), step) for text in texts]
        encode = self.model.encode_query if is_query else self.model.encode_document
        for batch in batches(lengths, MAX_TOKENS, padded=True):
            with self.lock, torch.autocast("cpu", torch.bfloat16, enabled=bf16):
                vectors = encode(
                    [texts[row] for row in batch],
                    prompt=prefix,
                    batch_size=len(batch),
                    normalize_embeddings=True,
                    show_progress_bar=False,
                    processing_kwargs={"text": {"pad_to_multiple_of": step}},
                )
            yield batch, vectors


class NamedEmbedder:
    """A loaded embedder, with what an index needs to recognise it and to judge its similarities."""

    def __init__(self, name: str, model: Embedder) -> None:
        self.name = name
        self.model = model
        self.examples = cache(model.embed_queries)  # For fixed texts, which are then embedded once.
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

    def bind(self, db: Database) -> None:
        db.set_meta("embedder", self.name)
        db.set_meta("fingerprint", pack(self._fingerprint))

    def checked(self, db: Database) -> "NamedEmbedder":
        """This model, run in the way that filled the index. Any other is refused: their vectors cannot be compared."""
        if (name := db.meta("embedder")) is None:
            return self
        stored = unpack([db.meta("fingerprint")])[0]
        best = max(filter(None, [self, self._as_first_released]), key=lambda way: way._likeness(stored))
        if best._likeness(stored) < _SAME_MODEL:
            given = f"not {self.name}" if name != self.name else "whose weights have changed since"
            raise KnowledgeBaseError(
                f"the index in {db.sources.folder} was built with the embedder {name}, {given}; "
                f"use the model that built it, or change over with `ragserve reembed {self.name}`"
            )
        return best

    def _likeness(self, fingerprint: Vectors) -> float:
        return float(fingerprint @ self._fingerprint) if fingerprint.shape == self._fingerprint.shape else 0.0

    @cached_property
    def _as_first_released(self) -> "NamedEmbedder | None":
        """The same model as it ran for an index of format 1, if that differs: it did not know the `corpus` prompt."""
        if not (isinstance(model := self.model, Embedder) and model.prompts.get("corpus")):
            return None
        return NamedEmbedder(self.name, replace(model, prompts=model.prompts | {"corpus": None}))


def in_steps(embed: Callable[[Sequence[str]], Vectors], texts: Sequence[str], check: Check) -> list[Vectors]:
    """The vector of each text, with a check before every few."""
    vectors: dict[int, Vectors] = {}
    for step in batches(list(map(len, texts)), _STEP_CHARS, padded=False):
        check()
        vectors.update(zip(step, embed([texts[row] for row in step]), strict=True))
    return [vectors[row] for row in range(len(texts))]


def portable_name(name: str) -> str:
    """A Hub name as it is, and a folder as a path that holds from any working directory."""
    folder = at_home(name)
    return str(folder.resolve()) if folder.is_dir() else name


def encoder_of(embedder: Embedder) -> "Encoder | None":
    """None for a model that sentence-transformers runs."""
    return embedder.encoder if isinstance(embedder, PooledEmbedder) else None


def loading_bytes(name: str, progress: Progress) -> int:
    """The most RAM that loading it takes: its weights, or before them, the parsing of its vocabulary."""
    files = [(path.name, path.stat().st_size) for path in fetch_helper(name, progress, modular=True).rglob("*.*")]
    weights_bytes = sum(size_bytes for file, size_bytes in files if file.endswith(".safetensors"))
    return max(weights_bytes, _PARSING_BYTES * dict(files).get("tokenizer.json", 0))


def load_embedder(name: str, progress: Progress) -> Embedder:
    folder = fetch_helper(name, progress, modular=True)
    task = f"Loading {name}"
    progress(task, 0, 1)
    embedder: Embedder
    try:
        embedder = PooledEmbedder.load(folder)
    except Exception:  # sentence-transformers then runs the folder, or says what is wrong with it.
        with reading_model(f"cannot load {name} as an embedder", "give a sentence-transformers model"):
            embedder = LibraryEmbedder.load(folder)
    progress(task, 1, 1)
    # The e5 models need their prefixes, but state them only in the model card.
    if _E5.search(name) and not (embedder.prompts.get("query") or embedder.passage_prefix):
        return replace(embedder, prompts={"query": "query: ", "passage": "passage: "})
    return embedder
