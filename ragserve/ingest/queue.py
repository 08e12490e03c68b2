"""The queue in which the changes of one process wait for the index. Each runs on the thread that asked for it.

Only the first in the queue writes. Between two passages it commits and lets a much smaller change go before it, so
that a note never waits for a book. The queue holds the lock against other processes while any change has started.
"""

import logging
import math
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from ragserve.errors import CancelledError, KnowledgeBaseError
from ragserve.index import database
from ragserve.index.database import Database
from ragserve.index.folder import Index
from ragserve.index.writer import Writer
from ragserve.ingest import uploads
from ragserve.ingest.gpu import GpuEmbedding
from ragserve.memory import Account, Lease
from ragserve.memory.shares import INGEST_BYTES
from ragserve.records import Progress, no_progress
from ragserve.threads import CHECK_INTERVAL_S, Check, carry_on

log = logging.getLogger(__name__)

LEAST_RUN_S = 0.2  # After a change has been passed, so that a stream of small ones cannot stop it.
LONGEST_PAUSE_S = 1.5  # On shared cores, answers and a change each take several times as long side by side.
_MOST_STARTED = 3  # Each holds a reader and a connection.
_LEASE_BYTES = INGEST_BYTES // (_MOST_STARTED + 1)  # A backup fits beside them.


@dataclass(eq=False)
class WriterTurn:
    """A change's place in the queue, and what it writes with once it has started.

    `size_bytes` is how much it has to read, which it may correct. `progress` raises, as `check` does, once the change
    has been stopped.
    """

    size_bytes: float
    progress: Progress
    check: Check
    has_started: bool = False
    resumed_at: float = -math.inf
    db: Database = field(init=False)
    writer: Writer = field(init=False)


class WriterQueue:
    def __init__(self, index: Index, account: Account, card: GpuEmbedding) -> None:
        self.turns: list[WriterTurn] = []
        self.closed, self.shares_cores = threading.Event(), False  # With a generator that computes on the CPU.
        self._index, self._account, self._card = index, account, card
        self._threads: list[int] = []  # Of all that `close` must wait for.
        self._changed = threading.Condition()
        self._shared = ExitStack()  # What the started changes hold between them.

    @contextmanager
    def turn(
        self, size_bytes: float = math.inf, progress: Progress = no_progress, check: Check = carry_on
    ) -> Iterator[WriterTurn]:
        """What the block has not published when it ends is undone."""
        folder, cache_bytes = self._index.folder, self._account.shares["ingest"] // 8
        with self._admitted(size_bytes, progress, check) as turn, self._first(turn), self._lease(turn):
            if is_alone := self._started() == 1:
                self._shared.enter_context(database.writer_lock(database.existing(folder).parent, turn.progress))
                self._shared.callback(self._card.release)
            with database.transaction(folder, turn.progress, cache_bytes) as turn.db:
                if is_alone:
                    uploads.recover(turn.db)
                turn.writer = Writer(turn.db, self._index, turn.progress, self._card.embed)
                yield turn
                if self._started() == 1:
                    self._tidy(turn)

    @contextmanager
    def beside(self, progress: Progress) -> Iterator[Progress]:
        """For long work that only reads the index. It does not queue, but takes a lease and can be stopped."""
        with self._admitted(0, progress, carry_on) as turn, self._lease(turn):
            yield turn.progress

    def give_way(self, turn: WriterTurn) -> None:
        """Lets a change under half the size go first, or else the answers under way. No statement may be open."""
        turn.check()
        if time.monotonic() < turn.resumed_at + LEAST_RUN_S:
            return
        waiting = (each for each in list(self.turns) if not each.has_started and self._started() < _MOST_STARTED)
        if smaller := next((each for each in waiting if 2 * each.size_bytes < turn.size_bytes), None):
            self._wait_behind(turn, [smaller])
        elif self.shares_cores and not turn.writer.is_awaited:
            ends_at = time.monotonic() + LONGEST_PAUSE_S
            while self._account.taken["answering"] and len(self.turns) == 1 and time.monotonic() < ends_at:
                self.closed.wait(CHECK_INTERVAL_S)
                turn.check()
                turn.resumed_at = time.monotonic()

    def go_back(self, turn: WriterTurn) -> bool:
        """Waits behind the changes that this one has passed. Returns whether there were any."""
        if passed := [each for each in list(self.turns) if each.has_started and each is not turn]:
            self._wait_behind(turn, passed)
        return bool(passed)

    def close(self) -> None:
        """Stops every change, and returns once they have ended, or at once if it is called from inside one."""
        with self._changed:
            self.closed.set()
            self._changed.wait_for(lambda: not self._threads or threading.get_ident() in self._threads)

    @contextmanager
    def _admitted(self, size_bytes: float, progress: Progress, check: Check) -> Iterator[WriterTurn]:
        def check_both() -> None:
            check()
            if self.closed.is_set():
                raise CancelledError("the change was stopped; each document is wholly old or wholly new")

        def checked_progress(task: str, done: int, total: int) -> None:
            check_both()
            progress(task, done, total)

        with self._changed:
            check_both()
            self._threads.append(threading.get_ident())
        try:
            yield WriterTurn(size_bytes, checked_progress, check_both)
        finally:
            with self._changed:
                self._threads.remove(threading.get_ident())
                self._changed.notify_all()

    @contextmanager
    def _first(self, turn: WriterTurn) -> Iterator[None]:
        try:
            with self._changed:
                self.turns.append(turn)
                while not self._changed.wait_for(lambda: self.turns[0] is turn, CHECK_INTERVAL_S):
                    turn.check()
                turn.has_started = True
            turn.check()
            yield
        finally:
            with self._changed:
                self.turns.remove(turn)
                if not self._started():
                    self._shared.close()
                self._changed.notify_all()

    def _wait_behind(self, turn: WriterTurn, others: list[WriterTurn]) -> None:
        turn.writer.publish()
        turn.db.commit()
        with self._changed:
            self.turns.sort(key=lambda each: each not in others)
            self._changed.notify_all()
            self._changed.wait_for(lambda: self.turns[0] is turn)
        turn.resumed_at = time.monotonic()
        turn.check()
        turn.db.execute("BEGIN IMMEDIATE")

    def _lease(self, turn: WriterTurn) -> Lease:
        return self._account.wait_for("ingest", _LEASE_BYTES, turn.check)

    def _started(self) -> int:
        return sum(turn.has_started for turn in list(self.turns))

    def _tidy(self, turn: WriterTurn) -> None:
        """The change stands whatever becomes of this, and the next one does what is left."""
        try:
            with database.explained(self._index.folder):
                turn.writer.compact()
                turn.db.commit_and_shrink()
        except (KnowledgeBaseError, CancelledError) as error:
            log.warning("The change is saved, but the index was not tidied after it: %s", error)
