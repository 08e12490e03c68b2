"""How one group of weights meets one group of inputs: as integers for quantised formats, and as floats for plain ones.

Inputs are first rewritten as records, one for each token and group. A slab is the columns whose weights, for a panel of
rows, fit in the L1 cache; records are ordered by slab, then token, then group, which is the order they are read in.
"""

from collections.abc import Callable, Sequence

from ragserve.kernels.cpu.blocks import BlockColumn
from ragserve.kernels.cpu.instructions import InstructionSet
from ragserve.kernels.cpu.ir import F32, I8, I32, Value, Variable, rounded
from ragserve.weights.formats import BF16, F16, Format, Layout

Operands = Callable[[int], Value]
"""A group of weights, for one vector of rows, as numbered vectors of I32."""


class Floats:
    """`Integers` has the same parts."""

    group_weights = operands = 8
    block_weights, slab_weights, record_bytes = 32, 64, 32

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


def arithmetic_for(instructions: InstructionSet, format: Format) -> Arithmetic:
    return Integers(instructions, format, format.layout) if format.layout else Floats(instructions, format)
