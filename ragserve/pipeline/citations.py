"""Ties each sentence of an answer to the sources that support it, clause by clause."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ragserve.compression.compressor import standalone
from ragserve.compression.sentences import split_sentences
from ragserve.documents.extents import LIST_ITEM
from ragserve.index.words import NEGATION, Stems, content_stems, names, stems, words
from ragserve.pipeline.prompt import MARKER, excerpts_of
from ragserve.records import Citation, Source

_SUPPORTED = 0.6  # The share of a sentence's content words that its sources must hold.
_NEARLY = 0.7
_CLAUSE_END = re.compile(r"[,;:]\s|[，；]|\s(?:and|but|while|whereas)\s")
_NUMBER = re.compile(r"\d+(?:[.,:]\d+)*")
_NEGATION = re.compile(rf"(?i)(?:{NEGATION})(?=((?:\s+\w+){{0,3}}))")


@dataclass(frozen=True)
class _Claim:
    """What a piece of text says. `denied` holds the words that follow a negation."""

    content: Stems
    names: Stems
    numbers: frozenset[str]
    denied: Stems

    @classmethod
    def of(cls, text: str, is_name: Callable[[str], bool]) -> "_Claim":
        return cls(
            content_stems(_NEGATION.sub("", text)),
            frozenset(word for word in words(" ".join(names(text, is_name))) if word.isalpha()),
            frozenset(re.sub(r",(?=\d{3})|\.0+$", "", number).lstrip("0") for number in _NUMBER.findall(text)),
            content_stems(" ".join(_NEGATION.findall(text))),
        )


@dataclass(frozen=True)
class _Evidence:
    """One sentence or row of the source at `index`, with its label and header. `around` has that source's words."""

    index: int
    claim: _Claim
    own_words: frozenset[str]
    label: Stems
    around: frozenset[str]

    def agrees_with(self, said: _Claim, sentence: _Claim) -> bool:
        """A name may stand elsewhere in the source, as with "it", unless this sentence has another in its place."""
        elsewhere = said.names - self.own_words
        rivals = stems(" ".join(self.claim.names - sentence.names)) - self.label
        if not said.numbers <= self.claim.numbers or (elsewhere and (rivals or not elsewhere <= self.around)):
            return False
        if bool(said.denied) == bool(self.claim.denied):
            return True
        return not (said.denied or (self.claim.denied & said.content and not sentence.denied))


def cite(answer: str, sources: Sequence[Source], is_name: Callable[[str], bool]) -> tuple[Citation, ...]:
    """Each clause's names, numbers and negation must agree with a source's sentence. The model's own [1] wins."""
    evidence = [each for index, source in enumerate(sources) for each in _evidence(index, source, is_name)]
    firsts = [excerpt.number for excerpt in excerpts_of(sources)]
    plain = MARKER.sub(lambda marker: " " * len(marker[0]), answer)
    spans, citations = [sentence.span for sentence in split_sentences(plain)] * bool(evidence), []
    for (start, end), (following, _) in zip(spans, [*spans[1:], (len(answer), 0)], strict=False):
        marked = {
            int(n)
            for marker in MARKER.findall(answer, start, following)
            for n in _NUMBER.findall(marker.replace(",", " "))
        }
        preferred = {i for i in range(len(sources)) if {i + 1, max(n for n in firsts if n <= i + 1)} & marked}
        text = LIST_ITEM.sub("", plain[start:end], 1)
        for among in ([each for each in evidence if each.index in preferred], evidence):
            if among and (supporting := _supporting(text, among, is_name)):
                citations.append(Citation(start, end, supporting))
                break
    return tuple(citations)


def _evidence(index: int, source: Source, is_name: Callable[[str], bool]) -> list[_Evidence]:
    sentences = split_sentences(source.text, source.blocks)
    texts = [standalone(source, s) for s in sentences if any(a < s.span[1] and s.span[0] < b for a, b in source.kept)]
    label, around = stems(source.label or source.title), frozenset(words(" ".join(texts)))
    return [_Evidence(index, _Claim.of(text, is_name), frozenset(words(text)), label, around) for text in texts]


def _supporting(text: str, evidence: Sequence[_Evidence], is_name: Callable[[str], bool]) -> tuple[int, ...]:
    sentence, supporting, held = _Claim.of(text, is_name), set[int](), set[str]()
    for clause in _CLAUSE_END.split(text):
        said = _Claim.of(clause, is_name)
        said = _Claim(said.content, sentence.names & set(words(clause)), said.numbers, said.denied)
        shared = [(sum(not stem.isdigit() for stem in said.content & each.claim.content), each) for each in evidence]
        most = max(count for count, _ in shared)
        # A sentence that shares far less is about something else, even if nothing in it disagrees.
        agreeing = [
            (count, each) for count, each in shared if count >= _NEARLY * most and each.agrees_with(said, sentence)
        ]
        count, best = max(agreeing, key=lambda each: (each[0], each[1].index in supporting), default=(0, None))
        if best is None or (count < most and not (said.names or said.numbers)):
            if said.names or said.numbers or most > 1:
                return ()
        elif count > 1 or said.numbers or (count and count == len(said.content)):
            supporting.add(best.index)
            held |= stems(" ".join(best.around))
    return tuple(sorted(supporting)) if len(sentence.content & held) >= _SUPPORTED * len(sentence.content) else ()
