"""A number as Excel's format for it shows it."""

import math
import re
from collections.abc import Sequence
from datetime import datetime, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from functools import lru_cache
from operator import eq, ge, gt, le, lt, ne

from ragserve.documents.blocks import TypedCell

# The formats that Excel knows by number and never writes out. Those from 27 up are East Asian dates.
BUILT_IN_FORMATS = (
    {1: "0", 2: "0.00", 3: "#,##0", 4: "#,##0.00", 9: "0%", 10: "0.00%", 11: "0.00E+00", 12: "# ?/?", 13: "# ??/??"}
    | dict.fromkeys((5, 6, 37, 38, 41, 42), "#,##0;(#,##0)")
    | dict.fromkeys((7, 8, 39, 40, 43, 44), "#,##0.00;(#,##0.00)")
    | dict.fromkeys((14, 22, *range(27, 32), 36, *range(50, 59)), "yyyy-mm-dd")
    | dict.fromkeys((18, 19, 20, 21, *range(32, 36), 45), "hh:mm")
    | dict.fromkeys((15, 16, 17), "d-mmm-yy")
    | {46: "[h]:mm:ss", 47: "mm:ss.0", 48: "0.0E+0"}
)
_TOKEN = re.compile(r'"[^"]*"?|[\\_*].|\[[^\]]*\]|general|standard|e[+-]|(?<=[?#0])/[1-9]\d*|.', re.I | re.S)
_CONDITION = re.compile(r"\[(<=|>=|<>|<|>|=)(-?\d+\.?\d*)\]")
_COMPARISONS = {"<": lt, "<=": le, "=": eq, "<>": ne, ">": gt, ">=": ge}
_ELAPSED = re.compile(r"\[(h+|m+|s+)\]")
_PLACES = {"0", "#", "?"}
_GENERAL = {"general", "standard", "@"}
_EXACT = Context(prec=700, rounding=ROUND_HALF_UP)
_MAX_FORMAT_CHARS = 255
_DAY_S = 86_400
_LAST_DAY = 2_950_000
_PHANTOM_LEAP_DAY = 60  # Excel counts a 29 February 1900.

Tokens = Sequence[str]


def show_number(value: float, number_format: str, from_1904: bool) -> TypedCell:
    """Dates and times are written in ISO form."""
    if not number_format or not math.isfinite(value):
        return TypedCell(_general(value), value)
    tokens, is_signed = _section(_sections(number_format), value)
    codes = {token.lower() for token in tokens}
    is_elapsed = any(map(_ELAPSED.fullmatch, codes))
    if is_elapsed or (codes & set("ymdhs") and not codes & {"#", *_GENERAL} and ("0" not in codes or "s" in codes)):
        if -_LAST_DAY < value < 0 and (is_elapsed or (codes & set("hs") and not codes & set("yd"))):  # Hours owed.
            owed = _moment(-value, tokens, True, from_1904)
            return TypedCell(f"-{owed}", timedelta(seconds=round(value * _DAY_S, 3)))
        is_moment = 0 <= value < _LAST_DAY
        return _moment(value, tokens, is_elapsed, from_1904) if is_moment else TypedCell(_general(value), value)
    if codes & _GENERAL:
        text = "".join(_general(abs(value)) if token.lower() in _GENERAL else _literal(token) for token in tokens)
    else:
        text = _number(Decimal(f"{abs(value):.15g}") * 100 ** min(tokens.count("%"), 2), list(tokens))
    sign = "-" * (is_signed and value < 0 and any(digit in text for digit in "123456789"))
    return TypedCell(sign + " ".join(text.split()), value)


def _general(value: float) -> str:
    return str(int(value)) if value.is_integer() and abs(value) < 2**63 else f"{value:.15g}"


@lru_cache(maxsize=256)
def _sections(number_format: str) -> Sequence[Tokens]:
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(number_format[:_MAX_FORMAT_CHARS]):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    return sections[:3]


def _section(sections: Sequence[Tokens], value: float) -> tuple[Tokens, bool]:
    """The part of the format that applies, and whether it leaves the minus sign to be added."""
    conditions = [next(filter(None, map(_CONDITION.fullmatch, tokens)), None) for tokens in sections]
    if any(conditions):
        for tokens, condition in zip(sections, conditions, strict=True):
            if not condition or _COMPARISONS[condition[1]](value, float(condition[2])):
                return tokens, not {"-", "\\-", "(", "\\("} & set(tokens[:4])
        return ["General"], True
    index = 1 if value < 0 else 2 if value == 0 else 0
    if index < len(sections) and "@" not in sections[index]:
        # A colour does not survive as text, so where it alone marks a loss, a minus sign stands for it.
        shown, positive = ("".join(map(_literal, tokens)) for tokens in (sections[index], sections[0]))
        return sections[index], set(shown) <= {*positive, *"0#?,. "}
    return sections[0], True


