"""Chooses what each pass computes, and records what it gave. The generation thread owns it.

There is one rule for prefill and decode: each sequence has tokens outstanding, and a pass spends a budget on them.
Background work gets the room that is then left idle, and gives up its pages to whoever asks.
"""

import secrets
from collections import Counter

from ragserve.generation.scheduling.batching import due_at, idle_tokens, long_prompt_slice, prefill_budget
from ragserve.generation.scheduling.guessing import DraftModel, Guessing, Odds
from ragserve.generation.scheduling.sequence import Chunk, Sequence
from ragserve.generation.scheduling.state import SequenceStates
from ragserve.placement.costs import PassCosts
from ragserve.placement.layout import ModelShape, Placement, Tuning
from ragserve.records import FinishReason

_LONGEST_DRAFT = 16
LONG_PROMPT_TOKENS = 1024


class Scheduler:
    """`long_rope_after` is the length past which the model rotates every position differently, if it does."""

    def __init__(
        self, model: ModelShape, long_rope_after: int | None, tuning: Tuning, draft_model: DraftModel | None = None
    ) -> None:
        self.states = SequenceStates(model)
        self.sequences: list[Sequence] = []
        self.counts: Counter[str] = Counter()  # By the names in `Counters`.
        self.max_context = model.max_context
        self._long_rope_after = long_rope_after or model.max_context
        self._model, self._tuning, self._draft_model = model, tuning, draft_model
        self._odds = Odds()
        self._salt = b""
        self._decoded = self._decode_passes = 16.0  # Decaying sums, whose ratio is the tokens that a pass yields.

    def retune(self, tuning: Tuning) -> None:
        """Later requests reuse no earlier one's pages, so that a trial cannot gain from the one before it."""
        self._tuning, self._salt = tuning, secrets.token_bytes(16)

    def add(self, sequence: Sequence, costs: PassCosts) -> None:
        tokens = 0 if self._tuning.batch else sequence.prompt_tokens
        sequence.due_at = due_at(sequence.arrived_at, tokens, costs)
        sequence.salt = self._salt + sequence.sampling.cache_salt.encode()
        sequence.long_rope = len(sequence.tokens) > self._long_rope_after
        self.sequences.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        self.sequences.remove(sequence)
        self.states.release(sequence)
        if self._draft_model:
            self._draft_model.forget(sequence)

    def resize(self, placement: Placement, may_grow: bool = True) -> None:
        for sequence in self.sequences:
            if self.states.outside(sequence, placement):
                self._preempt(sequence)
        self.states.resize(placement, may_grow)

    def forget_pages(self) -> None:
        """Starts again with no cache at all. Every sequence recomputes its own."""
        for sequence in self.sequences:
            sequence.forget()
        self.states = SequenceStates(self._model)

    def abandon(self, chunks: list[Chunk]) -> None:
        """After a pass that failed part way. Pages can be written twice, but recurrent state has moved on."""
        for chunk in chunks:
            if chunk.carry:
                self._preempt(chunk.sequence)

    def schedule(self, costs: PassCosts, typical_output: float, upstream: int) -> list[Chunk]:
        """The next pass, with its pages allocated. `upstream` more requests are on their way."""
        self.sequences.sort(key=lambda s: (s.sampling.is_background, not s.pages or self._is_long_prefill(s), s.due_at))
        asked = [sequence for sequence in self.sequences if not sequence.sampling.is_background]
        chunks, room = list[Chunk](), costs.placement.pass_tokens
        prefill_waits = self._fill(chunks, asked, room, costs, typical_output, upstream)
        if behind := self.sequences[len(asked) :]:
            room = idle_tokens(sum(chunk.count for chunk in chunks), costs)
            prefill_waits |= self._fill(chunks, behind, room, costs, typical_output, None) and not asked
        for chunk in chunks:
            chunk.carry = self.states.carry(chunk)

        if self._tuning.speculation:
            first = asked or behind
            most = {c.sequence: self._longest_draft(c) * (c.sequence in first) for c in chunks}
            gained, requests = self._decoded / self._decode_passes, len(first) + upstream
            guessing = Guessing(chunks, most, self.states.grow, self._odds, costs, gained, requests, prefill_waits)
            try:
                guessing.add(self._draft_model, typical_output)
            except BaseException:
                self.abandon(chunks)
                raise
        return chunks

    def _fill(
        self,
        chunks: list[Chunk],
        sequences: list[Sequence],
        room: int,
        costs: PassCosts,
        typical_output: float,
        upstream: int | None,
    ) -> bool:
        """Adds up to `room` tokens of these sequences, and all that fit if nobody waits for them (`upstream` is None).

        Returns whether a prompt that could have gone in is left waiting.
        """
        most_rows, before = costs.placement.pass_rows, len(chunks)
        for sequence in sequences:
            count = min(sequence.outstanding, room)
            if len(chunks) < most_rows and count and sequence.decoding and self._grow(sequence, count, chunks):
                chunks.append(Chunk(sequence, count, []))
                room -= count

        prefilling = self._prefillable(sequences, typical_output, most_rows - len(chunks))
        if prefilling and room > 0 and upstream is not None and not self._tuning.batch:
            rests = (self._likely_rest(chunk.sequence, typical_output) for chunk in chunks)
            passes = [max(1.0, tokens * self._decode_passes / self._decoded) for tokens in rests]
            later = upstream + len(sequences) - len(chunks) - len(prefilling)
            room = prefill_budget([sequence.outstanding for sequence in prefilling], passes, later, room, costs)
        waiting_tokens = sum(sequence.outstanding for sequence in prefilling)
        for sequence in prefilling:
            is_long = self._is_long_prefill(sequence)
            if room <= 0 or (is_long and any(not chunk.sequence.decoding for chunk in chunks[before:])):
                break
            if not sequence.pages:
                self.states.reuse(sequence)
                self.counts["prefix_hit_tokens"] += sequence.cached
                waiting_tokens -= sequence.cached
            if is_long:
                room = long_prompt_slice(sequence.cached, room, 1 if upstream is None else len(sequences), costs)
            if self._grow(sequence, count := min(room, sequence.outstanding), chunks):
                chunks.append(Chunk(sequence, count, []))
                room, waiting_tokens = room - count, waiting_tokens - count
        return waiting_tokens > 0

    def record(self, chunk: Chunk, sampled: list[int]) -> FinishReason | None:
        """Takes the tokens sampled at the chunk's rows, for as long as they confirm its guesses.

        Tokens that the grammar then forces need no sampling, and the next pass computes them all at once.
        """
        sequence, right_guesses = chunk.sequence, 0
        before, decoding = sequence.output_tokens, sequence.decoding
        sequence.passes += 1
        finish_reason: FinishReason | None = None
        for token, guess in zip(sampled, [*chunk.guesses, None], strict=False):
            if finish_reason := self._take(sequence, token):
                break
            if guess is not None:
                self._odds.observe(guess, token == guess.token)
            if guess is None or token != guess.token:
                break
            right_guesses += 1
        self.states.commit(chunk, right_guesses)
        self.counts.update(pass_tokens=chunk.size, drafted_tokens=len(chunk.guesses), accepted_tokens=right_guesses)
        for token in sequence.forced() if sampled and not finish_reason else ():
            if finish_reason := self._take(sequence, token):
                break

        gained = sequence.new_tokens = sequence.output_tokens - before
        if decoding:
            self._decoded, self._decode_passes = 0.99 * self._decoded + gained, 0.99 * self._decode_passes + 1
        if not sequence.long_rope and len(sequence.tokens) > self._long_rope_after:
            self._preempt(sequence)  # Its cached keys were rotated for a short sequence.
            sequence.long_rope = True
        return finish_reason

    def _take(self, sequence: Sequence, token: int) -> FinishReason | None:
        sequence.append(token)
        return "stop" if sequence.report() else None if self._room(sequence) else "length"

    def _prefillable(self, sequences: list[Sequence], typical_output: float, most: int) -> list[Sequence]:
        """The sequences with a prompt to compute, as far as the cache could see them all to their likely end."""
        chosen, spare, limit = [], self.states.available(), self._tuning.batch
        running = sum(bool(sequence.pages) for sequence in sequences)
        in_the_way = sum(bool(sequence.pages) and self._is_long_prefill(sequence) for sequence in sequences)
        if sequences and not sequences[0].sampling.is_background:
            in_the_way += sum(bool(sequence.pages) for sequence in self.sequences[len(sequences) :])
        is_full = False
        for sequence in sequences:
            likely_end = len(sequence.tokens) + self._likely_rest(sequence, typical_output)
            for kind, count in self.states.lacking(sequence, likely_end, 1).items():
                spare[kind] -= count
            if not sequence.pages:
                # A short prompt that is due before a long one may take its pages.
                lacks_room = min(spare.values()) < 0 and (not in_the_way or self._is_long_prefill(sequence))
                is_full |= running > 0 and (lacks_room or (limit is not None and running >= limit))
                if is_full:
                    continue
                running += 1
            elif self._is_long_prefill(sequence):
                in_the_way -= 1
            if not sequence.decoding:
                chosen.append(sequence)
        return chosen[:most]

    def _is_long_prefill(self, sequence: Sequence) -> bool:
        """A long prompt goes in slices, and having started does not put it ahead of those that are due sooner."""
        return len(sequence.tokens) > LONG_PROMPT_TOKENS and not sequence.decoding and not self._tuning.batch

    def _likely_rest(self, sequence: Sequence, typical_output: float) -> float:
        """How many more tokens the sequence will probably generate."""
        return min(self._room(sequence), max(typical_output - sequence.output_tokens, sequence.output_tokens / 4, 1.0))

    def _room(self, sequence: Sequence) -> int:
        """How many more tokens the sequence may generate."""
        return min(sequence.sampling.max_tokens - sequence.output_tokens, self.max_context - len(sequence.tokens))

    def _grow(self, sequence: Sequence, count: int, scheduled: list[Chunk]) -> bool:
        """Gives `sequence` room for `count` more tokens, preempting later sequences if it must."""
        while not self.states.grow(sequence, sequence.cached + count):
            busy = {sequence, *(chunk.sequence for chunk in scheduled)}
            victim = next((other for other in reversed(self.sequences) if other.pages and other not in busy), None)
            if victim is None or victim.sampling.is_background < sequence.sampling.is_background:
                return False
            self._preempt(victim)
        return True

    def _preempt(self, sequence: Sequence) -> None:
        self.states.release(sequence, wanted_again=True)

    def _longest_draft(self, chunk: Chunk) -> int:
        sequence = chunk.sequence
        if not sequence.decoding or not chunk.sampled_tokens:
            return 0
        before_long_rope = _LONGEST_DRAFT if sequence.long_rope else self._long_rope_after - len(sequence.tokens)
        return max(0, min(_LONGEST_DRAFT, self._room(sequence) - 1, before_long_rope))
