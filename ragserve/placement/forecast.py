"""What a placement would do for a workload, in closed form: cheap enough to judge hundreds between two passes."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from ragserve.placement.costs import PassCosts, RetrievalCosts, Work
from ragserve.placement.layout import PAGE_TOKENS, Tier
from ragserve.records import IndexShape


@dataclass(frozen=True)
class Workload:
    """`requests` typical questions at once. `longest_tokens` is a sequence that must fit, whatever the rest cost.

    `tokens_per_pass` is above 1 where guesses come right.
    """

    requests: int = 1
    longest_tokens: int = 0
    prompt_tokens: float = 256
    output_tokens: float = 32
    scored_tokens: float = 900
    tokens_per_pass: float = 1

    @property
    def request_tokens(self) -> float:
        return self.prompt_tokens + self.output_tokens + PAGE_TOKENS


@dataclass(frozen=True)
class Forecast:
    """`interval_s` is the time between answers while there is a backlog.

    The last three are means over the workload's requests, with `token_s` the time from one token to the next.
    """

    alone_s: float
    interval_s: float
    bottleneck: str
    mean_s: float
    first_token_s: float
    token_s: float


def forecast(costs: PassCosts, retrieval: RetrievalCosts, index: IndexShape, workload: Workload) -> Forecast:
    placement, prompt, output = costs.placement, workload.prompt_tokens, workload.output_tokens
    chunks, context = math.ceil(prompt / placement.pass_tokens), prompt + output / 2
    prefill_s = chunks * costs.pass_s(Work(prompt / chunks, 1, prompt, prompt * prompt / chunks))

    def decode_s(gained: float) -> float:
        return output / gained * costs.pass_s(Work(_tried(gained), _tried(gained), context, _tried(gained) * context))

    gained = min(1.0, workload.tokens_per_pass, key=decode_s) if workload.tokens_per_pass > 1 else 1.0
    passes, generate_s = output / gained, prefill_s + decode_s(gained)

    def retrieve_s(questions: int) -> float:
        search_s = retrieval.search_s(questions, index, placement.index_bytes, costs.machine.disk_bytes_per_s)
        return search_s / questions + workload.scored_tokens * retrieval.score_token_s

    retrieving_s, alone_s = retrieve_s(math.isqrt(workload.requests)), retrieve_s(1) + generate_s
    on_cpu = placement.home is Tier.RAM

    def reading(cohort: float) -> Work:
        """A pass that holds only prompts."""
        tokens = min(cohort * prompt, placement.pass_tokens)
        return Work(tokens, 1, prompt, tokens * prompt)

    def limits_s(cohort: float) -> dict[str, float]:
        """What an answer takes of each resource, as passes of some kinds and the number of each.

        Prompts either ride on every pass that decodes, or go first in full passes, which is better for experts.
        """
        computed, rows = prompt + passes * _tried(gained), cohort * _tried(gained)
        finished = min(cohort / (chunks + passes), placement.pass_tokens / computed)
        tokens, decoding = finished * computed, finished * passes
        mixed = Work(tokens, decoding * _tried(gained) + 1, (decoding + 1) * context, tokens * context)
        ways = [[(mixed, 1 / finished)]]
        if costs.model.experts:
            writing = Work(rows, rows, cohort * context, rows * context)
            ways.append([(reading(cohort), prompt / reading(cohort).tokens), (writing, passes / cohort)])
        all_s, way = min(((_total_s(costs.pass_s, way), way) for way in ways), key=lambda priced: priced[0])
        compute_s = _total_s(costs.compute_s, way)
        return {
            "compute": compute_s,
            "link": _total_s(costs.copy_s, way),
            "disk": _total_s(costs.read_s, way),
            "retrieval": retrieving_s,
            # Retrieval comes in lumps, so it fills a pass's waits only while it runs, and otherwise takes the cores.
            "all": max(all_s + on_cpu * retrieving_s * compute_s / all_s, retrieving_s),
        }

    # A larger cohort shares more passes, but keeps its first members waiting. The batch policy finds the best size.
    largest = max(1.0, min(workload.requests, placement.pass_rows, placement.kv_tokens / workload.request_tokens))
    largest = min(largest, placement.states or largest)
    limits, others = limits_s(largest), workload.requests - 1
    turn_s = max(generate_s + on_cpu * retrieving_s, retrieving_s)
    interval_s = min(limits.pop("all"), turn_s)
    outcomes = [(alone_s + others / 2 * turn_s, retrieve_s(1) + prefill_s + others / 2 * turn_s)]
    for cohort in (size for size in (largest, largest / 2, largest / 4) if size > 1):
        answer_s, ahead = limits_s(cohort)["all"], (cohort + 1) / 2 * prompt
        started_s = retrieve_s(1) + (workload.requests - cohort) / 2 * answer_s
        reading_s = max(ahead / reading(cohort).tokens * costs.pass_s(reading(cohort)), prefill_s)
        first_s = started_s + reading_s + (cohort - 1) / 2 * retrieving_s
        outcomes.append((max(started_s + cohort * answer_s, first_s + decode_s(gained)), first_s))
    mean_s, first_s = min(outcomes)
    bottleneck = max(limits, key=limits.__getitem__)
    return Forecast(alone_s, interval_s, bottleneck, mean_s, first_s, (mean_s - first_s) / output)


def _total_s(cost_s: Callable[[Work], float], passes: list[tuple[Work, float]]) -> float:
    return sum(count * cost_s(work) for work, count in passes)


def _tried(gained: float) -> float:
    """The tokens that a pass computes for a request, to gain so many. About half of all guesses are right."""
    return 2 * gained - 1
