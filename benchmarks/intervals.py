"""The interval for a difference in accuracy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

from ragserve.errors import UsageError


@dataclass(frozen=True)
class Interval:
    difference: float
    low: float
    high: float


def paired_interval(candidate: Sequence[bool], baseline: Sequence[bool]) -> Interval:
    """The candidate's accuracy less the baseline's on the same questions, with its 95% interval.

    This is Wald's interval with half a question added to each of the four kinds of pair (Agresti and Min's
    adjustment), which keeps it from collapsing when the two seldom disagree.
    """
    if len(candidate) != len(baseline) or not candidate:
        raise UsageError(f"a paired interval needs the same questions twice, not {len(candidate)} and {len(baseline)}")
    wins = sum(ours and not theirs for ours, theirs in zip(candidate, baseline, strict=True))
    losses = sum(theirs and not ours for ours, theirs in zip(candidate, baseline, strict=True))
    count = len(candidate) + 2
    centre = (wins - losses) / count
    margin = NormalDist().inv_cdf(0.975) * math.sqrt(wins + losses + 1 - count * centre**2) / count
    return Interval((wins - losses) / len(candidate), max(centre - margin, -1.0), min(centre + margin, 1.0))
