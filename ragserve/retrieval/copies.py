"""Folds the copies of a passage into one result."""

from dataclasses import replace
from pathlib import PurePath

from ragserve.index.words import fold
from ragserve.records import Source

_DISTINCTIVE_CHARS = 200  # Shorter texts may be equal by chance, and say different things under their headings.
_SHARED = 0.8
_DECORATION = "\"'“”‘’«»„()[]*_#>.,;:!?•–—"


class DistinctSources:
    """Texts are copies if they differ only in case, spacing and punctuation, or by a little that one adds at an end.

    One changed word is never a copy: it may be the amount, the name or the "not" that the question is about.
    """

    def __init__(self) -> None:
        self.sources: list[Source] = []
        self._texts: list[str] = []
        self._by_word: dict[str, list[int]] = {}

    def add(self, source: Source) -> None:
        words = [word for each in fold(source.text).split() if (word := each.strip(_DECORATION)) not in ("", "-")]
        text = f" {' '.join(words).replace('’', chr(39))} "
        # A copy holds the middle word of the other, so few pairs need to be compared.
        for index in sorted({index for word in {"", *words} for index in self._by_word.get(word, ())}):
            first, (short, long) = self.sources[index], sorted((text, self._texts[index]), key=len)
            same_place = len(short) >= _DISTINCTIVE_CHARS or _headings(first) == _headings(source)
            if same_place and len(short) >= _SHARED * len(long) and short in long:
                kept = source if len(text) > len(self._texts[index]) else first
                files = {first.source, source.source, *first.also_in, *source.also_in} - {kept.source}
                self.sources[index] = replace(kept, score=first.score, also_in=tuple(sorted(files)))
                self._texts[index] = long
                return
        self._by_word.setdefault(words[len(words) // 2] if words else "", []).append(len(self.sources))
        self.sources.append(source)
        self._texts.append(text)


def _headings(source: Source) -> list[str]:
    """The title without the file's name, which is all that differs between renamed copies."""
    path = PurePath(source.source)
    return [heading for heading in source.title.split(" > ") if heading not in (path.stem, path.name)]
