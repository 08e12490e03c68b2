"""The one way from a question to its context: find, rank, choose, and say what is missing.

Stored structure and scores decide. Nothing here depends on the load, so a question always gets the same.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from ragserve.compression import Compressor, kept_text, whole
from ragserve.config import QuestionSettings
from ragserve.context import reading
from ragserve.context.choosing import Selection, choose, table_of, table_rows
from ragserve.context.places import Place, listing, place_of
from ragserve.context.ranking import PLAIN, Ranked, rank, spread
from ragserve.index.words import ONLY_ENGLISH, absent_names, content_stems, held_stems, stem, words
from ragserve.records import Explanation, Message, Query, Scope, Source, Where
from ragserve.retrieval import IndexView, KnowledgeBase
from ragserve.retrieval.finding import Subject, earlier_questions, find, key_of, searched, subject_of
from ragserve.threads import Check, carry_on

NOTHING_FOUND = "Nothing in the documents bears on this question."

_CANDIDATES = 12
_SEVERAL, _SPREAD_SHARE, _OWN_SHARE, _MOST_WORDS = 3, 0.5, 0.8, 24
_ALONE = 0.5  # A message whose best passage has this relevance is understood without the turns before it.
_WEAK = 0.35
# Evidence is nearness and half of relevance. The more passages there are, the better the best matches by chance.
_UNRELATED_AMONG_FEW, _UNRELATED_AMONG_MANY, _RISE_PER_TENFOLD = 0.4, 0.58, 0.15
_MOST_REWORKS, _REWORK_WORDS = 4, 10
_PLEASANTRY_NEARNESS, _ORDER_NEARNESS, _QUESTION_NEARNESS = 0.62, 0.4, 0.6
_REPLIES = {"greeting": "Hello. Ask me about your documents.", "thanks": "You are welcome."}
# A message that finds no evidence is of the kind whose example is nearest to it in meaning, in any language.
_EXAMPLES = {
    "greeting": "Hello | Hi there! | Good morning",
    "thanks": "Thanks | Thank you very much! | OK, great",
    "question": "And for Smith? | What about Spain? | How does it work? | Who do I ask? | What else? | Is it free? | "
    "What is his number? | When did it begin? | How much is it? | Where are they?",
    "rework": "Make it shorter | Explain that more simply | Put that in a table | Write that as a letter | As JSON | "
    "As a list, please | Use bullet points | In one sentence | In Spanish, please | Translate that into English | "
    "Reply in Polish | Are you sure?",
}


@dataclass(frozen=True)
class ContextRequest:
    """A question, the tokens that its passages may take in the model's window, and what its asker may read."""

    question: str
    history: Sequence[Message]
    settings: QuestionSettings
    room_tokens: int
    scope: Scope

    @property
    def is_fixed(self) -> bool:
        """Whether the caller has said how much to retrieve or to keep, so that nothing more may be fetched."""
        return self.settings.keep != "auto" or "top_k" in self.settings.model_fields_set


@dataclass(frozen=True)
class Context:
    """With `reply` set, that is the answer, and the model is not run. The sources lack the names that are `absent`.

    `is_whole` says that they are a whole list or text. They are those of the question `turns_back` before this message,
    which asks to rework the answer to it.

    The evidence may be a `table`, given by one of its passages and the positions of all. Or it may lie in a set among
    `may_be_a_set` documents, as when a word of the question `names_several`. Then what is `asked`, after the `earlier`
    questions, may be answered by a result that is `computed`. That outdates the `gaps`: warnings of what sources lack.
    """

    explanation: Explanation
    sources: tuple[Source, ...] = ()
    warnings: tuple[str, ...] = ()
    reply: str | None = None
    retrieved_tokens: int = 0
    absent: tuple[str, ...] = ()
    gaps: tuple[str, ...] = ()
    is_whole: bool = False
    turns_back: int = 0
    asked: str = ""
    earlier: str = ""
    table: tuple[Source, range] | None = None
    may_be_a_set: int = 0
    names_several: bool = False
    computed: str = ""
    is_name: Callable[[str], bool] = field(default=lambda word: False, compare=False)
    search_s: float = field(default=0.0, compare=False)


