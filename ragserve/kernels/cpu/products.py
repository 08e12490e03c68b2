"""Matrix products on the CPU that read weights in their stored form, at any number of tokens.

One token is multiplied straight from the stored blocks, at the speed of memory. For more, each slab of a panel of
rows is unpacked once into the L1 cache, and every token passes over it. Both add in the same order, so a token's result
does not depend on the tokens beside it. Up to about eight tokens, prefetching hides the unpacking.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ragserve.kernels import table
from ragserve.kernels.cpu.blocks import Arithmetic, BlockColumn, Operands, arithmetic_for
from ragserve.kernels.cpu.instructions import InstructionSet
from ragserve.kernels.cpu.ir import F32, I8, I32, Code, Value, Variable, divide_up, joined
from ragserve.kernels.cpu.jit import compiled, in_turn
from ragserve.weights.formats import Format, Matrix

JOB_TOKENS = 264  # Their records stay in the L2 cache while a panel's slabs pass.
_LINE_BYTES = 64
_STREAMS = 4  # The L2 cache fills faster from several stretches of memory at once than from one.
_PARALLEL_BYTES = 2**16
# For one token. They are bytes and not rows, since a few short rows are used up before the next have arrived.
_AHEAD_BYTES, _JOB_BYTES = 2**14, 2**16

Place = Callable[[Value], Value]
"""From a token's number within a job to its number among the inputs, or among the outputs."""


def expands(instructions: InstructionSet, matrix: Matrix) -> bool:
    return matrix.columns % 32 > 0 or matrix.rows < instructions.lanes


def products(instructions: InstructionSet, x: Tensor, matrices: Sequence[Matrix]) -> list[Tensor]:
    x, (tokens, columns) = x.contiguous(), x.shape
    odd = [matrix.columns != columns or expands(instructions, matrix) for matrix in matrices]
    formats = {matrix.format for matrix, is_odd in zip(matrices, odd, strict=True) if not is_odd}
    records = {format: records_of(instructions, x, format) for format in formats}
    outputs = [torch.empty(tokens, matrix.rows, dtype=torch.float32) for matrix in matrices]
    parallel = sum(matrix.data.nbytes for matrix in matrices) * tokens >= _PARALLEL_BYTES
    for matrix, out, is_odd in zip(matrices, outputs, odd, strict=True):
        if is_odd:
            in_turn(lambda out, x, matrix: out.copy_(table.product(x, matrix)), out, x, matrix)
        else:
            kernel = compiled(_product, instructions, matrix.format, tokens == 1)
            operands = records[matrix.format], out, tokens, matrix.rows, columns, matrix.data
            kernel(parallel, *operands, independent=out is not outputs[0])
    return outputs


