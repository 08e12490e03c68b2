"""The automatic numbers of lists and clauses, which files store as rules and not as text."""

from collections.abc import Mapping
from dataclasses import dataclass, field

BULLET = "-"
_ROMAN_VALUES = (1000, 900, 500, 400, 100, 90, 50, 40, 10, 9, 5, 4, 1)
_ROMAN_LETTERS = ("M", "CM", "D", "CD", "C", "XC", "L", "XL", "X", "IX", "V", "IV", "I")
_LARGEST_SPELT = 3999


def numeral(number: int, style: str) -> str:
    """`style` is the way that the first number is written: 1, 01, a, A, i or I. With none, nothing is shown."""
    if style in ("a", "A") and 0 < number <= _LARGEST_SPELT:
        repeats, letter = divmod(number - 1, 26)
        return chr(ord(style) + letter) * (repeats + 1)
    if style in ("i", "I") and 0 < number <= _LARGEST_SPELT:
        spelt = ""
        for value, letters in zip(_ROMAN_VALUES, _ROMAN_LETTERS, strict=True):
            times, number = divmod(number, value)
            spelt += letters * times
        return spelt if style == "I" else spelt.lower()
    return str(number).zfill(len(style)) if style else ""


@dataclass
class ListLevel:
    """In `pattern`, %1 stands for the number of the outermost level, %2 for the next, and so on."""

    pattern: str = BULLET
    style: str = "1"
    start: int = 1
    all_decimal: bool = False
    restarts: bool = True


@dataclass
class ListCounter:
    """Where one list has got to. Depths count from 0."""

    reached: dict[int, int] = field(default_factory=dict)

    def restart(self, depth: int, number: int) -> None:
        self.reached[depth] = number - 1

    def next_label(self, levels: Mapping[int, ListLevel], depth: int) -> str:
        level = levels.get(depth, ListLevel())
        self.reached[depth] = self.reached.get(depth, level.start - 1) + 1
        for deeper in [other for other in self.reached if other > depth and levels.get(other, level).restarts]:
            del self.reached[deeper]
        label = level.pattern
        for outer in range(min(depth, 9), -1, -1):
            rule = levels.get(outer, ListLevel())
            number = self.reached.setdefault(outer, rule.start)
            label = label.replace(f"%{outer + 1}", numeral(number, "1" if level.all_decimal else rule.style))
        return label