class ContextBuilder:
    """Holds no state of its own, so any thread may call it."""

    def __init__(self, knowledge: KnowledgeBase, compressor: Compressor, check: Check = carry_on) -> None:
        self._knowledge, self._compressor, self._check = knowledge, compressor, check

    def build(self, request: ContextRequest) -> Context:
        with self._knowledge.view(request.scope, self._check) as view:
            if not view.count(where := request.settings.where):
                cause = f"No document matches where={where!r}; ragserve info lists them"
                return _nothing(cause if view.documents else "The index is empty; ingest some documents")
            context = self._build(view, request, _MOST_REWORKS)
            warnings = tuple(dict.fromkeys([*context.warnings, *view.warnings(request.question)]))
            return replace(context, warnings=warnings, is_name=view.embedder().is_name, search_s=view.search_s)

    def _build(self, view: IndexView, request: ContextRequest, reworks: int) -> Context:
        settings, earlier = request.settings, earlier_questions(request.history)
        place = place_of(view, request.question, settings.where)
        if place.wants_listing:
            return Context(Explanation("documents"), reply=listing(view, place, settings.where))
        if place.missing:
            return _nothing(f"No document is named {place.missing}; ragserve info lists them")

        is_foreign = view.is_foreign(request.question)
        question, respelt = (request.question, {}) if is_foreign else view.respelt(request.question)
        warnings = [f'"{typed}" is not in the documents, and was read as "{read}"' for typed, read in respelt.items()]
        subject = subject_of(view, question, settings.where)
        query = Query(question, where=settings.where, documents=tuple(entry.document for entry in place.files))
        found = find(view, query, subject, request.history, settings.top_k if request.is_fixed else _CANDIDATES)
        asked = subject.asked if subject.is_stated else question

        is_scored = not is_foreign or self._compressor.reads_across_languages
        ranked = alone = rank(self._compressor, asked, found.candidates[: 3 if earlier else None], is_scored)
        if context := self._converse(view, request, place, alone.relevance, reworks):
            return context
        if earlier:
            ranked = rank(self._compressor, f"{earlier} {asked}", found.candidates, is_scored)
        evidence = found.nearness + (ranked.relevance if ranked.is_scored else found.nearness / 2) / 2

        is_open = not (request.is_fixed or place.files or place.pages or place.wants_summary or subject.is_stated)
        carried = earlier if earlier and alone.relevance < _ALONE else None
        names_several = is_open and _names_several(view, question, settings.where)
        is_of_several = names_several or bool(settings.where)
        set_size = _set_size(view, question, settings.where, subject, ranked, is_of_several) if is_open else 0
        lead = Context(
            Explanation("fact"), asked=asked, earlier=earlier, may_be_a_set=set_size, names_several=names_several
        )
        into = Selection(self._compressor, request.room_tokens)
        if request.is_fixed or not reading.read_place(view, place, ranked, settings.where, bool(earlier), into):
            # Across languages even the answer is less near, so there the bar stays low.
            bar = _UNRELATED_AMONG_FEW + _RISE_PER_TENFOLD * math.log10(max(view.passages / 100, 1)) * ranked.is_scored
            if evidence < min(bar, _UNRELATED_AMONG_MANY) and not (place.pinned or earlier or subject.is_stated):
                return replace(lead, reply=NOTHING_FOUND) if names_several else _nothing()
            self._choose(view, request, asked, ranked, into)
            if request.is_fixed and (place.pages or place.wants_summary):
                into.warnings.append("The model saw only a search's best passages; leave top_k and keep unset for more")
            said, shown = content_stems(question), held_stems(" ".join(map(kept_text, into.kept.values())))
            is_new_subject = len(said) > 2 and not said & shown  # Then the turns before it only seem to explain it.
            if (
                ranked.is_scored
                and into.kind != "aggregate"
                and (alone if is_new_subject else ranked).relevance < _WEAK
            ):
                warnings.append("The evidence is weak, so the documents may not hold the answer")
        if not (sources := into.in_reading_order()):
            return _nothing(*into.warnings)

        absent = absent_names(view.key_names(question), [(source.label, kept_text(source)) for source in sources])
        # Beside a plain answer, small letters are another wording. In a named document, capitals are a term, as USD is.
        is_plain, is_named = alone.relevance >= PLAIN, subject.is_stated or any(map(str.isalpha, subject.names))
        absent = [
            name
            for name in absent
            if not ((name.islower() and is_plain) or (name.isupper() and name.isalpha() and is_named))
        ]
        gaps = (*into.warnings, *(f"No passage that the model saw mentions {name}" for name in absent))
        where = place.shown(subject.documents if subject.is_stated else ())
        reasons = tuple(into.reasons[key_of(source)] for source in sources)
        explanation = Explanation(into.kind, carried, where, found.searches, reasons)
        retrieved = list({source.text for source in (*found.candidates[: settings.top_k], *sources)})
        tokens = sum(self._compressor.count_tokens(retrieved))
        may_compute = into.kind in ("fact", "aggregate") and not request.is_fixed
        best = key_of(ranked.passages[0]) if ranked.passages else None
        tables = (
            s
            for s in sources
            if may_compute and table_rows(s) and (into.kind == "aggregate" or key_of(s) == best or not s.score)
        )
        table = next(tables, None)
        return replace(
            lead,
            explanation=explanation,
            sources=sources,
            warnings=(*warnings, *gaps),
            gaps=gaps,
            retrieved_tokens=tokens,
            absent=tuple(absent),
            is_whole=into.kind in ("list", "summary"),
            table=(table, table_of(view, table)) if table else None,
        )

    def _converse(
        self, view: IndexView, request: ContextRequest, place: Place, relevance: float, reworks: int
    ) -> Context | None:
        """A pleasantry gets a reply, and a request to rework the last answer gets that answer's context again."""
        message, history = request.question.strip(), request.history
        # An order can match a passage by chance, as "write that as an email" does a chapter on email.
        is_an_order = ONLY_ENGLISH.isdisjoint(words(message)[:1]) and message[-1:] not in "?？"
        if place.files or place.pages or relevance >= (PLAIN if is_an_order else _ALONE):
            return None
        kind, nearness = view.nearest_example(message, {kind: own.split(" | ") for kind, own in _EXAMPLES.items()})
        if kind in _REPLIES and nearness >= _PLEASANTRY_NEARNESS and message[-1:] not in "?？":
            return Context(Explanation("greeting"), reply=_REPLIES[kind])
        is_rework = (
            kind == "rework"
            and nearness >= (_ORDER_NEARNESS if is_an_order else _QUESTION_NEARNESS)
            and len(words(message)) <= _REWORK_WORDS
        ) or (place.wants_summary and not place.topic)
        last = max((index for index, turn in enumerate(history) if turn.role == "user"), default=None)
        if last is None or not (is_rework and reworks):
            return None
        question = searched(history[last].content)
        context = self._build(view, replace(request, question=question, history=history[:last]), reworks - 1)
        explanation = replace(context.explanation, kind="rework", subject=context.explanation.subject or question)
        context = replace(context, explanation=explanation, table=None, may_be_a_set=0)
        return replace(context, turns_back=context.turns_back + 1) if context.sources else None

    def _choose(self, view: IndexView, request: ContextRequest, asked: str, ranked: Ranked, into: Selection) -> None:
        keep, passages = request.settings.keep, ranked.passages
        if keep != "auto":
            kept = map(whole, passages) if keep == 1 else self._compressor.keep_share(asked, passages, float(keep))
            into.keep(list(kept), f"within keep={keep:g}")
        elif passages:
            # In a conversation, what plainly answers may answer the question before.
            sureness = None if earlier_questions(request.history) else ranked.relevance
            ranked = ranked if request.is_fixed else spread(view, asked, request.settings.where, ranked)
            choose(view, asked, ranked, into, may_grow=not request.is_fixed, sureness=sureness)


