"""What each sequence remembers between passes, and who holds it. The generation thread owns it; it moves no data.

There are three kinds, each with a pool. Full attention keeps a page for every 16 tokens. Sliding windows give up their
pages as they pass. Recurrent state is one slot, which cannot be cut back: so a pass never saves it past a guess, and a
prefix can be reused only from a snapshot, which is taken where a second prompt parts from an earlier one.
"""

from ragserve.generation.scheduling.pages import Move, PagePool
from ragserve.generation.scheduling.sequence import Chunk, Sequence
from ragserve.kernels.carry import Carry
from ragserve.placement.costs import Work
from ragserve.placement.layout import PAGE_TOKENS, ModelShape, Placement, StateKind, pages_for

PAGES, WINDOW, RECURRENT = StateKind


class SequenceStates:
    def __init__(self, model: ModelShape) -> None:
        self._pools = {kind: PagePool() for kind in StateKind}
        self._window_tokens, self.recurrent = model.window_tokens, model.state_bytes > 0

    @property
    def pages(self) -> PagePool:
        return self._pools[PAGES]

    @property
    def in_use(self) -> int:
        return sum(pool.in_use for pool in self._pools.values())

    def available(self) -> dict[StateKind, int]:
        return {kind: pool.available for kind, pool in self._pools.items()}

    def lacking(self, sequence: Sequence, end: float, step_tokens: float) -> dict[StateKind, int]:
        """What more the sequence must hold to reach `end`, if no pass takes it further than `step_tokens`."""
        pages, window = pages_for(end), pages_for(self._window_tokens + step_tokens) + 1
        in_window = min(pages - sequence.window_start, window) if self._window_tokens else 0
        return {
            PAGES: max(0, pages - len(sequence.pages)),
            WINDOW: max(0, in_window - len(sequence.window_pages)),
            RECURRENT: int(self.recurrent and sequence.slot is None),
        }

    def has_room(self, lacking: dict[StateKind, int]) -> bool:
        return all(count <= self._pools[kind].available for kind, count in lacking.items())

    def grow(self, sequence: Sequence, end: int) -> bool:
        """Gives the sequence room up to `end`, or nothing if there is not enough."""
        if not self.has_room(lacking := self.lacking(sequence, end, end)):
            return False
        sequence.pages += [self._pools[PAGES].allocate() for _ in range(lacking[PAGES])]
        sequence.window_pages += [self._pools[WINDOW].allocate() for _ in range(lacking[WINDOW])]
        if lacking[RECURRENT]:
            sequence.slot = self._pools[RECURRENT].allocate()
        return True

    def reuse(self, sequence: Sequence) -> None:
        """Starts a sequence from the longest prefix of which every kind is still held."""
        most = min((len(sequence.tokens) - 1) // PAGE_TOKENS, self.pages.available)  # The last token gives logits.
        known = next((page for page in range(most) if not self.pages.knows(sequence.key(page))), most)
        count = next((count for count in range(known, 0, -1) if self._can_resume(sequence, count)), 0)
        sequence.cached, sequence.window_start = count * PAGE_TOKENS, self._window_start(count * PAGE_TOKENS)
        sequence.snapshot_at = known * PAGE_TOKENS if self.recurrent else 0
        wanted = {PAGES: range(count), WINDOW: range(sequence.window_start, count if self._window_tokens else 0)}
        wanted[RECURRENT] = range(count)[-1:] if self.recurrent else range(0)
        for kind, held in zip(StateKind, (sequence.pages, sequence.window_pages, sequence.borrowed), strict=True):
            for page in wanted[kind]:
                if (claimed := self._pools[kind].claim(sequence.key(page))) is None:  # Pushed out by those before it.
                    self.release(sequence)
                    return
                held.append(claimed)

    def carry(self, chunk: Chunk) -> Carry | None:
        """Where the chunk's recurrent state comes from and goes. The sequence must have room for it."""
        sequence, pool = chunk.sequence, self._pools[RECURRENT]
        if sequence.slot is None:
            return None
        source = sequence.borrowed[0] if sequence.borrowed else sequence.slot if sequence.cached else -1
        if 0 < (tokens := sequence.snapshot_at - sequence.cached) <= chunk.count and pool.available:
            sequence.borrowed.append(pool.allocate())
            return Carry(source, sequence.slot, chunk.count, sequence.borrowed[-1], tokens)
        return Carry(source, sequence.slot, chunk.count)

    def commit(self, chunk: Chunk, right_guesses: int) -> None:
        """After a pass. Recurrent state has not kept even the right guesses, so the next pass goes over them again."""
        sequence, named = chunk.sequence, chunk.sequence.cached // PAGE_TOKENS
        sequence.cached += chunk.count + (0 if self.recurrent else right_guesses)
        for page in range(named, sequence.cached // PAGE_TOKENS):
            self.pages.name(sequence.pages[page], sequence.key(page))
            if self._window_tokens:
                self._pools[WINDOW].name(sequence.window_pages[page - sequence.window_start], sequence.key(page))
        passed = self._window_start(sequence.cached) - sequence.window_start
        self._pools[WINDOW].release(sequence.window_pages[:passed])
        sequence.window_pages, sequence.window_start = sequence.window_pages[passed:], sequence.window_start + passed
        if chunk.carry and chunk.carry.snapshot_tokens:
            self._pools[RECURRENT].name(chunk.carry.snapshot, sequence.key(sequence.snapshot_at // PAGE_TOKENS - 1))
        self._pools[RECURRENT].release(sequence.borrowed)
        sequence.borrowed = []

    def release(self, sequence: Sequence, wanted_again: bool = False) -> None:
        for kind, held in self._held(sequence).items():
            self._pools[kind].release(held, wanted_again)
        sequence.forget()

    def outside(self, sequence: Sequence, placement: Placement) -> bool:
        """Whether the sequence holds a place that `placement` lacks."""
        return any(
            place >= placement.capacity(kind)[0] for kind, held in self._held(sequence).items() for place in held
        )

    def resize(self, placement: Placement, may_grow: bool) -> None:
        for kind, pool in self._pools.items():
            on_device, *lower = placement.capacity(kind)
            pool.resize(on_device if may_grow else min(on_device, pool.capacity), *lower)

    def take_moves(self) -> list[tuple[StateKind, Move]]:
        return [(kind, move) for kind, pool in self._pools.items() for move in pool.take_moves()]

    def _held(self, sequence: Sequence) -> dict[StateKind, list[int]]:
        slots = sequence.borrowed + ([] if sequence.slot is None else [sequence.slot])
        return {PAGES: sequence.pages, WINDOW: sequence.window_pages, RECURRENT: slots}

    def _window_start(self, position: int) -> int:
        """The first page that a token at this position sees."""
        return max(0, position - self._window_tokens + 1) // PAGE_TOKENS if self._window_tokens else 0

    def _can_resume(self, sequence: Sequence, pages: int) -> bool:
        states, windows = self._pools[RECURRENT], self._pools[WINDOW]
        if self.recurrent and not (states.available > 1 and states.knows(sequence.key(pages - 1))):
            return False
        seen = range(self._window_start(pages * PAGE_TOKENS), pages if self._window_tokens else 0)
        return len(seen) <= windows.available and all(windows.knows(sequence.key(page)) for page in reversed(seen))


def work_of(chunks: list[Chunk]) -> Work:
    return Work(
        tokens=sum(chunk.size for chunk in chunks),
        rows=max(1, sum(chunk.sampled_tokens for chunk in chunks)),
        context=sum(chunk.end for chunk in chunks),
        pairs=sum(chunk.size * chunk.end for chunk in chunks),
    )
