"""Turns text into the words that the keyword index holds, and questions into its terms."""

import re
import unicodedata

from ragserve.index.words import FUNCTION_WORDS, UNSPACED, fold, pairs, variants

_UNSPACED = re.compile(f"[{UNSPACED}]+")
_COMPOUND = re.compile(r"[^\W_]+(?:[-_./:@][^\W_]+)*")
_WORD = re.compile(r"[^\W_]+")
_JOINER = re.compile(r"[-_./:@]")
_MAX_TERMS = 64
_ALPHABETS = (
    "abcdefghijklmnopqrstuvwxyz",
    "абвгдежзиклмнопрстуфхцчшщъыьэюяієґ",
    "αβγδεζηθικλμνξοπρστυφχψω",
    "ابتثجحخدذرزسشصضطظعغفقكلمنهوي",
)


def indexed_words(text: str) -> str:
    """What FTS5 is given for a text. Part of the format: deleting an entry takes the same words again."""
    words = " ".join([fold(text), *variants(text)])
    return _UNSPACED.sub(lambda run: f" {' '.join([*pairs(run[0]), *run[0]])} ", words)


def count_words(*indexed: str) -> int:
    """How many words FTS5 finds in these results of `indexed_words`."""
    return sum(len(_WORD.findall(text)) for text in indexed)


def content_terms(question: str) -> list[str]:
    """The question's words and compounds (`inv-2024-0042`) but for English function words, each once."""
    return [term for term in _terms(question) if term not in FUNCTION_WORDS][:_MAX_TERMS]


def search_terms(question: str) -> list[str]:
    """The content terms, or all of them in a question such as "to be or not to be"."""
    return content_terms(question) or _terms(question)[:_MAX_TERMS]


def phrase_term(text: str) -> str:
    """A term that matches the words of `text` side by side."""
    return _UNSPACED.sub(lambda run: f" {' '.join(pairs(run[0]) or run[0])} ", fold(text))


def is_identifier(term: str) -> bool:
    """Whether a term looks like a reference number, which a person who types it wants matched exactly."""
    return len(term) >= 5 and sum(character.isdigit() for character in term) >= 3


def respellings(word: str) -> list[str]:
    """Every word that is one slip of the finger from `word`, the commonest kinds of slip first."""
    letters = next((alphabet for alphabet in _ALPHABETS if word[0] in alphabet), "")
    cuts = [(word[:at], word[at:]) for at in range(len(word) + 1)]
    swapped = [left + right[1] + right[0] + right[2:] for left, right in cuts if len(right) > 1]
    added = [left + letter + right for left, right in cuts for letter in letters]
    dropped = [left + right[1:] for left, right in cuts if right]
    changed = [left + letter + right[1:] for left, right in cuts if right for letter in letters]
    return list(dict.fromkeys(swapped + added + dropped + changed))


def _terms(question: str) -> list[str]:
    terms = []
    for word in " ".join([phrase_term(question), *map(phrase_term, variants(question))]).split():
        # Python counts the vowel signs of Indic scripts and Thai as punctuation; such words go to FTS5 whole.
        marked = not word.isascii() and any(unicodedata.category(character)[0] == "M" for character in word)
        for compound in [word] if marked else _COMPOUND.findall(word):
            terms += [compound, *_JOINER.split(compound)]
    return [term for term in dict.fromkeys(terms) if term]
