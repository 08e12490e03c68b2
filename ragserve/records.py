"""Values that cross packages. `dataclasses.asdict` gives the JSON form of each."""

import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from ragserve.paths import at_home

SearchMode = Literal["hybrid", "dense", "keyword"]
FinishReason = Literal["stop", "length"]
QuestionKind = Literal["fact", "list", "aggregate", "computed", "summary", "rework", "documents", "greeting", "chat"]
TextBlock = tuple[int, int, Literal["list", "table", "rows", "code"]]
"""A character range of a passage that is not prose. A `table` starts with its header, and `rows` have none."""
ExtentKind = Literal["section", "list", "table"]
"""What several passages in a row can be part of."""
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh"]
FailedPart = Literal["generator", "retrieval", "index"]
Quantization = Literal["int8", "int4"]
Where = str | tuple[str, ...] | None
"""A glob on documents' paths, or several of which any may match."""
CellValue = str | int | float | bool | None
JsonSchema = dict[str, Any] | str
"""A JSON Schema, or its JSON text."""

Progress = Callable[[str, int, int], None]
"""Called with a task's description, the units done and the units in all (0 when unknown)."""


class Task(str):
    """A task's description that also says which item is in hand, and how long the rest should take."""

    detail: str
    left_s: float | None

    def __new__(cls, description: str, detail: str = "", left_s: float | None = None) -> Self:
        task = super().__new__(cls, description)
        task.detail, task.left_s = detail, left_s
        return task


def no_progress(task: str, done: int, total: int) -> None:
    """The `Progress` of a caller that shows none."""


@dataclass(frozen=True)
class Message:
    role: Literal["system", "user", "assistant"]
    content: str


@dataclass(frozen=True)
class Query:
    """One search. If `documents` holds any ids, only those documents are searched."""

    text: str
    top_k: int = 5
    where: Where = None
    mode: SearchMode = "hybrid"
    documents: tuple[str, ...] = ()


@dataclass(frozen=True)
class Source:
    """A retrieved passage. `kept` holds the character ranges of `text` that reached the model, under `label`.

    It is passage number `position` of the document whose id is `document`. `name` is that document's path inside the
    ingested folders, and `also_in` lists the other files that hold the same text.
    """

    source: str
    page: int | None
    text: str
    score: float
    title: str = ""
    kept: tuple[tuple[int, int], ...] = ()
    label: str = ""
    name: str = ""
    document: str = ""
    position: int = 0
    date: str | None = None
    also_in: tuple[str, ...] = ()
    blocks: tuple[TextBlock, ...] = ()


@dataclass(frozen=True)
class Citation:
    """The characters of an answer from `start` to `end` are supported by these of its `sources`, counted from 0."""

    start: int
    end: int
    sources: tuple[int, ...]


@dataclass(frozen=True)
class Explanation:
    """How a question's context was chosen. `reasons` says, for each source in turn, why it was kept."""

    kind: QuestionKind = "chat"
    subject: str | None = None
    place: str | None = None
    searches: tuple[str, ...] = ()
    reasons: tuple[str, ...] = ()


@dataclass(frozen=True)
class Sampling:
    """Requests share cached prefixes only if their `cache_salt` is the same.

    Up to `reasoning_tokens` of a model's reasoning do not count towards `max_tokens`.
    With a `schema`, a reply that is not cut short is JSON that fits it, and `stop` is not used.
    """

    max_tokens: int = 256
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int | None = None
    stop: tuple[str, ...] = ()
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    reasoning_effort: ReasoningEffort = "none"
    reasoning_tokens: int = 0
    cache_salt: str = field(default="", kw_only=True)
    schema: JsonSchema | None = field(default=None, kw_only=True)
    is_background: bool = field(default=False, kw_only=True)
    """It gets only the room in each pass that other requests leave idle."""


@dataclass(frozen=True)
class Usage:
    retrieved_tokens: int
    prompt_tokens: int
    completion_tokens: int
    passes: int
    kept_tokens: int


@dataclass(frozen=True)
class Timings:
    """`first_token_s` and `total_s` count from submission; `wait_s` is the time spent in both stages' queues."""

    wait_s: float
    retrieve_s: float
    compress_s: float
    first_token_s: float
    total_s: float


@dataclass(frozen=True)
class Answer:
    """With a schema, `parsed` is the value that `text` spells, unless that was cut short or there is a `refusal`."""

    text: str
    sources: tuple[Source, ...]
    finish_reason: FinishReason
    warnings: tuple[str, ...]
    usage: Usage
    timings: Timings
    citations: tuple[Citation, ...] = ()
    explanation: Explanation = Explanation()
    reasoning: str = ""
    parsed: Any = None
    refusal: str | None = None


@dataclass(frozen=True)
class Extracted:
    """One document's row. Each field has its value, the passages that were read for it, and the words that state it.

    Those words are in the first of the passages. What the document does not state is None, and has no quote.
    """

    name: str
    values: dict[str, CellValue]
    sources: dict[str, tuple[Source, ...]]
    quotes: dict[str, str | None]


@dataclass(frozen=True)
class Skipped:
    """`is_new` is false for a file that an earlier run refused, and that has not changed since."""

    source: str
    reason: str
    is_new: bool = field(default=True, compare=False)
    cause: str = field(default="", compare=False)
    """Such as `locked` or `too large`. `reason` starts with it, and goes on to say what to do."""


