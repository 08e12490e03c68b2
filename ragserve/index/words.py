"""What counts as the same word, for the keyword index and for everything that compares a question with a text."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache

import snowballstemmer

Stems = frozenset[str]

# Kana, Han, Hangul, Thai, Lao, Myanmar and Khmer: scripts in which spaces do not mark where each word ends.
UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005-\u3007\u3041-\u30fa\u30fc-\u30ff\u3400-\u4dbf\u4e00-\u9fff"
    "\uac00-\ud7a3\U00020000-\U000323af"
)
FUNCTION_WORDS = frozenset(
    """a about also am an and any anything are as at be been being but by can could d did do does for from had has
    have he her him his how i if in into is it its ll m me my of on or our please re s she should so some something t
    tell than that the their them then there these they this those to ve was we were what whats when where which who
    whom whose why will with would you your""".split()  # noqa: SIM905
)
ONLY_ENGLISH = frozenset(word for word in FUNCTION_WORDS if word.startswith(("th", "wh"))) | {"how", "does", "and"}
"""Function words that other languages do not have by chance, as German has "was"."""
NEGATION = r"\b(?:not?|never|cannot|neither|nor|without|nicht|kein\w*|nie|ohne|pas|jamais|sans|nunca)\b|n['’]t\b"

# Marks that people leave out when they type: accents, and the vowel points of Hebrew and Arabic. Those of Indic
# scripts, Thai and kana are part of the spelling.
_OPTIONAL_MARKS = re.compile("[\u0300-\u036f\u0591-\u05bd\u05bf\u05c1\u05c2\u05c7\u0640\u064b-\u065f\u0670]")
# Letters that Unicode does not take apart, and those that Arabic and Persian keyboards give differently.
_LETTERS = str.maketrans(dict(zip("ıłøđðħŧةىیکٱ", "iloddhtهييكا", strict=True)) | {"æ": "ae", "œ": "oe", "þ": "th"})
_SYMBOL_NAME = re.compile(r"(?<![^\W_])([a-z]{1,8}\+\+|[a-z]#)(?![a-z+#])")
_WORD = re.compile(rf"(?:[^\W_{UNSPACED}]|[\u0900-\u0963\u0966-\u0dff])+|[{UNSPACED}]+")
_UNSPACED_RUN = re.compile(f"[{UNSPACED}]+")
_CAMEL_HUMP = re.compile(r"(?=[A-Z][a-z])(?:(?<=[a-z])|(?<=[A-Z]{2})(?=.[a-z]{2}))")
_HUMPED = re.compile(r"\b[A-Za-z][a-z]*+[A-Z]\w+")
_JOINED = re.compile(r"\b[^\W_]++(?:[-_/][^\W_]++|\.\d{3,}+)+")
_SPACED_CODE = re.compile(
    r"\b(?:([a-z]{1,4}) )?([a-z]{0,4}\d[^\W_]*+(?:[ -]\d[^\W_]*+){0,4})( (?-i:[A-Z]{2,3})\b)?", re.IGNORECASE
)
_SEPARATOR = re.compile(r"[-_./ ]")
_CACHED_TEXTS = 64  # One question compares the same few passages again and again.
_LONGEST_WORD = 64  # Which bounds the bytes that the cache of stems holds.
_NAME_WORD = re.compile(r"[^\W_]+(?:[-./&'’][^\W_]+)*[+#]*")
_YEAR = re.compile(r"(?:(?<!\d)|(?<=Q\d))(?:19|20)\d\d(?!\d)")
_PERIOD = re.compile(r"(?:[A-Za-z]{1,2}\d?\W?)?(?:19|20)\d\d")  # As in FY2022.
_POSSESSIVE = re.compile(r"['’]s$")
_SENTENCE_START = re.compile(r"(?:^|[.!?:]\s|\n)\W*\Z")
_COMPOUND = re.compile(r"[^\W_]+(?:[-_./:@][^\W_]+)*")
_TOKEN = re.compile(r"[^\W_]+")
_JOINER = re.compile(r"[-_./:@]")
_MAX_TERMS = 64
_ALPHABETS = (
    "abcdefghijklmnopqrstuvwxyz",
    "абвгдежзиклмнопрстуфхцчшщъыьэюяієґ",
    "αβγδεζηθικλμνξοπρστυφχψω",
    "ابتثجحخدذرزسشصضطظعغفقكلمنهوي",
)


def fold(text: str) -> str:
    """`text` without case or accents, and with `C#` and `C++` spelt out so that they stay apart from `C`."""
    if not text.isascii():
        bare = _OPTIONAL_MARKS.sub("", unicodedata.normalize("NFKD", unicodedata.normalize("NFKC", text).casefold()))
        text = unicodedata.normalize("NFC", bare).translate(_LETTERS)
    if "#" not in text and "++" not in text:
        return text.lower()
    return _SYMBOL_NAME.sub(lambda name: name[0].replace("#", "sharp ").replace("++", "plusplus "), text.lower())


def variants(text: str) -> list[str]:
    """Other ways to type the identifiers in `text`, folded: with no separators, and `camelCase` as words."""
    found = [apart for word in _HUMPED.findall(text) if (apart := _CAMEL_HUMP.sub(" ", word)) != word]
    joined = _JOINED.findall(text)
    for before, code, after in _SPACED_CODE.findall(text):
        joined += [code] if " " in code else []
        joined += [before + code] if before and before.lower() not in FUNCTION_WORDS else []
        joined += [code + after] if after else []
    return [*map(fold, found), *(fold(_SEPARATOR.sub("", each)) for each in joined)]


def pairs(run: str) -> list[str]:
    """Each pair of neighbouring characters, which stand in for the words of an unspaced script."""
    return [run[start : start + 2] for start in range(len(run) - 1)]


def words(text: str) -> list[str]:
    """The folded words of `text`, in order."""
    found = _WORD.findall(fold(text))
    if text.isascii():
        return found
    return [part for word in found for part in (_UNSPACED_RUN.match(word) and pairs(word)) or [word]]


def stem(word: str) -> str:
    """Of a folded word, by the rules for English, which leave most others alone. Numbers and codes stay whole."""
    if not word.isalpha() or len(word) > _LONGEST_WORD:
        return word.lstrip("0") or word
    return _english_stem(word)


@lru_cache(maxsize=8192)
def _english_stem(word: str) -> str:
    return str(snowballstemmer.stemmer("english").stemWord(word))  # A stemmer has state, so threads cannot share one.


@lru_cache(_CACHED_TEXTS)
def stems(text: str) -> Stems:
    return frozenset(map(stem, words(text)))


@lru_cache(_CACHED_TEXTS)
def held_stems(text: str) -> Stems:
    """The stems by which `text` can be asked for: its own, and those of its identifiers without separators."""
    return stems(text).union(map(stem, words(" ".join(variants(text)))))


@lru_cache(_CACHED_TEXTS)
def content_stems(text: str) -> Stems:
    return frozenset(stem(word) for word in words(text) if word not in FUNCTION_WORDS)


@lru_cache(_CACHED_TEXTS)
def phrase(text: str) -> str:
    """A form in which `phrase(part) in phrase(whole)` says that the words of `part` stand together in `whole`."""
    return f" {' '.join(map(stem, words(text)))} "


def forget_texts() -> None:
    for cached in (_english_stem, stems, held_stems, content_stems, phrase):
        cached.cache_clear()


def names(text: str, is_name: Callable[[str], bool] = lambda word: False) -> list[str]:
    """Runs of capitalised words and codes, such as `Tom Okafor`, `Model 3` and `INV-42`, as written; and years.

    `is_name` knows names in any case. A word that opens a sentence has a capital anyway, so that alone makes it none.
    """
    runs: list[tuple[int, int]] = []
    for match in _NAME_WORD.finditer(text):
        word = _POSSESSIVE.sub("", match[0])
        if _PERIOD.fullmatch(word):
            continue
        joins = bool(runs) and text[runs[-1][1] : match.start()] == " "
        is_code = any(map(str.isdigit, word)) and (joins or any(map(str.isalpha, word)))
        opens = word.istitle() and _SENTENCE_START.search(text, max(match.start() - 8, 0), match.start())
        is_plain = FUNCTION_WORDS.issuperset(words(word)) and not (
            joins and len(word) == 1 and word.isupper() and word != "I"
        )
        if is_code or (not is_plain and ((word[0].isupper() and not opens) or is_name(word))):
            runs.append((runs.pop()[0] if joins else match.start(), match.start() + len(word)))
    return list(dict.fromkeys([*(text[start:end] for start, end in runs), *_YEAR.findall(text)]))


def absent_names(wanted: Iterable[str], texts: Sequence[tuple[str, str]]) -> list[str]:
    """Those of the names whose words stand together in no line of these texts, each of which has a label."""
    lines = [f"{label} {line}" for label, text in texts for line in re.split(r"\n(?![a-z])", text)]
    held = [{*words(line), *variants(line), *_YEAR.findall(line)} for line in lines]

    def is_held(name: str) -> bool:
        joined = "".join(own := words(name))
        return any(joined in line or all(line & {word, f"{word}s"} for word in own) for line in held)

    return [name for name in wanted if not is_held(name)]


def indexed_words(text: str) -> str:
    """What FTS5 is given for a text. Part of the format: deleting an entry takes the same words again."""
    words = " ".join([fold(text), *variants(text)])
    return _UNSPACED_RUN.sub(lambda run: f" {' '.join([*pairs(run[0]), *run[0]])} ", words)


def count_words(*indexed: str) -> int:
    """How many words FTS5 finds in these results of `indexed_words`."""
    return sum(len(_TOKEN.findall(text)) for text in indexed)


def content_terms(question: str) -> list[str]:
    """The question's words and compounds (`inv-2024-0042`) but for English function words, each once."""
    return [term for term in _terms(question) if term not in FUNCTION_WORDS][:_MAX_TERMS]


def search_terms(question: str) -> list[str]:
    """The content terms, or all of them in a question such as "to be or not to be"."""
    return content_terms(question) or _terms(question)[:_MAX_TERMS]


def phrase_term(text: str) -> str:
    """A term that matches the words of `text` side by side."""
    return _UNSPACED_RUN.sub(lambda run: f" {' '.join(pairs(run[0]) or run[0])} ", fold(text))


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
