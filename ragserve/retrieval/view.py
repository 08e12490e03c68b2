"""One version of the index as one scope sees it, with every read. It lasts as long as its snapshot."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from sqlite3 import Connection

from ragserve.documents import clean_text
from ragserve.records import DocumentInfo, ExtentKind, Query, Source
from ragserve.retrieval.binding import NamedEmbedder
from ragserve.retrieval.catalogue import Entry, Outlined
from ragserve.retrieval.originals import Original
from ragserve.retrieval.search import Ranking, Search
from ragserve.retrieval.terms import content_terms, phrase_term
from ragserve.words import FUNCTION_WORDS, fold, stem, words

_RELATED_NEARNESS = 0.2
_SPELT_WORD = re.compile(r"(?<![\w./@-])[^\W\d_]{5,24}(?![\w/@-]|\.\w)")
_MOST_RESPELT = 12
_MOST_WEIGHED = 64
_MOST_NAMED = 2000
_ANYWHERE = range(2**62)


@dataclass(frozen=True)
class Findings:
    """What a search of this `version` found for `text`, which is the query with its misspellings put right.

    `nearness` is that of the nearest passage, from 0 for unrelated texts to 1. `is_related` is a first judgement, made
    without the scorer: it errs towards yes.
    """

    query: Query
    version: str
    text: str
    sources: list[Source]
    nearness: float
    is_related: bool


class IndexView:
    """`version` names what it shows: two views with the same give the same results."""

    def __init__(self, db: Connection, version: str, search: Search, embedder: Callable[[], NamedEmbedder]) -> None:
        self.version = version
        self.documents, self.passages = search.catalogue.documents, search.keywords.passages
        self._db, self._catalogue, self._search, self.embedder = db, search.catalogue, search, embedder

    def find(self, queries: Sequence[Query], *, respell: bool = True) -> list[Findings]:
        if not self.documents:
            return [Findings(query, self.version, query.text, [], 0.0, False) for query in queries]
        asked = [replace(query, text=clean_text(query.text)) for query in queries]
        if respell:
            asked = [replace(query, text=self._respelt(query)) for query in asked]
        texts = list(dict.fromkeys(query.text for query in asked if query.mode != "keyword"))
        vectors = dict(zip(texts, self.embedder().model.embed_queries(texts), strict=True)) if texts else {}
        rankings = self._search.run(self._db, asked, vectors)
        return [self._judged(*each) for each in zip(queries, asked, rankings, strict=True)]

    def rarities(self, text: str) -> dict[str, float]:
        """The stems of the content words of `text`, each with how much it says of a passage to hold it."""
        content = [word for word in dict.fromkeys(words(text)) if word not in FUNCTION_WORDS][:_MOST_WEIGHED]
        return {stem(word): self._search.keywords.rarity(self._db, word) for word in content}

    def mentioning(self, text: str, where: str | None, limit: int, *, in_title: bool = False) -> list[Source]:
        """The passages that hold these words side by side, or none if more than `limit` do."""
        holders = self._search.keywords.holders(self._db, phrase_term(text), limit + 1, in_title=in_title)
        found = (self._catalogue.source_of(self._db, passage, where, (), {}) for passage in holders)
        return list(filter(None, found)) if len(holders) <= limit else []

    def is_mentioned(self, text: str) -> bool:
        return bool(self._search.keywords.holders(self._db, phrase_term(text), 1))

    def named(self, text: str, where: str | None) -> list[Entry]:
        """The documents whose names share a word with `text`. If they are many, those that share its rarest."""
        groups = sorted(self._catalogue.named(self._db, content_terms(text)).values(), key=len)
        rows = list(dict.fromkeys(row for group in groups for row in group))[:_MOST_NAMED]
        return self._catalogue.entries(self._db, where, _MOST_NAMED, rows) if rows else []

    def entries(self, where: str | None, limit: int) -> list[Entry]:
        """The latest ingested first."""
        return self._catalogue.entries(self._db, where, limit)

    def listing(self) -> list[DocumentInfo]:
        return self._catalogue.listing(self._db)

    def original(self, name: str, *, shown_first: bool = False) -> Original | None:
        """An upload may have the name under which a file of the drive is shown. `shown_first` prefers that file."""
        return self._catalogue.original(self._db, name, shown_first=shown_first)

    def count(self, where: str | None) -> int:
        return self._catalogue.count(self._db, where) if where else self.documents

    def outline(self, document: str, limit: int, page: int | None = None, within: range = _ANYWHERE) -> list[Outlined]:
        return self._catalogue.outline(self._db, document, limit, page, within)

    def extents(self, document: str, position: int) -> dict[ExtentKind, range]:
        return self._catalogue.extents(self._db, document, position)

    def with_line(self, document: str, opening: str, limit: int) -> list[Source]:
        return self._catalogue.with_line(self._db, document, opening, limit)

    def read(self, document: str, positions: Iterable[int]) -> list[Source]:
        """Those of the positions that the document has, in order."""
        return self._catalogue.read(self._db, document, positions)

    def language_warning(self, text: str) -> str | None:
        return self.embedder().language_warning(text)

    def _respelt(self, query: Query) -> str:
        """Replaces each word that is nowhere in the index, if a word one slip away is."""
        spellings: dict[str, str] = {}
        for word in list(dict.fromkeys(_SPELT_WORD.findall(query.text)))[:_MOST_RESPELT]:
            folded = fold(word)
            if not folded or folded in FUNCTION_WORDS or (query.mode != "keyword" and self.embedder().knows(folded)):
                continue
            if better := self._search.keywords.respelt(self._db, folded):
                spellings[word] = better.capitalize() if word[0].isupper() else better
        return _SPELT_WORD.sub(lambda word: spellings.get(word[0], word[0]), query.text)

    def _judged(self, query: Query, asked: Query, ranking: Ranking) -> Findings:
        """A query is unrelated if no passage is near it in meaning, and most of its words are nowhere in the index."""
        nearness = 0.0 if query.mode == "keyword" else self.embedder().nearness(ranking.similarity)
        is_related = query.mode != "hybrid" or bool(query.where) or ranking.is_named or nearness >= _RELATED_NEARNESS
        if not is_related:
            terms = content_terms(asked.text)
            is_related = sum(bool(self._search.keywords.holders(self._db, term, 1)) for term in terms) >= len(terms) / 2
        return Findings(query, self.version, asked.text, ranking.sources, nearness, is_related)
