"""Prometheus metrics. Requests are observed as they end; the pipeline's own state is read at each scrape."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ragserve.records import Answer, Status
from ragserve.server.http.wire import CLIENT_LEFT

_SECONDS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320)
_SHARES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.75, 1)
_COUNTERS = {
    "passes": ("passes", "Forward passes"),
    "pass_tokens": ("pass_tokens", "Tokens carried by all passes"),
    "prefetch_stall_s": ("prefetch_stall_seconds", "Time that passes waited for weights"),
    "prefix_hit_tokens": ("prefix_hit_tokens", "Prompt tokens found in the KV cache"),
    "drafted_tokens": ("drafted_tokens", "Tokens guessed ahead"),
    "accepted_tokens": ("accepted_tokens", "Guessed tokens that were right"),
    "partition_hits": ("partition_hits", "Index partitions found in RAM"),
    "partition_misses": ("partition_misses", "Index partitions read from disk"),
    "expert_hits": ("expert_hits", "Routed experts found where compute reads them"),
    "expert_misses": ("expert_misses", "Routed experts that had to be loaded"),
    "graph_replays": ("graph_replays", "Passes replayed as CUDA graphs"),
    "host_bytes": ("host_computed_bytes", "Weights that the host multiplied, and so were not uploaded"),
    "gpu_energy_j": ("gpu_energy_joules", "Energy of the whole card since start-up"),
}


class Metrics(Collector):
    def __init__(self, status: Callable[[], Status], in_flight: Callable[[], int]) -> None:
        self._status, self._in_flight = status, in_flight
        self._answered = 0
        self._registry = CollectorRegistry()
        self._registry.register(self)
        counter = partial(Counter, namespace="ragserve", registry=self._registry)
        histogram = partial(Histogram, namespace="ragserve", registry=self._registry, buckets=_SECONDS)
        self._requests = counter("http_requests", "Requests by status; 499 if the client left", ["route", "status"])
        self._answers = counter("answers", "Questions that reached the pipeline, by how they ended", ["outcome"])
        self._tokens = counter("tokens", "Tokens of answered questions", ["kind"])
        self._stage = histogram("stage_seconds", "Time that an answer spent in each stage", ["stage"])
        self._first_token = histogram("first_token_seconds", "Time to an answer's first token")
        self._total = histogram("answer_seconds", "Time to the whole answer")
        self._kept = histogram("context_kept_ratio", "Share of retrieved tokens that the model read", buckets=_SHARES)

    @web.middleware
    async def count_requests(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        resource = request.match_info.route.resource
        route = resource.canonical if resource else "other"  # Never the client's own path: labels must stay few.
        status = CLIENT_LEFT  # Failures are responses by now, so only a cancellation leaves it at that.
        try:
            status = (response := await handler(request)).status
            return response
        finally:
            self._requests.labels(route, status).inc()

    def observe(self, outcome: str, answer: Answer | None) -> None:
        self._answers.labels(outcome).inc()
        if answer is None:
            return
        timings, usage = answer.timings, answer.usage
        self._answered += 1
        self._tokens.labels("prompt").inc(usage.prompt_tokens)
        self._tokens.labels("completion").inc(usage.completion_tokens)
        stages = {"wait": timings.wait_s, "retrieve": timings.retrieve_s, "compress": timings.compress_s}
        stages["generate"] = max(0.0, timings.total_s - sum(stages.values()))
        for stage, seconds in stages.items():
            self._stage.labels(stage).observe(seconds)
        self._first_token.observe(timings.first_token_s)
        self._total.observe(timings.total_s)
        if usage.retrieved_tokens:
            self._kept.observe(usage.kept_tokens / usage.retrieved_tokens)

    def exposition(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        status = self._status()
        yield _gauge("healthy", "0 once the generator has failed", int(status.failure is None))
        yield _gauge("requests_in_flight", "Requests that hold a place", self._in_flight())
        yield _gauge("kv_pages_in_use", "KV pages held by requests", status.kv_pages_in_use)
        yield _gauge("rss_bytes", "Resident memory of the process", status.rss_bytes)
        yield _gauge("queue_depth", "Requests in each stage", vars(status.backlog), "stage")
        for field, (name, meaning) in _COUNTERS.items():
            if (total := getattr(status.counters, field)) is not None:
                yield CounterMetricFamily(f"ragserve_{name}", meaning, total)
        if (joules := status.counters.gpu_energy_j) is not None and self._answered:
            yield _gauge("gpu_joules_per_answer", "Energy over answers, idle time included", joules / self._answered)
        if plan := status.plan:
            yield _gauge("layers", "Layers in each tier", plan.layers, "tier")
            yield _gauge("partitions", "Index partitions in each tier", plan.partitions, "tier")
            yield _gauge("kv_tokens", "Room for KV cache in each tier", plan.kv_tokens, "tier")
            budgets = {"gpu": plan.gpu_budget_bytes, "ram": plan.ram_budget_bytes}
            yield _gauge("memory_budget_bytes", "Ceiling on each tier", budgets, "tier")
            planned = {"gpu": plan.gpu_bytes, "ram": plan.ram_bytes}
            yield _gauge("memory_bytes", "Planned memory", planned, "tier", "item")


def _gauge(name: str, meaning: str, values: Any, *labels: str) -> Metric:
    """`values` is a number, inside one mapping for each label."""
    family, samples = GaugeMetricFamily(f"ragserve_{name}", meaning, labels=labels), [(list[str](), values)]
    for _ in labels:
        samples = [([*keys, key], inner) for keys, outer in samples for key, inner in outer.items()]
    for keys, value in samples:
        family.add_metric(keys, value)
    return family