@dataclass(frozen=True)
class Change:
    """What a run would do to a document: `add`, `update`, `remove`, or `reread` it with a newer reader or setting."""

    source: str
    action: str


@dataclass(frozen=True)
class IngestReport:
    """Counts of documents, except `passages`: how many the index holds afterwards.

    `left_out` counts the files and folders that were passed over, by reason. `held` counts the documents that are kept
    although their folder has lost them. Only a dry run lists its `changes`.
    """

    added: int
    updated: int
    removed: int
    unchanged: int
    passages: int
    skipped: tuple[Skipped, ...]
    warnings: tuple[str, ...]
    left_out: dict[str, int] = field(default_factory=dict, hash=False)
    held: int = 0
    changes: tuple[Change, ...] = ()


@dataclass(frozen=True)
class DocumentInfo:
    """`document` is its id, and `path` leads to it from the name of the folder that was ingested."""

    source: str
    passages: int
    size_bytes: int
    document: str = field(default="", kw_only=True, compare=False)
    path: str = field(default="", kw_only=True, compare=False)


@dataclass(frozen=True)
class IndexInfo:
    """`problems` lists what verification found, and is empty for a sound index.

    `folders` are those that it remembers, `missing` the sources whose files are gone, and `skipped` what it refused.
    """

    documents: int
    passages: int
    embedder: str
    format: int
    partitions: int
    disk_bytes: int
    problems: tuple[str, ...]
    folders: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()
    skipped: tuple[Skipped, ...] = ()


@dataclass(frozen=True)
class IndexShape:
    """What the planner needs of an index. `size_bytes` is the RAM that all partitions would take."""

    partitions: int = 0
    size_bytes: int = 0
    probes: int = 0


@dataclass(frozen=True)
class Prediction:
    answer_s: float
    requests_per_min: float
    bottleneck: str


@dataclass(frozen=True)
class Plan:
    """Where everything lives. The first three count by tier (`gpu`, `ram`, `disk`); the byte tables by item."""

    layers: dict[str, int]
    partitions: dict[str, int]
    kv_tokens: dict[str, int]
    gpu_bytes: dict[str, int]
    ram_bytes: dict[str, int]
    gpu_budget_bytes: int
    ram_budget_bytes: int
    predicted: Prediction
    experts: dict[str, int] = field(default_factory=dict)
    """Routed experts by tier, if the model has any."""


@dataclass(frozen=True)
class PlanChange:
    """`at` is in seconds since the epoch."""

    at: float
    change: str
    reason: str


@dataclass(frozen=True)
class Backlog:
    """Requests in the retrieval stage, waiting for the generator, and in the running batch."""

    retrieving: int
    waiting: int
    generating: int


@dataclass(frozen=True)
class Counters:
    """Totals since start-up."""

    passes: int = 0
    pass_tokens: int = 0
    prefetch_stall_s: float = 0.0
    prefix_hit_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    partition_hits: int = 0
    partition_misses: int = 0
    expert_hits: int = 0
    expert_misses: int = 0
    """Routed experts that compute had or lacked, counted only while some are held elsewhere."""
    graph_replays: int = 0
    host_bytes: int = 0
    """Passes replayed as CUDA graphs, and bytes of weights that the host multiplied in the GPU's stead."""
    gpu_energy_j: float | None = None
    """The whole card's, if NVML gives it."""


@dataclass(frozen=True)
class Status:
    """`plan` is None until the generator has loaded. If no answers can be given, `failure` says why.

    `failed` then names the part. `leased_bytes` is what work now holds of the memory account, by its use.
    """

    model: str
    plan: Plan | None
    changes: tuple[PlanChange, ...]
    backlog: Backlog
    counters: Counters
    kv_pages_in_use: int
    rss_bytes: int
    failure: str | None
    failed: FailedPart | None = field(default=None, kw_only=True)
    leased_bytes: dict[str, int] = field(default_factory=dict, kw_only=True)
    expert_hit_rate: float | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class Scope:
    """The documents that lie in `folders`, which are absolute paths; or all of them, if that is None.

    A link counts only if both it and the file that it leads to lie inside. `hidden` are the server's own folders,
    whose names a key may neither read nor guess at: its paths start below the first of them that holds the file.
    """

    folders: tuple[str, ...] | None
    hidden: tuple[Path, ...] = ()

    @classmethod
    def of(cls, *folders: str | os.PathLike[str]) -> Self:
        """These folders, under each name that they have: any part of the way to one may itself be a link."""
        paths = [Path(os.path.abspath(at_home(folder))) for folder in folders]  # noqa: PTH100 (it drops "..")
        names = {
            Path(os.path.realpath(start), path.relative_to(start)) for path in paths for start in (path, *path.parents)
        }
        return cls(tuple(sorted(map(str, names))))

    @property
    def is_everything(self) -> bool:
        return self.folders is None

    @property
    def name(self) -> str:
        """Short, and the same only for the same folders. Whatever is cached for a scope is filed under it."""
        return "" if self.folders is None else hashlib.sha256(ascii(self.folders).encode()).hexdigest()[:32]


EVERYTHING = Scope(None)