def dequantize(instructions: InstructionSet, matrix: Matrix, dtype: torch.dtype) -> Tensor:
    """For the few rows of a pass's embeddings: every lane of a vector reads the same block."""
    if matrix.format.layout is None or matrix.format.layout.mixed or dtype != torch.float32:
        return matrix.dense(dtype)
    out, kernel = torch.empty(matrix.rows, matrix.columns), compiled(_dequantize, instructions, matrix.format)
    kernel(matrix.rows > 8, matrix.data, out, out.numel() // matrix.format.block_weights)
    return out


def _dequantize(code: Code, instructions: InstructionSet, format: Format) -> None:
    (data, out, blocks), arithmetic = code.integers(3), arithmetic_for(instructions, format)
    assert format.layout is not None
    size, zero = arithmetic.group_weights, format.layout.codes.unsigned_zero
    with code.shares(blocks, 64) as block:
        column = BlockColumn(instructions, data + block * format.block_bytes, code.constant(0), format.block_bytes)
        for group in range(format.block_weights // size):
            operands = arithmetic.unpack(column, group)
            scale, *offset = (operands(index).view(F32).lane(0) for index in range(size // 4, arithmetic.operands))
            codes = joined([operands(quad).pick([0]) for quad in range(size // 4)]).view(I8).to(I32) - zero
            code.store(out + (block * format.block_weights + group * size) * 4, sum(offset, codes.to(F32) * scale))


def records_of(instructions: InstructionSet, x: Tensor, format: Format) -> Tensor:
    """The contiguous `x`, as products with that format read it."""
    records = empty_records(instructions, format, *x.shape)
    compiled(_records, instructions, format)(len(x) > 8, x, records, *x.shape)
    return records


def empty_records(instructions: InstructionSet, format: Format, tokens: int, columns: int) -> Tensor:
    arithmetic = arithmetic_for(instructions, format)
    slabs = -(-columns // arithmetic.slab_weights)
    return torch.empty(tokens * slabs * arithmetic.slab_record_bytes, dtype=torch.uint8)


def _records(code: Code, instructions: InstructionSet, format: Format) -> None:
    x, records, tokens, columns = code.integers(4)
    with code.shares(tokens, 8) as token:
        write_records(arithmetic_for(instructions, format), x, records, token, tokens, columns)


def write_records(
    arithmetic: Arithmetic, x: Value, records: Value, token: Value, tokens: Value, columns: Value
) -> None:
    with x.code.loop(0, columns, arithmetic.block_weights) as column:
        slab, group = column // arithmetic.slab_weights, column % arithmetic.slab_weights // arithmetic.group_weights
        first = records + (slab * tokens + token) * arithmetic.slab_record_bytes + group * arithmetic.record_bytes
        arithmetic.write_records(x + (token * columns + column) * 4, first)


class Product:
    """The first arguments of every product, and the addresses that follow from them."""

    def __init__(self, code: Code, instructions: InstructionSet, format: Format) -> None:
        self._records, self._out, self.tokens, self.rows, columns = code.integers(5)
        self._code, self._instructions = code, instructions
        self.arithmetic = arithmetic = arithmetic_for(instructions, format)
        self.block_groups = arithmetic.block_weights // arithmetic.group_weights
        self.slab_blocks = arithmetic.slab_weights // arithmetic.block_weights
        self.blocks = columns // arithmetic.block_weights
        self.slabs, self.row_bytes = divide_up(self.blocks, self.slab_blocks), self.blocks * arithmetic.block_bytes

    def blocks_in(self, slab: Value) -> Value:
        if self.slab_blocks == 1:
            return self._code.constant(1)
        return self._code.min(self.blocks - slab * self.slab_blocks, self.slab_blocks)

    def whole_vector(self, row: Value) -> Value:
        """A vector that would pass the last row steps back. The rows that it repeats get the same results twice."""
        return self._code.min(row, self.rows - self._instructions.lanes)

    def column(self, weights: Value, row: Value, slab: Value, block: Value) -> BlockColumn:
        address = weights + row * self.row_bytes + (slab * self.slab_blocks + block) * self.arithmetic.block_bytes
        return BlockColumn(self._instructions, address, self.row_bytes, self.arithmetic.block_bytes)

    def first_record(self, slab: Value, token: Value) -> Value:
        return self._records + (slab * self.tokens + token) * self.arithmetic.slab_record_bytes

    def place(self, token: Value, row: Value) -> Value:
        return self._out + (token * self.rows + row) * 4


class _Prefetcher:
    """Brings the rows that come next into a cache, a step at a time, while the present ones are multiplied."""

    def __init__(self, code: Code, product: Product, lanes: int, streams: int, cache_level: int) -> None:
        self._code, self._product, self._streams, self._cache_level = code, product, streams, cache_level
        self._next, self._pace, self._stream_bytes = (Variable(code.constant(0)) for _ in range(3))
        group_bytes = lanes * product.arithmetic.block_bytes / product.block_groups
        self._steps_a_group = group_bytes / (streams * _LINE_BYTES)

    def steps_for(self, groups: int) -> int:
        """How many steps fetch as many bytes as so many groups take, in one vector of rows."""
        return math.ceil(groups * self._steps_a_group)

    def start(self, address: Value, rows: int, steps: Value) -> None:
        self._next.value = address
        self._stream_bytes.value = self._product.row_bytes * rows // self._streams
        self._pace.value = self._code.min(divide_up(self._stream_bytes.value, steps), _LINE_BYTES)

    def step(self, count: int) -> None:
        for _ in range(count):
            for stream in range(self._streams):
                self._code.prefetch(self._next.value + self._stream_bytes.value * stream, self._cache_level)
            self._next.value += self._pace.value

    def step_for(self, group: int) -> None:
        self.step(self.steps_for(group + 1) - self.steps_for(group))


class Rows:
    """As `Panel`, for one token, which is multiplied straight from the stored blocks."""

    def __init__(self, code: Code, product: Product, lanes: int) -> None:
        self._code, self._product, self._lanes = code, product, lanes
        self._prefetcher = _Prefetcher(code, product, lanes, streams=1, cache_level=1)
        self._rows_ahead, self.rows = (
            divide_up(code.constant(size_bytes), product.row_bytes * lanes) * lanes
            for size_bytes in (_AHEAD_BYTES, _JOB_BYTES)
        )

    def run(self, weights: Value, first_row: Value, tokens: Value, source: Place, target: Place, then: Value) -> None:
        code, product, lanes, prefetcher = self._code, self._product, self._lanes, self._prefetcher
        arithmetic, zeros, token = product.arithmetic, code.constant(0, F32, lanes), source(code.constant(0))
        with code.loop(first_row, end := code.min(first_row + self.rows, product.rows), lanes) as start:
            row, result = product.whole_vector(start), Variable(zeros)
            ahead = start + self._rows_ahead
            following = code.where(ahead < end, weights, then - end * product.row_bytes) + ahead * product.row_bytes
            prefetcher.start(following, lanes, product.blocks * prefetcher.steps_for(product.block_groups))
            with code.loop(0, product.slabs) as slab:
                total, first_record = Variable(zeros), product.first_record(slab, token)
                with code.loop(0, product.blocks_in(slab)) as block:
                    column = product.column(weights, row, slab, block)
                    for group in range(product.block_groups):
                        prefetcher.step_for(group)
                        record = first_record + (block * product.block_groups + group) * arithmetic.record_bytes
                        arithmetic.multiply([arithmetic.unpack(column, group)], [record], [[total]])
                result.value = arithmetic.finish(total.value, first_record, result.value)
            code.store(product.place(target(code.constant(0)), row), result.value)


class Panel:
    """One thread's buffers: a slab of unpacked weights, and the results so far for each token."""

    def __init__(self, code: Code, product: Product, lanes: int) -> None:
        self._code, self._product, self._lanes, arithmetic = code, product, lanes, product.arithmetic
        self._vectors, self.rows = arithmetic.tile[0], arithmetic.tile[0] * lanes
        self._group_bytes = arithmetic.operands * self._vectors * 4 * lanes
        self._weights = code.scratch(product.slab_blocks * product.block_groups * self._group_bytes)
        self._results = code.scratch(JOB_TOKENS * self._vectors * 4 * lanes)
        self._prefetcher = _Prefetcher(code, product, lanes, _STREAMS, cache_level=2)

    def run(self, weights: Value, first_row: Value, tokens: Value, source: Place, target: Place, then: Value) -> None:
        """Multiplies a panel of rows by up to `JOB_TOKENS` tokens, while the panel at the address `then` arrives."""
        code, product, lanes, tile_tokens = self._code, self._product, self._lanes, self._product.arithmetic.tile[1]
        groups = product.block_groups
        block_steps = divide_up(tokens, tile_tokens) * groups + self._vectors * self._prefetcher.steps_for(groups)
        self._prefetcher.start(then, self.rows, product.blocks * block_steps)
        rows = [product.whole_vector(first_row + vector * lanes) for vector in range(self._vectors)]

        def record(slab: Value, token: Value) -> Value:
            """After the last token come the first of the next slab."""
            wrapped = code.where(token < tokens, token, code.min(token - tokens, tokens - 1))
            return product.first_record(code.where(token < tokens, slab, slab + 1), source(wrapped))

        def place(token: Value, vector: int) -> Value:
            return product.place(target(token), rows[vector])

        with code.loop(0, product.slabs) as slab:
            self._unpack(weights, first_row, slab)
            with code.loop(0, tokens, tile_tokens) as at:
                count = code.min(tokens - at, tile_tokens)
                records = [record(slab, at + n) for n in range(2 * tile_tokens)]  # This tile's, and the next one's.
                for size in range(1, tile_tokens + 1):
                    with code.when(count.equals(size)):
                        self._multiply(slab, at, records[:size], records[tile_tokens:], place)

    def _result_address(self, token: Value, vector: int) -> Value:
        return self._results + (token * self._vectors + vector) * 4 * self._lanes

    def _unpack(self, weights: Value, first_row: Value, slab: Value) -> None:
        code, product = self._code, self._product
        with code.loop(0, self._vectors) as vector, code.loop(0, product.blocks_in(slab)) as block:
            column = product.column(weights, product.whole_vector(first_row + vector * self._lanes), slab, block)
            for group in range(product.block_groups):
                self._prefetcher.step_for(group)
                operands = product.arithmetic.unpack(column, group)
                for index in range(product.arithmetic.operands):
                    code.store(self._address(block * product.block_groups + group, index, vector), operands(index))

    def _multiply(
        self,
        slab: Value,
        at: Value,
        first_records: list[Value],
        coming: list[Value],
        place: Callable[[Value, int], Value],
    ) -> None:
        """Adds the slab's products for the tokens with these records, which are the job's from `at` on.

        The last slab's sums go straight to their `place` in the output, so that arithmetic hides those writes.
        """
        code, product, arithmetic = self._code, self._product, self._product.arithmetic
        totals = [[Variable(code.constant(0, F32, self._lanes)) for _ in first_records] for _ in range(self._vectors)]
        with code.loop(0, product.blocks_in(slab) * product.block_groups) as group:
            self._prefetcher.step(1)
            for first in coming:
                code.prefetch(first + group * arithmetic.record_bytes, cache_level=1)
            weights = [self._operands(group, vector) for vector in range(self._vectors)]
            arithmetic.multiply(weights, [first + group * arithmetic.record_bytes for first in first_records], totals)
        for vector, own in enumerate(totals):
            for token, (total, first_record) in enumerate(zip(own, first_records, strict=True)):
                address = self._result_address(at + token, vector)
                earlier = code.where(slab > 0, code.load(address, F32, self._lanes), 0.0)
                address = code.where(slab + 1 < product.slabs, address, place(at + token, vector))
                code.store(address, arithmetic.finish(total.value, first_record, earlier))

    def _operands(self, group: Value, vector: int) -> Operands:
        return lambda index: self._code.load(self._address(group, index, vector), I32, self._lanes)

    def _address(self, group: Value, index: int, vector: Value | int) -> Value:
        return self._weights + group * self._group_bytes + (vector + index * self._vectors) * 4 * self._lanes


def _product(code: Code, instructions: InstructionSet, format: Format, one_token: bool) -> None:
    product, [weights] = Product(code, instructions, format), code.integers(1)
    panel, tile_tokens = (Rows if one_token else Panel)(code, product, instructions.lanes), product.arithmetic.tile[1]
    panels = divide_up(product.rows, panel.rows)  # A router has one or two, and then the threads share its tokens.
    shares = divide_up(product.tokens, code.where(panels < 4, code.constant(8 * tile_tokens), JOB_TOKENS))
    share_tokens = divide_up(divide_up(product.tokens, shares), tile_tokens) * tile_tokens
    with code.jobs(panels * shares) as (job, following):
        first_token, then = job // panels * share_tokens, weights + following % panels * panel.rows * product.row_bytes
        tokens = code.min(product.tokens - first_token, share_tokens)
        panel.run(weights, job % panels * panel.rows, tokens, first_token.__add__, first_token.__add__, then)
