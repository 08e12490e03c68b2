"""Reads stored blocks, and multiplies them by inputs: as integers for quantised formats, and as floats for plain ones.

Each lane of a vector is another row, so that no product sums across a vector. Inputs are first rewritten as records,
one for each token and group of weights. A slab is the columns whose weights, for a panel of rows, fit in the L1 cache;
records are ordered by slab, then token, then group, which is the order they are read in.
"""

from collections.abc import Callable, Sequence
from functools import cache

from ragserve.kernels.cpu.instructions import InstructionSet
from ragserve.kernels.cpu.ir import F32, I8, I32, Value, Variable, joined, rounded
from ragserve.weights.formats import BF16, F16, Bits, Field, Format, Layout

_EACH_BYTE = 0x01010101

Operands = Callable[[int], Value]
"""A group of weights, for one vector of rows, as numbered vectors of I32."""


class BlockColumn:
    """The blocks at one place in consecutive rows. Bytes are loaded and transposed 16 at a time, when first needed."""

    def __init__(self, instructions: InstructionSet, address: Value, row_bytes: Value, block_bytes: int) -> None:
        self._instructions, self._code, self._block_bytes = instructions, address.code, block_bytes
        self._rows = [address + row_bytes * row for row in range(instructions.lanes)]
        self._words: dict[int, Value] = {}

    def word(self, at: int, size: int = 4) -> Value:
        """I32 lanes whose low bytes are the `size` bytes at `at`."""
        for skew in range(5 - size):
            if at - skew in self._words:
                return self._words[at - skew] >> 8 * skew if skew else self._words[at]
        self._load(min(at, self._block_bytes - 16))  # Never past the block, which may end the buffer.
        return self.word(at, size)

    def number(self, field: Field, index: int) -> Value:
        """One of the field's numbers, as F32."""

        def read(bits: Bits) -> Value:
            byte, shift = bits.place(index)
            return (self.word(byte, 1) >> shift) & (2**bits.width - 1)

        stored = read(field.low) | read(field.high) << field.low.width if field.high else read(field.low)
        return ((stored << 24).signed_shift(24) if field.signed else stored - field.zero).to(F32)

    def codes(self, field: Field, index: int) -> Value:
        """Four of the field's numbers from `index` on, a byte each, raised to be unsigned."""
        stored = self._four(field.low, index, 0)
        if field.high:
            stored |= self._four(field.high, index, field.low.width)
        if field.table:
            return self._instructions.look_up([value + field.unsigned_zero for value in field.table], stored)
        return stored ^ 128 * _EACH_BYTE if field.signed else stored

    def _four(self, bits: Bits, index: int, to_bit: int) -> Value:
        byte, shift = bits.place(index)
        if bits.run == 1:  # Four neighbouring bits of one byte. The product copies each to a byte of its own.
            word, shift = ((self.word(byte, 1) >> shift) & 15) * 0x00204081, 0
        else:
            word = self.word(byte)
        moved = word >> shift - to_bit if shift >= to_bit else word << to_bit - shift
        return moved & ((2**bits.width - 1) << to_bit) * _EACH_BYTE

    def _load(self, at: int) -> None:
        # Vector i takes rows i, i + 4, ... so that a transposition within each 16 bytes leaves the rows in order.
        a, b, c, d = (joined([self._code.load(row + at, I32, 4) for row in self._rows[i::4]]) for i in range(4))
        lanes = a.lanes

        def mixed(first: Value, second: Value, pattern: tuple[int, ...]) -> Value:
            return first.pick([base + i % 4 + i // 4 * lanes for base in range(0, lanes, 4) for i in pattern], second)

        for half, pattern in enumerate(((0, 4, 1, 5), (2, 6, 3, 7))):
            upper, lower = mixed(a, b, pattern), mixed(c, d, pattern)
            self._words[at + 8 * half] = mixed(upper, lower, (0, 1, 4, 5))
            self._words[at + 8 * half + 4] = mixed(upper, lower, (2, 3, 6, 7))


class Floats:
    """`Integers` has the same parts."""

    group_weights = operands = 8
    block_weights, slab_weights = 32, 64
    record_bytes, slab_record_bytes = 4 * group_weights, 4 * slab_weights

    def __init__(self, instructions: InstructionSet, format: Format) -> None:
        self.block_bytes, self.tile = format.size_bytes(self.block_weights), instructions.float_tile
        self._instructions, self._format = instructions, format

    def write_records(self, inputs: Value, records: Value) -> None:
        """Turns one block of a token's inputs into records."""
        inputs.code.store(records, inputs.code.load(inputs, F32, self.block_weights))

    def unpack(self, column: BlockColumn, group: int) -> Operands:
        def operand(index: int) -> Value:
            size = self._format.block_bytes
            word = column.word((group * self.group_weights + index) * size, size)
            if self._format == F16:
                return self._instructions.from_float16(word).view(I32)
            return word << 16 if self._format == BF16 else word

        return operand

    def multiply(self, weights: Sequence[Operands], records: Sequence[Value], totals: list[list[Variable]]) -> None:
        """Adds one group's products to `totals[vector][token]`."""
        code = records[0].code
        for index in range(self.group_weights):
            vectors = [operands(index).view(F32) for operands in weights]
            for token, record in enumerate(records):
                value = code.load(record + 4 * index, F32)
                for vector, own in zip(vectors, totals, strict=True):
                    own[token].value = code.multiply_add(vector, value, own[token].value)

    def finish(self, total: Value, first_record: Value, earlier: Value) -> Value:
        """Adds a slab's total to that of the slabs before."""
        return earlier + total


class Integers:
    """Inputs are rounded to 8 bits, with one scale for each block of weights, as llama.cpp rounds them.

    A group's operands are its codes, four to a lane, then its scale and perhaps its offset. A record is the inputs'
    codes, then what the weights' zero takes from their products, their sum, and their scale.
    """

    def __init__(self, instructions: InstructionSet, format: Format, layout: Layout) -> None:
        self.block_weights, self.block_bytes = format.block_weights, format.block_bytes
        self.tile = instructions.integer_tile
        self.group_weights = size = layout.group_weights
        self.slab_weights = max(256, 4 * size)
        self._instructions, self._layout, self._quads = instructions, layout, size // 4
        self._has_offset = layout.offset_at is not None
        self.operands, self.record_bytes = self._quads + 1 + self._has_offset, size + 12
        self.slab_record_bytes = self.slab_weights // size * self.record_bytes
        self._start_at, self._sum_at, self._scale_at = size, size + 4, size + 8
        zero, self._largest_code = layout.codes.unsigned_zero, layout.codes.unsigned_largest
        self._zero = zero - instructions.byte_sum.code_shift(self._largest_code)
        self._one_scale_a_slab = self.block_weights == self.slab_weights

    def write_records(self, inputs: Value, records: Value) -> None:
        code, size = inputs.code, self.group_weights
        if self._layout.mixed:
            values, inputs = code.load(inputs, F32, size), code.scratch(4 * size)
            for step in (2**bit for bit in range(size.bit_length() - 1)):
                signs = code.constant([-1.0 if at & step else 1.0 for at in range(size)], F32)
                values = code.multiply_add(values, signs, values.pick([at ^ step for at in range(size)]))
            code.store(inputs, values * size**-0.5)
        largest = Variable(code.constant(1e-30, F32, size))
        with code.loop(0, self.block_weights, size) as at:
            largest.value = code.max(code.on_floats("fabs", code.load(inputs + at * 4, F32, size)), largest.value)
        scale = largest.value.fold(code.max) * (1 / 127)
        inverse = code.constant(1, F32) / scale
        with code.loop(0, self.block_weights // size) as group:
            record = records + group * self.record_bytes
            codes = rounded(code.load(inputs + group * 4 * size, F32, size) * inverse)
            total = codes.sum()
            code.store(record, codes.to(I8))
            code.store(record + self._start_at, total * -self._zero)
            code.store(record + self._sum_at, total.to(F32) if self._one_scale_a_slab else total.to(F32) * scale)
            code.store(record + self._scale_at, scale)

    def unpack(self, column: BlockColumn, group: int) -> Operands:
        layout, from_float16 = self._layout, self._instructions.from_float16

        def scale() -> Value:
            if layout.exponent_scale:
                exponent = column.word(layout.scale_at, 1) & 255
                return exponent.code.where(exponent < 2, 0, (exponent - 1) << 23).view(F32)  # Below 2 is denormal.
            value = from_float16(column.word(layout.scale_at, 2))
            return value * column.number(layout.group_scales, group) if layout.group_scales else value

        def offset() -> Value:
            value = from_float16(column.word(layout.offset_at or 0, 2))
            return value * -1.0 * column.number(layout.group_offsets, group) if layout.group_offsets else value

        def operand(index: int) -> Value:
            if index < self._quads:
                return column.codes(layout.codes, group * self.group_weights + 4 * index)
            return (scale() if index == self._quads else offset()).view(I32)

        return operand

    def multiply(self, weights: Sequence[Operands], records: Sequence[Value], totals: list[list[Variable]]) -> None:
        code, lanes = records[0].code, self._instructions.lanes
        zeros = code.constant(0, I32, lanes)
        starts = [code.load(record + self._start_at, I32).spread(lanes) if self._zero else zeros for record in records]
        sums = [[self._instructions.byte_sum(start, self._largest_code) for start in starts] for _ in weights]
        for quad in range(self._quads):
            inputs = [code.load(record + 4 * quad, I32).spread(lanes) for record in records]
            for operands, own_sums in zip(weights, sums, strict=True):
                codes = operands(quad)
                for running, values in zip(own_sums, inputs, strict=True):
                    running.add(codes, values)
        for operands, own_sums, own_totals in zip(weights, sums, totals, strict=True):
            scale = operands(self._quads).view(F32)
            offset = operands(self._quads + 1).view(F32) if self._has_offset else None
            for record, running, total in zip(records, own_sums, own_totals, strict=True):
                both = scale if self._one_scale_a_slab else scale * code.load(record + self._scale_at, F32)
                total.value = code.multiply_add(running.total().to(F32), both, total.value)
                if offset is not None:
                    total.value = code.multiply_add(offset, code.load(record + self._sum_at, F32), total.value)

    def finish(self, total: Value, first_record: Value, earlier: Value) -> Value:
        if self._one_scale_a_slab:
            return total.code.multiply_add(total, total.code.load(first_record + self._scale_at, F32), earlier)
        return earlier + total


Arithmetic = Floats | Integers


@cache
def arithmetic_for(instructions: InstructionSet, format: Format) -> Arithmetic:
    return Integers(instructions, format, format.layout) if format.layout else Floats(instructions, format)