def passages_in(
    view: IndexView, compressor: Compressor, document: str, question: str, room_tokens: int
) -> list[Source]:
    """The context for a question that is put to one document, the best passage first."""
    found = find(view, Query(question, documents=(document,)), Subject((), question), (), _CANDIDATES)
    if not found.candidates:
        return []
    is_scored = not view.is_foreign(question) or compressor.reads_across_languages
    ranked = spread(view, question, None, rank(compressor, question, found.candidates, is_scored))
    ranked = replace(ranked, passages=[source for source in ranked.passages if source.document == document])
    choose(view, question, ranked, into := Selection(compressor, room_tokens), may_grow=True, sureness=ranked.relevance)
    return list(into.kept.values())


def _set_size(
    view: IndexView, question: str, where: Where, subject: Subject, ranked: Ranked, is_of_several: bool
) -> int:
    """How many documents there are, if several share the evidence, or if the question or `where` names several."""
    shares = defaultdict[str, float](float)
    for source in ranked.passages:
        shares[source.document] += source.score
    if (count := view.count(where)) < 2 or not shares:
        return 0
    share = shares[best := max(shares, key=shares.__getitem__)]
    named = (view.about(word, where, openings=False) for word in words(question) if stem(word) in subject.names)
    is_about_one = share > _OWN_SHARE and any([best] == [entry.document for entry in own] for own in named)
    is_spread = share < _SPREAD_SHARE and len(shares) >= _SEVERAL
    return count if is_spread or (is_of_several and not is_about_one) else 0


def _names_several(view: IndexView, question: str, where: Where) -> bool:
    said = [word for word in words(question) if content_stems(word) and not word.isdigit()][:_MOST_WORDS]
    return any(len(view.about(word, where, openings=False)) >= _SEVERAL for word in said)


def _nothing(*warnings: str) -> Context:
    return Context(Explanation("fact"), (), warnings, NOTHING_FOUND)
