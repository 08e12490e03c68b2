"""One version of the index as one scope sees it, with every read. It lasts as long as its snapshot."""

import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache

from ragserve.index.folder import Index
from ragserve.index.words import FUNCTION_WORDS, ONLY_ENGLISH, fold, names, phrase_term, words
from ragserve.records import Scope, Source, Where
from ragserve.retrieval.catalogue import Entry
from ragserve.retrieval.dense import DenseIndex, PartitionCache, similarities
from ragserve.retrieval.search import Prepared, Searcher
from ragserve.threads import Check, carry_on
from ragserve.units import MIB

_SPELT_WORD = re.compile(r"(?<![\w./@-])[^\W\d_]{5,24}(?![\w/@-]|\.\w)")
_MOST_RESPELT = 12
_MOST_NAMES = 32
_FEW_HOLDERS, _COMMON_SHARE = 3, 0.02
_ORDINARY_ODDS = -1.85
_MOST_NAMED = 2000
_READY_SCOPES = 32


class IndexView(Searcher):
    """Besides searching, it says what the documents make of the words of a question."""

    def nearest_example(self, text: str, examples: Mapping[str, Sequence[str]]) -> tuple[str, float]:
        """The key of the example that is nearest to `text` in meaning, and how near it is."""
        self._embed([text])
        embedder = self.embedder()
        best = {
            key: float(similarities(embedder.examples(tuple(own)), self._vectors[text]).max())
            for key, own in examples.items()
        }
        return max(best, key=best.__getitem__), embedder.nearness(max(best.values()))

    def names(self, text: str) -> list[str]:
        """The names, codes and years in `text`, in whatever case they are typed."""
        return names(text, self.embedder().is_name)[:_MOST_NAMES]

    def is_foreign(self, text: str) -> bool:
        """Whether it seems to be in another language than the documents, which lack most of its words."""
        said = list(dict.fromkeys(words(text)))[:_MOST_NAMES]
        if not ONLY_ENGLISH.isdisjoint(said) and self._is_english():
            return False
        small = list(dict.fromkeys(words(" ".join(filter(str.islower, text.split())))))[:_MOST_NAMES]
        said = small if len(small) > 2 else said  # Names are the same in most languages.
        return 2 * sum(word in FUNCTION_WORDS or self.is_mentioned(word) for word in said) < len(said) > 2

    def key_names(self, question: str) -> list[str]:
        """What of those a question turns on: not capitalised words that are all over the documents.

        A word that neither the documents nor the vocabulary has is a name too, unless it looks like an ordinary one.
        """
        embedder, common = self.embedder(), max(_FEW_HOLDERS, int(_COMMON_SHARE * self.passages))

        def holders(word: str) -> int:
            return len(self._keywords.holders(word, common + 1))

        def is_name(word: str) -> bool:
            if not word.isalpha() or not word.isascii() or embedder.is_name(word):
                return embedder.is_name(word)
            return not embedder.knows(fold(word)) and embedder.capital_odds(word) > _ORDINARY_ODDS and not holders(word)

        def is_key(word: str) -> bool:
            if not word.replace("-", "").isalpha():  # A year or a code, but not "14th".
                return word.isdigit() or sum(map(str.isdigit, word)) > 2
            return embedder.is_name(word) or holders(fold(word)) <= common

        if self.is_foreign(question):  # Its language spells names in its own way, and may give every noun a capital.
            return [name for name in names(question) if name.isdigit()]
        found = (" ".join(filter(is_key, name.split())) for name in names(question, is_name)[:_MOST_NAMES])
        # In another language, a word by itself may be any noun, or a name in another form.
        plain = [word for word in question.split()[:_MOST_NAMES] if word.islower() and not embedder.is_name(word)]
        seems_english = self._is_english() and sum(not self.is_mentioned(word) for word in plain) < 2
        is_english = seems_english or not ONLY_ENGLISH.isdisjoint(words(question))
        if is_english:
            return [name for name in found if len(name) > 2]
        return [name for name in found if name.isdigit() or (" " in name and not any(map(holders, words(name))))]

    def _is_english(self) -> bool:
        """Whether the documents are, in good part."""
        least = min(self.passages // 5 + 1, _MOST_NAMED)
        return any(len(self._keywords.holders(word, least)) == least for word in ("the", "and"))

    def mentioning(self, text: str, where: Where, limit: int) -> list[Source]:
        """The passages that hold these words side by side, or else whose titles do; if at most `limit` do."""
        holders = self._keywords.holders(phrase_term(text), limit + 1)
        if len(holders) > limit:
            holders = self._keywords.holders(phrase_term(text), limit + 1, in_title=True)
        found = (self.source_of(passage, where, (), {}) for passage in holders)
        return list(filter(None, found)) if len(holders) <= limit else []

    def is_mentioned(self, text: str) -> bool:
        return bool(self._keywords.holders(phrase_term(text), 1))

    def about(self, text: str, where: Where, *, openings: bool) -> list[Entry]:
        """The documents whose names hold these words side by side, or whose titles and openings do. None if many."""
        term = phrase_term(text)
        if openings:
            holders = self._keywords.holders(term, _MOST_NAMED + 1)
            rows = self.opened_by(holders) if len(holders) <= _MOST_NAMED else []
        else:
            rows = self.named([term]).get(term, [])
        return self.entries(where, _MOST_NAMED, rows) if rows else []

    def warnings(self, question: str) -> list[str]:
        """What is wrong with the index as a whole, for this question."""
        language = self.embedder().language_warning(question)
        unfinished = "The index is not complete yet: documents are still being read for the first time"
        is_unfinished = bool(self.db.meta("unfinished_ingest"))
        return [f"For this question {language}"] * bool(language) + [unfinished] * is_unfinished

    def respelt(self, text: str) -> tuple[str, dict[str, str]]:
        """`text` with each word replaced that is nowhere in the index, if one a slip away is; and those replacements.

        A word that the embedder knows is no slip.
        """
        spellings: dict[str, str] = {}
        for word in list(dict.fromkeys(_SPELT_WORD.findall(text)))[:_MOST_RESPELT]:
            folded = fold(word)
            if not folded or folded in FUNCTION_WORDS or self.embedder().knows(word):
                continue
            if better := self._keywords.respelt(folded):
                spellings[word] = better.capitalize() if word[0].isupper() else better
        return _SPELT_WORD.sub(lambda word: spellings.get(word[0], word[0]), text), spellings


class KnowledgeBase:
    """Hands out views of an index, and keeps what they need ready between questions. Any thread may call it."""

    def __init__(self, index: Index, cache_bytes: int = 256 * MIB) -> None:
        self.index = index
        self.cache = PartitionCache(cache_bytes)
        self._dense: tuple[str, DenseIndex] | None = None
        self._prepared: dict[Scope, Prepared] = {}  # For that version, the most recently used last.
        self._preparing = threading.Lock()

    @contextmanager
    def view(self, scope: Scope, check: Check = carry_on) -> Iterator[IndexView]:
        """One version of what `scope` holds, for as many reads as a question takes."""
        index = self.index
        with index.readers.snapshot() as db:
            version = db.meta("version")
            with self._preparing:
                if self._dense is None or self._dense[0] != version:
                    self._dense, self._prepared = (version, DenseIndex(db, self.cache, index.layout)), {}
                prepared = self._prepared.pop(scope, None) or Prepared(db, self._dense[1], scope)
                self._prepared = dict([*self._prepared.items(), (scope, prepared)][-_READY_SCOPES:])
            db.check = check  # Only now, since a check may wait.
            yield IndexView(db, prepared, cache(lambda: index.embedder(db)))
