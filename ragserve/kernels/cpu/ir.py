"""A small vocabulary for writing LLVM vector code in Python, which the CPU kernels are written in.

Calling these functions computes nothing: it appends instructions to the kernel being built. So a Python `for` unrolls,
while `code.loop` loops when the kernel runs. Addresses are plain integers, and no alignment is assumed.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()
_BYTES = {I8: 1, I16: 2, I32: 4, I64: 8, F16: 2, F32: 4, F64: 8}
_KERNEL = ir.FunctionType(ir.VoidType(), [I64])


def _typed(item: Any, lanes: int) -> Any:
    return ir.VectorType(item, lanes) if lanes else item


def _operator(on_integers: str, on_floats: str = "") -> Any:
    def apply(self: "Value", other: "Operand") -> "Value":
        left, right = self.code.matched(self, other)
        emit = getattr(self.code.builder, on_floats if left.item == F32 else on_integers)
        return Value(self.code, emit(left.raw, right.raw))

    return apply


def _comparison(sign: str) -> Any:
    def apply(self: "Value", other: "Operand") -> "Value":
        left, right = self.code.matched(self, other)
        emit = self.code.builder.fcmp_ordered if left.item == F32 else self.code.builder.icmp_signed
        return Value(self.code, emit(sign, left.raw, right.raw))

    return apply


class Value:
    """A scalar (`lanes` is 0) or a vector. A scalar or a Python number beside a vector stands in every lane."""

    def __init__(self, code: "Code", raw: Any) -> None:
        self.code, self.raw = code, raw
        self.lanes: int = getattr(raw.type, "count", 0)
        self.item = raw.type.element if self.lanes else raw.type

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __truediv__ = _operator("sub", "fsub"), _operator("", "fdiv")
    __floordiv__, __mod__ = _operator("sdiv"), _operator("srem")
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__, __rshift__, signed_shift = _operator("shl"), _operator("lshr"), _operator("ashr")
    __lt__, __le__, __gt__, __ge__ = (_comparison(sign) for sign in ("<", "<=", ">", ">="))
    equals = _comparison("==")

    def to(self, item: Any) -> "Value":
        """The same numbers in another type. Integers widen with zeros, and become floats with their sign."""
        if item == self.item:
            return self
        wider, floats = _BYTES[item] > _BYTES[self.item], (F16, F32, F64)
        if self.item in floats:
            name = "fpext" if wider else "fptrunc"
        else:
            name = "sitofp" if item in floats else "zext" if wider else "trunc"
        return Value(self.code, getattr(self.code.builder, name)(self.raw, _typed(item, self.lanes)))

    def view(self, item: Any) -> "Value":
        """The same bits as another type."""
        lanes = self.lanes * _BYTES[self.item] // _BYTES[item]
        return Value(self.code, self.code.builder.bitcast(self.raw, _typed(item, lanes)))

    def pick(self, lanes: Sequence[int], second: "Value | None" = None) -> "Value":
        """Those lanes of this vector followed by `second`."""
        mask = ir.VectorType(I32, len(lanes))(list(lanes))
        return Value(self.code, self.code.builder.shuffle_vector(self.raw, (second or self).raw, mask))

    def lane(self, index: int) -> "Value":
        return Value(self.code, self.code.builder.extract_element(self.raw, I32(index)))

    def spread(self, lanes: int) -> "Value":
        single = self.code.builder.insert_element(ir.VectorType(self.item, 1)(ir.Undefined), self.raw, I32(0))
        return Value(self.code, single).pick([0] * lanes)

    def fold(self, combine: Any) -> "Value":
        """All lanes combined into a scalar, half against half. Their number must be a power of two."""
        value = self
        while (half := value.lanes // 2) > 0:
            value = combine(value.pick(range(half)), value.pick(range(half, 2 * half)))
        return value.lane(0)

    def sum(self) -> "Value":
        return self.fold(Value.__add__)


Operand = Value | int | float


class Variable:
    """A value that loops and branches may change. It lives in a register if there is one to spare."""

    def __init__(self, initial: Value) -> None:
        self._code = initial.code
        with self._code.builder.goto_entry_block():
            self._cell = self._code.builder.alloca(initial.raw.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self._code, self._code.builder.load(self._cell))

    @value.setter
    def value(self, value: Value) -> None:
        self._code.builder.store(value.raw, self._cell)


class Code:
    """One kernel, which every thread runs at once. It takes the address of a job counter followed by its arguments."""

    def __init__(self) -> None:
        self.module = ir.Module()
        function = ir.Function(self.module, _KERNEL, "kernel")
        entry, body = function.append_basic_block(), function.append_basic_block()
        ir.IRBuilder(entry).branch(body)
        self.builder = ir.IRBuilder(body)
        self.signature = ""  # The arguments so far, in the struct module's letters.
        self._counter = Value(self, function.args[0])

    def integers(self, count: int) -> list[Value]:
        """The next `count` arguments, which are integers or addresses."""
        return [self._argument("q", I64) for _ in range(count)]

    def floats(self, count: int) -> list[Value]:
        return [self._argument("d", F64).to(F32) for _ in range(count)]

    def _argument(self, letter: str, item: Any) -> Value:
        self.signature += letter
        return self.load(self._counter + 8 * len(self.signature), item)

    def constant(self, value: float | Sequence[float], item: Any = I64, lanes: int = 0) -> Value:
        if isinstance(value, Sequence):
            return Value(self, ir.VectorType(item, len(value))(list(value)))
        value = float(value) if item == F32 else value
        return Value(self, _typed(item, lanes)([value] * lanes if lanes else value))

    def matched(self, *operands: Operand) -> list[Value]:
        """The operands, all of one type."""
        values = [operand for operand in operands if isinstance(operand, Value)]
        item, lanes = values[0].item, max(value.lanes for value in values)
        return [
            (operand if operand.lanes == lanes else operand.spread(lanes))
            if isinstance(operand, Value)
            else self.constant(operand, item, lanes)
            for operand in operands
        ]

    def load(self, address: Value, item: Any, lanes: int = 0) -> Value:
        kind = _typed(item, lanes)
        return Value(self, self.builder.load(self._pointer(address, kind), align=1, typ=kind))

    def row(self, table: Value, index: Value, width: int) -> list[Value]:
        """One row of a table of I64."""
        return [self.load(table + index * (8 * width) + 8 * field, I64) for field in range(width)]

    def store(self, address: Value, value: Value) -> None:
        self.builder.store(value.raw, self._pointer(address, value.raw.type), align=1)

    def atomic(self, operation: str, address: Value, operand: int) -> Value:
        """Changes an I64 that threads share, and gives what it was."""
        return Value(self, self.builder.atomic_rmw(operation, self._pointer(address, I64), I64(operand), "acq_rel"))

    def load_atomic(self, address: Value) -> Value:
        return Value(self, self.builder.load_atomic(self._pointer(address, I64), "acquire", 8, typ=I64))

    def _pointer(self, address: Value, kind: Any) -> Any:
        return self.builder.inttoptr(address.raw, kind.as_pointer())

    def scratch(self, size_bytes: int) -> Value:
        """The address of this thread's own memory, on its stack."""
        with self.builder.goto_entry_block():
            memory = self.builder.alloca(ir.ArrayType(I8, size_bytes))
        memory.align = 64
        return Value(self, self.builder.ptrtoint(memory, I64))

    def prefetch(self, address: Value, cache_level: int = 2) -> None:
        pointer = Value(self, self._pointer(address, I8))
        read, locality, data = (self.constant(flag, I32) for flag in (0, 4 - cache_level, 1))
        self.call("llvm.prefetch.p0", None, 0, pointer, read, locality, data)

    def call(self, name: str, item: Any, lanes: int, *arguments: Value) -> Value:
        kind = ir.FunctionType(_typed(item, lanes) if item else ir.VoidType(), [value.raw.type for value in arguments])
        function = self.module.globals.get(name) or ir.Function(self.module, kind, name)
        return Value(self, self.builder.call(function, [value.raw for value in arguments]))

    def call_at(self, function: Value, argument: Value) -> None:
        self.builder.call(self._pointer(function, _KERNEL), [argument.raw])

    def on_floats(self, intrinsic: str, *operands: Operand) -> Value:
        values = self.matched(*operands)
        lanes = values[0].lanes
        return self.call(f"llvm.{intrinsic}.{f'v{lanes}' if lanes else ''}f32", F32, lanes, *values)

    def multiply_add(self, left: Operand, right: Operand, total: Operand) -> Value:
        return self.on_floats("fmuladd", left, right, total)

    def where(self, condition: Value, chosen: Operand, other: Operand) -> Value:
        return Value(self, self.builder.select(condition.raw, *(value.raw for value in self.matched(chosen, other))))

    def min(self, left: Value, right: Operand) -> Value:
        return self.where(left < right, left, right)

    def max(self, left: Value, right: Operand) -> Value:
        return self.where(left > right, left, right)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self.builder.if_then(condition.raw):
            yield

    @contextmanager
    def loop(self, start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
        index = Variable(start if isinstance(start, Value) else self.constant(start))
        with self.while_(lambda: index.value < stop):
            yield (value := index.value)
            index.value = value + step

    @contextmanager
    def jobs(self, count: Value) -> Iterator[tuple[Value, Value]]:
        """Shares jobs among the threads as they come free. Gives a job, and the thread's next, to prefetch for."""
        job = Variable(self.atomic("add", self._counter, 1))
        with self.while_(lambda: job.value < count):
            current, job.value = job.value, self.atomic("add", self._counter, 1)
            yield current, job.value

    @contextmanager
    def shares(self, count: Value, size: Value | int, step: int = 1) -> Iterator[Value]:
        """A loop up to `count`, of which each job takes `size`."""
        with (
            self.jobs(divide_up(count, size)) as (job, _),
            self.loop(job * size, self.min((job + 1) * size, count), step) as index,
        ):
            yield index

    @contextmanager
    def while_(self, condition: Callable[[], Value]) -> Iterator[None]:
        test, body, after = (self.builder.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().raw, body, after)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(after)


def divide_up(value: Value, divisor: Operand) -> Value:
    return (value + divisor - 1) // divisor


def joined(vectors: Sequence[Value]) -> Value:
    """Equal vectors, end to end. Their number must be a power of two."""
    while len(vectors) > 1:
        vectors = [a.pick(range(2 * a.lanes), b) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]
    return vectors[0]


_ROUNDER = 1.5 * 2**23  # Adding it leaves a float's nearest integer in the low bits.


def rounded(x: Value) -> Value:
    """The nearest integers, as I32."""
    return (x + _ROUNDER).view(I32) - 0x4B400000


def exp(x: Value) -> Value:
    """Within 2e-7. It is 0 below -60, since smaller results would bring slow denormal arithmetic."""
    code = x.code
    bounded = code.min(code.max(x, -60.0), 87.0)
    power = rounded(bounded * 1.4426950408889634)
    rest = code.multiply_add(power.to(F32), -0.693359375, bounded)  # ln 2, in two parts.
    rest = code.multiply_add(power.to(F32), 2.12194440e-4, rest)
    series: Operand = 1 / 720
    for coefficient in (1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = code.multiply_add(rest, series, coefficient)
    return code.where(x < -60.0, 0.0, ((power + 127) << 23).view(F32) * series)
