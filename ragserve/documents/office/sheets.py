"""A sheet as it is shown, in every kind of workbook: values in their formats, merged cells, and nothing hidden."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from functools import lru_cache
from itertools import chain, dropwhile
from operator import eq, ge, gt, le, lt, ne
from typing import NamedTuple

from ragserve.documents.blocks import Block, Heading, Row, TypedCell, Warn
from ragserve.documents.limits import check_columns
from ragserve.documents.markup import marks
from ragserve.documents.markup.flow import PLAIN, Look
from ragserve.documents.visibility import WHITE, Behind, report_covered, report_hidden

Area = tuple[range, range]
"""Rows and columns, which count from 0."""
Runs = list[tuple[str, Look | None]]
"""A run that has no font of its own has its cell's."""
Value = Runs | str | float | bool
RawRow = tuple[int, bool, bool, list[str]]
"""A row's index, whether it is hidden, whether it is bold, and its cells."""
# The formats that Excel knows by number and never writes out. Those from 27 up are East Asian dates.
BUILT_IN_FORMATS = (
    {1: "0", 2: "0.00", 3: "#,##0", 4: "#,##0.00", 9: "0%", 10: "0.00%", 11: "0.00E+00", 12: "# ?/?", 13: "# ??/??"}
    | dict.fromkeys((5, 6, 37, 38, 41, 42), "#,##0;(#,##0)")
    | dict.fromkeys((7, 8, 39, 40, 43, 44), "#,##0.00;(#,##0.00)")
    | dict.fromkeys((14, 22, *range(27, 32), 36, *range(50, 59)), "yyyy-mm-dd")
    | dict.fromkeys((18, 19, 20, 21, *range(32, 36), 45, 47), "hh:mm")
    | dict.fromkeys((15, 16, 17), "d-mmm-yy")
    | {46: "[h]:mm:ss", 48: "0.0E+0"}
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


class Style(NamedTuple):
    look: Look = PLAIN._replace(behind=())
    """A cell with no fill has nothing behind it but its sheet."""
    number_format: str = ""


@dataclass
class Sheet:
    page: int
    warn: Warn
    from_1904: bool
    merged: list[Area] = field(default_factory=list)
    hidden_columns: set[int] = field(default_factory=set)
    is_filtered: bool = False
    covered: list[Area] = field(default_factory=list)
    paper: Behind = (WHITE,)

    def show(self, value: Value, style: Style, address: str) -> str:
        look = style.look if style.look.behind else style.look.over(self.paper)
        if isinstance(value, list):
            looks = ((text, own._replace(behind=look.behind) if own else look) for text, own in value)
            text = marks.joined((seen, own.script) for text, own in looks if (seen := own.shown(text, self.warn)))
        elif value == "" or not look.shown("0", self.warn):
            return ""
        elif isinstance(value, bool):
            text = TypedCell.of(str(value).upper(), value)
        else:
            text = value if isinstance(value, str) else show_number(value, style.number_format, self.from_1904)
        return text + marks.address_after(text, address) if text and address else text

    def shown_rows(self, rows: Iterable[RawRow]) -> Iterator[Row]:
        """Those that are not among `rows` are blank."""
        starting: dict[int, list[Area]] = defaultdict(list)
        for area in self.merged:
            check_columns(max(area[1].start, area[1].stop - 1))
            starting[area[0].start].append(area)
        spans: dict[Area, str] = {}
        last_shown, has_hidden = -1, False
        for number, is_hidden, is_bold, cells in rows:
            spans |= {area: next(iter(cells[area[1].start :]), "") for area in starting.pop(number, ())}
            merged: set[int] = set()
            if spans and any(cells):
                spans = {area: text for area, text in spans.items() if number in area[0]}
                for (_, columns), text in spans.items():
                    cells += [""] * (columns.start + 1 - len(cells))
                    cells[columns.start : columns.stop] = [text] + [""] * len(cells[columns.start + 1 : columns.stop])
                    merged.update(columns[1:])
            if is_hidden and not self.is_filtered:
                has_hidden |= any(cells)
                last_shown += last_shown >= 0
                continue
            for column in self.hidden_columns.intersection(range(len(cells))):
                has_hidden, cells[column] = has_hidden or bool(cells[column]), ""
            if any(number in under and any(cells[columns.start : columns.stop]) for under, columns in self.covered):
                report_covered(f"on sheet {self.page}", self.warn)
            if any(cells):
                yield from [Row([], self.page)] * min(number - last_shown - 1, 2 * (last_shown >= 0))
                yield Row(cells, self.page, is_bold, frozenset(merged - self.hidden_columns))
                last_shown = number
        if has_hidden:
            report_hidden(f"rows or columns of sheet {self.page} were", self.warn)


def under_name(name: str, page: int, blocks: Iterator[Block]) -> Iterator[Block]:
    """Nothing for an empty sheet, whose name would become a passage."""
    blocks = dropwhile(lambda block: not (any(block.cells) if isinstance(block, Row) else block.text), blocks)
    if first := next(blocks, None):
        yield from chain([Heading(name, 1, page), first], blocks)


def show_number(value: float, number_format: str, from_1904: bool) -> TypedCell:
    """Dates and times are written in ISO form."""
    if not number_format or not math.isfinite(value):
        return TypedCell.of(_general(value), value)
    tokens, is_signed = _section(_sections(number_format), value)
    codes = {token.lower() for token in tokens}
    is_elapsed = any(map(_ELAPSED.fullmatch, codes))
    if is_elapsed or (codes & set("ymdhs") and not codes & {"#", *_GENERAL} and ("0" not in codes or "s" in codes)):
        is_moment = 0 <= value < _LAST_DAY
        return _moment(value, tokens, is_elapsed, from_1904) if is_moment else TypedCell.of(_general(value), value)
    if codes & _GENERAL:
        text = "".join(_general(abs(value)) if token.lower() in _GENERAL else _literal(token) for token in tokens)
    else:
        text = _number(Decimal(f"{abs(value):.15g}") * 100 ** min(tokens.count("%"), 2), list(tokens))
    sign = "-" * (is_signed and value < 0 and any(digit in text for digit in "123456789"))
    return TypedCell.of(sign + " ".join(text.split()), value)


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
    seconds, codes = round(value * _DAY_S), "".join(token.lower() if len(token) == 1 else " " for token in tokens)
    if is_elapsed or (set(codes) & set("hs") and not set(codes) & set("yd") and value < 1):
        return TypedCell.of(f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}", timedelta(0, seconds))
    epoch = datetime(1904, 1, 1) if from_1904 else datetime(1899, 12, 31 if value < _PHANTOM_LEAP_DAY else 30)
    moment = epoch + timedelta(seconds=seconds)
    names = [f"{moment:%A}"] * ("ddd" in codes) + [f"{moment:%B}"] * ("mmm" in codes)
    text = moment.isoformat(" ").removesuffix(" 00:00:00")
    return TypedCell.of(f"{text} ({', '.join(names)})" if names else text, moment)
