"""Reads numbers, money, percentages, times and dates as people type them."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from typing import Self

from dateutil import parser
from text_to_num import alpha2digit

_DIGITS = r"\d+(?:[.,'’]\d+|[ \u00a0\u202f]\d{3}(?!\d))*|\.\d+"
_SIGN = r"(?:[A-Z]{0,2}[$€£¥₹]|[A-Z]{3}(?= ))"
_SCALES = {"k": 1e3, "thousand": 1e3, "mn": 1e6, "million": 1e6, "bn": 1e9, "billion": 1e9}
_LETTERS = {"m": 1e6, "mm": 1e6, "b": 1e9}  # After a currency, or as capitals: "200 m" is a length.
_AMOUNT = re.compile(
    rf"""(?x) (?P<lead> [-−–+(]? \s* (?P<sign>{_SIGN})? \s* [-−(]? ) (?P<digits>{_DIGITS}) (?P<power>[eE][-+]?\d\d?)?
    (?:st|nd|rd|th)? \s* (?P<scale>(?:(?i:{"|".join(_SCALES)})|(?(sign)(?i:mm|[mb])|[MB]))\b)?
    \s* (?P<unit>[^\d\s()\[*.,-]{{1,8}})?
    \.? \s* (?P<tail>[-)])? \s* (?:[(\[*].*)?"""
)
_IN_TEXT = re.compile(rf"(?<![\w.])(?:(?<!\S)-)?{_SIGN}?(?:{_DIGITS})(?i: ?(?:{'|'.join(_SCALES)})|[a-z]{{1,3}})?\b")
_GROUPED = re.compile(r"\d*|[1-9]\d{0,2}(?:\D\d{2,3})*\D\d{3}")
_DURATION = re.compile(r"\d+(?::[0-5]\d){1,2}(?:\.\d+)?")
MONTHS = {name.lower(): names[0].lower() for names in parser.parserinfo.MONTHS for name in names}
"""Each name of a month, with its shortest."""
_MONTH = f"(?:{'|'.join(MONTHS)})"
_DAY = r"\d\d?(?:st|nd|rd|th)?(?![\d:])"
_DATE = re.compile(
    rf"""(?ix) \b (?: \d{{4}} (?:[-/.]\d\d?[-/.]\d\d? | -\d\d(?!-)) (?!\d)
    | (?P<first>\d\d?) (?P<mark>[-/.]) (?P<second>\d\d?) (?P=mark) (?:\d{{4}}|\d\d) \b
    | (?:{_DAY} \.? [ -] (?:(?:day\ )?of\ )?)? {_MONTH} \b \.? (?:[ -]{_DAY})? (?:,?[ -]\d{{4}}\b)? )"""
)
# A part of a date that comes out the same under both of these was in the text.
_DEFAULTS = (datetime(2000, 1, 1), datetime(2004, 3, 2))
UNKNOWN = "?"


@dataclass(frozen=True)
class Amount:
    """`unit` is its currency or the word after it, or the colons of a length of time, which counts its last part."""

    value: float
    unit: str = ""


@dataclass(frozen=True)
class Notation:
    """How a column writes its values. None means that nothing shows it."""

    has_decimal_comma: bool | None = None
    is_day_first: bool | None = None

    @classmethod
    def of(cls, cells: Iterable[str], otherwise: "Notation | None" = None) -> Self:
        """1.234 and 03/04/2024 can be read in two ways, so the cells that can be read in only one decide."""
        commas = days = 0
        for cell in cells:
            if (date := _DATE.match(cell)) and date["first"]:
                days += (int(date["second"]) <= 12) - (int(date["first"]) <= 12 and date["mark"] != ".")
            elif amount := _AMOUNT.fullmatch(cell):
                commas += (_plain(amount["digits"], ",") is not None) - (_plain(amount["digits"], ".") is not None)
                commas += bool(re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}\s?(?:€|EUR)", cell))  # Prices have two decimals.
        otherwise = otherwise or cls()
        return cls(commas > 0 if commas else otherwise.has_decimal_comma, days > 0 if days else otherwise.is_day_first)

    def amount(self, cell: str) -> Amount | None:
        if _DURATION.fullmatch(cell):
            return Amount(
                sum(float(part) * 60**power for power, part in enumerate(cell.split(":")[::-1])), ":" * cell.count(":")
            )
        if not (found := _AMOUNT.fullmatch(re.sub(r"(?<=\d)[.,/][-–]+", "", cell))):  # The dash in 40.- is no minus.
            return None
        marks = ",." if self.has_decimal_comma else ".,"
        if not (digits := _plain(found["digits"], marks[0]) or _plain(found["digits"], marks[1])):
            return None
        scale = (_SCALES | _LETTERS)[found["scale"].lower()] if found["scale"] else 1
        is_negative = found["tail"] == "-" or not set(found["lead"]).isdisjoint("-−–(")
        value = float(digits + (found["power"] or "")) * scale
        return Amount(-value if is_negative else value, found["sign"] or found["unit"] or "")

    def date(self, text: str) -> str | None:
        """The first in `text`, as YYYY-MM-DD with `UNKNOWN` for each digit that it does not give."""
        found = _DATE.search(text[:100])
        return found and _iso(found[0], bool(self.is_day_first and found["first"]))

    def dates_in(self, text: str) -> Iterator[tuple[re.Match[str], str]]:
        return ((found, date) for found in _DATE.finditer(text) if (date := self.date(found[0])))

    def numbers_in(self, text: str) -> Iterator[tuple[re.Match[str], float]]:
        return ((found, amount.value) for found in _IN_TEXT.finditer(text) if (amount := self.amount(found[0])))


def in_digits(text: str) -> str:
    """With the numbers that are spelt out in English as digits. In "5 million", the word is a scale."""
    parts = re.split(rf"(?i)(\d ?(?:{'|'.join(_SCALES)})\b)", text)
    return "".join(part if index % 2 else alpha2digit(part, "en", 0.0) for index, part in enumerate(parts))


def written(value: float, unit: str = "") -> str:
    """Without the dust that adding fractions leaves."""
    if unit.startswith(":"):
        more, last = divmod(round(value, 3), 60)
        first = f"{more // 60:.0f}:{more % 60:02.0f}" if unit == "::" else f"{more:.0f}"
        return f"{first}:{last:06.3f}".rstrip("0").rstrip(".")
    digits = f"{abs(value):,.4f}".rstrip("0").rstrip(".") if not 0 < abs(value) < 0.01 else f"{abs(value):.4g}"
    if re.fullmatch(r"[A-Z]{0,2}[$€£¥₹]", unit):
        return "-" * (value < 0) + unit + digits + "0" * (digits[-2:-1] == ".")
    return "-" * (value < 0) + digits + " " * (unit not in ("", "%")) + unit


def _plain(digits: str, decimal_mark: str) -> str | None:
    """As `float` reads them, or None if they make no number with that mark."""
    whole, _, fraction = digits.partition(decimal_mark)
    is_valid = _GROUPED.fullmatch(whole) and (fraction.isdecimal() or not fraction)
    return f"{re.sub(r'[^0-9]', '', whole)}.{fraction}0" if is_valid else None


@lru_cache(maxsize=2048)
def _iso(text: str, is_day_first: bool) -> str | None:
    try:
        one, other = (parser.parse(text, default=each, dayfirst=is_day_first, fuzzy=True).date() for each in _DEFAULTS)
    except (ValueError, OverflowError):
        return None
    parts = zip(one.isoformat().split("-"), other.isoformat().split("-"), strict=True)
    return "-".join(part if part == same else UNKNOWN * len(part) for part, same in parts)
