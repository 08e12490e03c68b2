"""How many tokens of the backlog each pass should take.

Every choice here aims at the least total time that the requests in the system will wait, under the cost model.
"""

from collections.abc import Sequence
from statistics import fmean

from ragserve.placement.costs import PassCosts, Work

_PATIENCE = 8.0  # A job is overtaken only by those that arrive within this many times its own service time.
_SLICES, _SHORT_PROMPT_TOKENS, _SLICING_LOSS = (32, 64, 128, 256, 512), 128, 1.15


def due_at(arrived_at: float, tokens: float, costs: PassCosts) -> float:
    """The key that orders the backlog. Short jobs go first, and since the key is a time, none starves."""
    return arrived_at + _PATIENCE * tokens * costs.token_s


def prefill_budget(
    waiting: Sequence[int], decoding: Sequence[float], upstream: int, room: int, costs: PassCosts
) -> int:
    """How many of the `waiting` prompts' tokens the next pass should carry. `decoding` has other jobs' passes left.

    The next prompt delays each such job by its own length. But once it has joined them, it shares the passes that they
    have left, which speeds each job that waits, of which `upstream` more will follow. So it goes whole if that saves
    more, and otherwise waits. A part would only delay them, unless it hardly makes the pass longer.
    """

    def pass_s(more_tokens: int) -> float:
        return costs.pass_s(Work(len(decoding) + more_tokens))

    shared_s = fmean(decoding or [0]) * (costs.pass_s(Work(1)) - (pass_s(1) - pass_s(0)))
    is_worth_it = (len(waiting) + upstream) * shared_s >= len(decoding) * (pass_s(waiting[0]) - pass_s(0))
    tokens = min(waiting[0], room) if is_worth_it else 0
    return min(tokens + idle_tokens(len(decoding) + tokens, costs), room, sum(waiting))


def long_prompt_slice(cached_tokens: int, room: int, requests: int, costs: PassCosts) -> int:
    """How much of a long prompt one pass should carry, given that whoever asks meanwhile must wait for that pass.

    It takes as long as a short prompt does, or longer if a smaller slice would waste the weights that the pass loads.
    Each of the `requests` in the system pays for that waste, so the more there are, the less is allowed.
    """

    def pass_s(tokens: int, context: int = cached_tokens) -> float:
        return costs.pass_s(Work(tokens, 1, context, tokens * context))

    sizes = [*(tokens for tokens in _SLICES if tokens < room), room]
    most_token_s = _SLICING_LOSS ** (1 / requests) * pass_s(room) / room
    thrifty = next(tokens for tokens in sizes if pass_s(tokens) / tokens <= most_token_s)
    short_s = pass_s(_SHORT_PROMPT_TOKENS, _SHORT_PROMPT_TOKENS)
    return max([thrifty, *(tokens for tokens in sizes if pass_s(tokens) <= short_s)])


def idle_tokens(tokens: int, costs: PassCosts) -> int:
    """How much more a pass may carry beside `tokens`: what hardly makes it longer.

    Background work by itself takes as long as a short prompt does, since whoever asks meanwhile must wait for it.
    """
    room = costs.placement.pass_tokens - tokens
    most_s = _SLICING_LOSS * costs.pass_s(Work(tokens or _SHORT_PROMPT_TOKENS))
    sizes = (min(2**power, room) for power in range(room.bit_length() + 1))
    return max((more for more in sizes if costs.pass_s(Work(tokens + more)) <= most_s), default=0)


def guess_gain_s(
    chance: float, work: Work, tokens_per_pass: float, requests: int, prefill_waits: bool, costs: PassCosts
) -> float:
    """The waiting saved by adding a guessed token, right with probability `chance`, to a pass that holds `work`.

    A right guess saves its request a token's share of a later pass, and a wrong one costs every request a token's
    arithmetic. That is free while the pass waits on weights, unless a prompt could have used the place or the token
    brings more experts.
    """
    pass_s = costs.pass_s(work)
    token_s = costs.pass_s(Work(work.tokens + 1, work.rows + 1, work.context, work.pairs)) - pass_s
    if prefill_waits:
        token_s = max(token_s, costs.token_s)
    return chance * pass_s / tokens_per_pass - (1 - chance) * requests * token_s
