"""The planner's vocabulary: the sizes of a model, and where its parts go."""

import math
from dataclasses import dataclass, replace
from enum import StrEnum

from ragserve.units import MIB, round_up

PAGE_TOKENS = 16
MOST_GRAPHS, MOST_GRAPH_TOKENS, MOST_GRAPH_ROWS = 16, 32, 4
"""The kinds of pass that are kept as graphs, the largest such pass, and the most rows of logits that a graph makes."""
MOST_HOST_TOKENS = 32
"""The largest pass that the host takes part in, beside a GPU."""
NEARLY_ALL = 0.8
"""Where a pass uses this share of a layer's experts, those of the next layer load before its routes are known."""


class Tier(StrEnum):
    GPU = "gpu"
    RAM = "ram"
    DISK = "disk"


class StateKind(StrEnum):
    PAGES = "pages"
    WINDOW = "window"
    RECURRENT = "recurrent"


@dataclass(frozen=True)
class ExpertShape:
    """Each routed layer has `count` experts, and a token takes `used`. A rank is one expert of every such layer."""

    count: int
    used: int
    expert_bytes: tuple[int, ...]
    rank_weights: int

    @property
    def rank_bytes(self) -> int:
        return sum(self.expert_bytes)

    @property
    def gpu_rank_bytes(self) -> int:
        """The GPU's allocator rounds large sizes up."""
        return self.rank_bytes if self.rank_bytes < MIB else round_up(self.rank_bytes, 2 * MIB)

    def touched(self, tokens: float) -> float:
        """The share of the experts that a pass uses, if tokens choose evenly."""
        return float(1 - (1 - self.used / self.count) ** tokens)


@dataclass(frozen=True)
class ModelShape:
    """A block is the unit of placement. The first `layers` blocks are layers, and the rest slice the output head.

    Routed experts are no part of a block, nor of `layer_weights`.
    """

    layers: int
    block_bytes: tuple[int, ...]
    layer_weights: int
    head_weights: int
    table_bytes: int
    table_is_head: bool
    fixed_bytes: int
    """Norms, biases, position tables, and room to expand a slice of a matrix."""
    kv_token_bytes: int
    attention_pair_flops: int
    """Operations, over all layers, for one token to attend to another."""
    token_scratch_bytes: int
    row_scratch_bytes: int
    context_scratch_bytes: int
    pair_scratch_bytes: int
    """What a pass holds for each token, row of logits, token of context, and pair of a token and one of context."""
    max_context: int
    window_tokens: int = 0
    window_token_bytes: int = 0
    """The part of `kv_token_bytes` that is held only for the last `window_tokens` tokens."""
    state_bytes: int = 0
    """One sequence's recurrent state."""
    largest_state_share: float | None = None
    """The most of any kind of state that one layer has, if not an equal share."""
    experts: ExpertShape | None = None
    graph_bytes: int = 0
    host_scratch_bytes: int = 0
    """What replayed passes hold, and what the host needs to compute beside a GPU."""

    def slot_bytes(self, kind: StateKind) -> int:
        """Of one page, or one recurrent state."""
        if kind is StateKind.RECURRENT:
            return self.state_bytes
        windowed = self.window_token_bytes
        return PAGE_TOKENS * (windowed if kind is StateKind.WINDOW else self.kv_token_bytes - windowed)

    def state_price(self, kind: StateKind) -> int:
        """One more page or state. They are resized a layer at a time, with both copies of that layer side by side."""
        return math.ceil(self.slot_bytes(kind) * (1 + (self.largest_state_share or 1 / self.layers)))

    def with_state(self, placement: "Placement", sequences: int) -> "Placement":
        """With the windows and recurrent states of so many sequences, and a state to spare for a snapshot."""
        pages = sequences * (pages_for(self.window_tokens) + 2) + pages_for(placement.pass_tokens)
        return replace(
            placement,
            window_pages=min(pages, placement.kv_pages) if self.window_tokens else 0,
            states=sequences + 1 if self.state_bytes else 0,
        )


@dataclass(frozen=True)
class Placement:
    """`tiers` has an entry for each block. Slots are the buffers that streamed blocks pass through."""

    tiers: tuple[Tier, ...]
    table_in_ram: bool
    host_slots: int
    gpu_slots: int
    pass_tokens: int
    kv_pages: int
    kv_ram_pages: int = 0
    kv_disk_pages: int = 0
    index_bytes: int = 0
    longest_tokens: int = 0
    """The longest sequence that the cache and attention's scratch have room for."""
    window_pages: int = 0
    states: int = 0
    gpu_experts: int = 0
    ram_experts: int = 0
    """How many of each layer's experts that tier holds."""
    expert_slots: int = 0

    def capacity(self, kind: StateKind) -> tuple[int, int, int]:
        """Pages or states where compute reads them, then in RAM and on disk."""
        if kind is StateKind.RECURRENT:
            return self.states, 0, 0
        if kind is StateKind.WINDOW and not self.window_pages:
            return 0, 0, 0
        return self.kv_pages if kind is StateKind.PAGES else self.window_pages, self.kv_ram_pages, self.kv_disk_pages

    @property
    def home(self) -> Tier:
        """The tier that compute reads."""
        return Tier.GPU if self.gpu_slots or Tier.GPU in self.tiers else Tier.RAM

    @property
    def home_experts(self) -> int:
        return self.gpu_experts if self.home is Tier.GPU else self.ram_experts

    @property
    def pass_rows(self) -> int:
        """The most tokens that one pass may sample."""
        return min(self.pass_tokens, max(32, self.pass_tokens // 4))

    @property
    def kv_tokens(self) -> int:
        return self.kv_pages * PAGE_TOKENS


@dataclass(frozen=True)
class Split:
    """What the host computes beside a GPU: these blocks in RAM, and this share of the experts found only there."""

    blocks: tuple[int, ...] = ()
    experts: float = 0.0


@dataclass(frozen=True)
class Tuning:
    """The choices that a profile may fix. With no `batch`, the backlog decides how many requests run at once."""

    batch: int | None = None
    speculation: bool = True


def pages_for(tokens: float) -> int:
    return int(-(-tokens // PAGE_TOKENS))