def _literal(token: str) -> str:
    if token.startswith("[$"):  # A currency and its locale.
        return token[2:-1].partition("-")[0]
    if len(token) > 1 and token[0] in "[_*":  # A colour or a condition; padding.
        return "" if token[0] == "[" else " " * (token[0] == "*")
    return token.strip('"') if token[0] == '"' else token.removeprefix("\\")


def _number(value: Decimal, tokens: list[str]) -> str:
    places = [index for index, token in enumerate(tokens) if token in _PLACES]
    if not places:
        return "".join(map(_literal, tokens))
    start, end = places[0] - (places[0] > 0 and tokens[places[0] - 1] == "."), places[-1] + 1
    while tokens[end : end + 1] == [","]:  # Thousands or millions.
        value /= 1000
        del tokens[end]
    end += tokens[end : end + 1] != [] and tokens[end][0] == "/" and tokens[end][1:].isdigit()
    body = tokens[start:end]
    if bar := next((index for index, token in enumerate(body) if token[0] == "/"), 0):
        digits = _fraction(value, body[:bar], body[bar:])
    elif mark := next((index for index, token in enumerate(body) if token.upper() in ("E+", "E-")), 0):
        exponent = value.adjusted() if value else 0
        digits = f"{_decimal(value.scaleb(-exponent), body[:mark])}E{exponent:+0{len(body) - mark}}"
    else:
        digits = _decimal(value, body)
    return "".join([*map(_literal, tokens[:start]), digits, *map(_literal, tokens[end:])])


def _decimal(value: Decimal, tokens: Tokens) -> str:
    point = tokens.index(".") if "." in tokens else len(tokens)
    left, right = tokens[:point], [token for token in tokens[point:] if token in _PLACES]
    whole, _, decimals = f"{value.quantize(Decimal(1).scaleb(-len(right)), context=_EXACT):f}".partition(".")
    decimals = decimals.rstrip("0").ljust(right.count("0"), "0")
    whole = whole.lstrip("0").zfill(left.count("0"))
    if "," in left:
        shown = f"{int(whole):,}" if whole else ""
    else:  # Digits fill the places from the right, around literals such as the dashes of a telephone number.
        shown = ""
        for token in reversed(left):
            shown, whole = (whole[-1:] + shown, whole[:-1]) if token in _PLACES else (_literal(token) + shown, whole)
        shown = whole + shown
    return f"{shown or 0}.{decimals}" if decimals else shown


def _fraction(value: Decimal, above: Tokens, below: Tokens) -> str:
    whole = int(value) if set(above) - _PLACES else 0
    rest = Fraction(value - whole)
    denominator = int(below[0][1:] or rest.limit_denominator(10 ** max(len(below) - 1, 1) - 1).denominator)
    numerator = round(rest * denominator)
    if numerator % denominator == 0:
        return str(whole + numerator // denominator)
    return f"{whole or ''} {numerator}/{denominator}".lstrip()


def _moment(value: float, tokens: Tokens, is_elapsed: bool, from_1904: bool) -> TypedCell:
    """The names of days and months are added where the cell shows them."""
    codes = "".join(token.lower() if len(token) == 1 else " " for token in tokens)
    seconds = round(value * _DAY_S, decimals := min(codes.count("0"), 3))
    fraction = f"{seconds % 1:.{decimals}f}"[1:]
    if is_elapsed or (set(codes) & set("hs") and not set(codes) & set("yd") and value < _PHANTOM_LEAP_DAY):
        whole = int(seconds) if is_elapsed else int(seconds) % _DAY_S
        return TypedCell(f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{fraction}", timedelta(0, seconds))
    epoch = datetime(1904, 1, 1) if from_1904 else datetime(1899, 12, 31 if value < _PHANTOM_LEAP_DAY else 30)
    moment = epoch + timedelta(seconds=seconds)
    names = [f"{moment:%A}"] * ("ddd" in codes) + [f"{moment:%B}"] * ("mmm" in codes)
    text = (moment.isoformat(" ", "seconds") + fraction).removesuffix(" 00:00:00")
    return TypedCell(f"{text} ({', '.join(names)})" if names else text, moment)
