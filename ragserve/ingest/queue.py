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
from dataclasses import dataclass
from sqlite3 import Connection

from ragserve.errors import CancelledError, KnowledgeBaseError
from ragserve.index import database
from ragserve.index.folder import Index
from ragserve.index.writer import Writer
from ragserve.ingest import uploads
from ragserve.ingest.gpu import GpuEmbedding
from ragserve.memory import Account
from ragserve.memory.shares import INGEST_BYTES
from ragserve.records import Progress, no_progress
from ragserve.threads import CHECK_INTERVAL_S, Check, carry_on

log = logging.getLogger(__name__)

LEAST_RUN_S = 0.2  # After a change has been passed, so that a stream of small ones cannot stop it.
_MOST_STARTED = 3  # Each holds a reader and a connection.
_LEASE_BYTES = INGEST_BYTES // (_MOST_STARTED + 1)  # A backup fits beside them.


@dataclass(eq=False)
class Ticket:
    """A change's place in the queue. `size_bytes` is how much it has to read, which it may correct."""

    size_bytes: float
    has_started: bool = False
    resumed_at: float = -math.inf


@dataclass(frozen=True)
class WriterTurn:
    """What a change writes with. Its `progress` raises, as `check` does, once the change has been stopped."""

    ticket: Ticket
    db: Connection
    writer: Writer
    progress: Progress
    check: Check


class WriterQueue:
    def __init__(self, index: Index, account: Account, card: GpuEmbedding) -> None:
        self.tickets: list[Ticket] = []
        self._index, self._account, self._card = index, account, card
        self._threads: list[int] = []  # Of all that `close` must wait for.
        self._is_closed = False
        self._changed = threading.Condition()
        self._lock = ExitStack()

    @contextmanager
    def turn(
        self, size_bytes: float = math.inf, progress: Progress = no_progress, check: Check = carry_on
    ) -> Iterator[WriterTurn]:
        """What the block has not published when it ends is undone."""
        folder, ticket = self._index.folder, Ticket(size_bytes)
        with self._stoppable(progress, check) as (progress, check), self._first(ticket, check), ExitStack() as stack:
            stack.enter_context(self._account.wait_for("ingest", _LEASE_BYTES, check))
            if is_alone := self._started() == 1:
                self._lock.enter_context(database.writer_lock(database.existing(folder).parent, progress))
            db = stack.enter_context(database.transaction(folder, progress, self._account.shares["ingest"] // 8))
            if is_alone:
                uploads.recover(db, folder)
            writer = Writer(db, self._index, progress, stack.enter_context(self._card.embedding()))
            yield (turn := WriterTurn(ticket, db, writer, progress, check))
            if self._started() == 1:
                self._tidy(turn)

    @contextmanager
    def beside(self, progress: Progress) -> Iterator[Progress]:
        """For long work that only reads the index. It needs no turn, but takes a lease and can be stopped."""
        with self._stoppable(progress) as (progress, check), self._account.wait_for("ingest", _LEASE_BYTES, check):
            yield progress

    def give_way(self, turn: WriterTurn) -> None:
        """Lets a change of less than half the size go first, if one waits. No statement may be open."""
        turn.check()
        if self._started() < _MOST_STARTED and time.monotonic() >= turn.ticket.resumed_at + LEAST_RUN_S:
            waiting = (ticket for ticket in list(self.tickets) if not ticket.has_started)
            if smaller := next((each for each in waiting if 2 * each.size_bytes < turn.ticket.size_bytes), None):
                self._wait_behind(turn, [smaller])

    def go_back(self, turn: WriterTurn) -> bool:
        """Waits behind the changes that this one has passed. Returns whether there were any."""
        if passed := [ticket for ticket in list(self.tickets) if ticket.has_started and ticket is not turn.ticket]:
            self._wait_behind(turn, passed)
        return bool(passed)

    def close(self) -> None:
        """Stops every change, and returns once they have ended, or at once if it is called from inside one."""
        with self._changed:
            self._is_closed = True
            self._changed.wait_for(lambda: not self._threads or threading.get_ident() in self._threads)

    @contextmanager
    def _stoppable(self, progress: Progress, check: Check = carry_on) -> Iterator[tuple[Progress, Check]]:
        def check_both() -> None:
            check()
            if self._is_closed:
                raise CancelledError("the change was stopped; each document is wholly old or wholly new")

        def checked_progress(task: str, done: int, total: int) -> None:
            check_both()
            progress(task, done, total)

        with self._changed:
            check_both()
            self._threads.append(threading.get_ident())
        try:
            yield checked_progress, check_both
        finally:
            with self._changed:
                self._threads.remove(threading.get_ident())
                self._changed.notify_all()

    @contextmanager
    def _first(self, ticket: Ticket, check: Check) -> Iterator[None]:
        try:
            with self._changed:
                self.tickets.append(ticket)
                while not self._changed.wait_for(lambda: self.tickets[0] is ticket, CHECK_INTERVAL_S):
                    check()
                ticket.has_started = True
            check()
            yield
        finally:
            with self._changed:
                self.tickets.remove(ticket)
                if not self._started():
                    self._lock.close()
                self._changed.notify_all()

    def _wait_behind(self, turn: WriterTurn, others: list[Ticket]) -> None:
        turn.writer.publish()
        turn.db.commit()
        with self._changed:
            self.tickets.sort(key=lambda ticket: ticket not in others)
            self._changed.notify_all()
            self._changed.wait_for(lambda: self.tickets[0] is turn.ticket)
        turn.ticket.resumed_at = time.monotonic()
        turn.check()
        turn.db.execute("BEGIN IMMEDIATE")

    def _started(self) -> int:
        return sum(ticket.has_started for ticket in list(self.tickets))

    def _tidy(self, turn: WriterTurn) -> None:
        """The change stands whatever becomes of this, and the next one does what is left."""
        try:
            with database.explained(self._index.folder):
                turn.writer.compact()
                database.shrink(turn.db)
        except (KnowledgeBaseError, CancelledError) as error:
            log.warning("The change is saved, but the index was not tidied after it: %s", error)
