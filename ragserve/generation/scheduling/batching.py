"""How many tokens of the backlog each pass should take.

Every choice here aims at the least total time that the requests in the system will wait, under the cost model.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ragserve.placement.costs import PassCosts, Work

_PATIENCE = 8.0  # A job is overtaken only by those that arrive within this many times its own service time.
_SLICES, _SHORT_PROMPT_TOKENS, _SLICING_LOSS = (32, 64, 128, 256, 512), 128, 1.15


@dataclass(frozen=True)
class Remaining:
    """A request's remaining work: tokens to prefill, then passes to decode."""

    prefill_tokens: int
    decode_passes: float


def due_at(arrived_at: float, tokens: float, costs: PassCosts) -> float:
    """The key that orders the backlog. Short jobs go first, and since the key is a time, none starves."""
    return arrived_at + _PATIENCE * tokens * costs.token_s


def prefill_budget(jobs: Sequence[Remaining], upstream: int, room: int, costs: PassCosts) -> int:
    """How many prompt tokens the next pass should carry beside the jobs that are decoding.

    A pass's weights take as long to arrive as some tokens take to compute. Any more delay each job that is decoding
    and speed each that waits, of which `upstream` more will follow. So their ratio decides. Where even those tokens
    are not free, as on a CPU, every pass's weights are time lost, and larger slices make for fewer passes.
    """
    waiting = [job for job in jobs if job.prefill_tokens]
    decoding = [job for job in jobs if not job.prefill_tokens]
    room = min(room, sum(job.prefill_tokens for job in waiting))

    def pass_s(tokens: int) -> float:
        return costs.pass_s(Work(tokens))

    weights_s = max(pass_s(1), pass_s(room) - room * costs.token_s)
    even_tokens = weights_s / costs.token_s
    stretch = (pass_s(math.ceil(even_tokens)) / weights_s) ** 2
    tokens = max(1, int(even_tokens * stretch * math.sqrt((len(waiting) + upstream) / max(len(decoding), 1))))
    if tokens >= room or not decoding:
        return min(room, max(tokens, waiting[0].prefill_tokens))
    decode_s = pass_s(len(decoding))
    if pass_s(len(decoding) + tokens) - decode_s <= _SLICING_LOSS * tokens * costs.token_s:
        return tokens
    # Each slice would load experts of its own. So prompts go whole, after the answers under way if those end soon.
    rest_s = max(job.decode_passes for job in decoding) * decode_s
    return 0 if rest_s < _PATIENCE * pass_s(waiting[0].prefill_tokens) else room


def long_prompt_slice(cached_tokens: int, room: int, costs: PassCosts) -> int:
    """How much of a long prompt one pass should carry, given that whoever asks meanwhile must wait for that pass.

    It takes as long as a short prompt does, or longer if a smaller slice would waste the weights that the pass loads.
    """

    def pass_s(tokens: int, context: int = cached_tokens) -> float:
        return costs.pass_s(Work(tokens, 1, context, tokens * context))

    sizes = [*(tokens for tokens in _SLICES if tokens < room), room]
    thrifty = next(tokens for tokens in sizes if pass_s(tokens) / tokens <= _SLICING_LOSS * pass_s(room) / room)
    short_s = pass_s(_SHORT_PROMPT_TOKENS, _SHORT_PROMPT_TOKENS)
    return max([thrifty, *(tokens for tokens in sizes if pass_s(tokens) <= short_s)])


def idle_tokens(tokens: int, costs: PassCosts) -> int:
    """How much background work a pass may carry beside `tokens` of people's: what hardly makes it longer.

    By itself, it takes as long as a short prompt does, since whoever asks meanwhile must wait for that pass.
    """
    room = costs.placement.pass_tokens - tokens
    most_s = _SLICING_LOSS * costs.pass_s(Work(tokens or _SHORT_PROMPT_TOKENS))
    sizes = (min(2**power, room) for power in range(room.bit_length() + 1))
    return max((more for more in sizes if costs.pass_s(Work(tokens + more)) <= most_s), default=0)


def guess_gain_s(chance: float, work: Work, requests: int, prefill_waits: bool, costs: PassCosts) -> float:
    """The waiting saved by adding a guessed token, right with probability `chance`, to a pass that holds `work`.

    A right guess saves its request a pass, and a wrong one costs every request a token's time. That time is nothing
    while the pass waits on weights, unless a prompt could have used the place or the token brings more experts.
    """
    pass_s = costs.pass_s(work)
    token_s = costs.pass_s(Work(work.tokens + 1, work.rows + 1, work.context, work.pairs)) - pass_s
    if prefill_waits:
        token_s = max(token_s, costs.token_s)
    return chance * pass_s - (1 - chance) * requests * token_s
