"""A small embedded language that emits LLVM IR for kernels over 16-lane vectors.

Python runs once, at compile time: a `for` over `Function.loop` emits a native loop, and a `for`
over `range` unrolls. LLVM splits the vectors to fit the target's registers.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir

LANES = 16
VECTOR_BYTES = 4 * LANES
_MAX_UNROLLED_ITERATIONS = 8

FLOAT, POINTER = ir.FloatType(), ir.PointerType()
BOOL, INT8, INT16, INT32, INDEX = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
FLOATS, INTS = ir.VectorType(FLOAT, LANES), ir.VectorType(INT32, LANES)

Operand: TypeAlias = "Value | int | float"
Index: TypeAlias = "Value | int"


def round_up(size: int, multiple: int = LANES) -> int:
    return -(-size // multiple) * multiple


def _get_element_type(type_: Any) -> Any:
    return type_.element if isinstance(type_, ir.VectorType) else type_


def _define_operator(
    integer: str, floating: str = "", is_reflected: bool = False
) -> Callable[["Value", Operand], "Value"]:
    def apply(self: "Value", other: Operand) -> "Value":
        left, right = self.promote(other)
        operands = (right.ir, left.ir) if is_reflected else (left.ir, right.ir)
        builder = self.function.builder
        if self.is_float:  # "contract" allows a fused multiply-add, and no other reordering.
            return Value(self.function, getattr(builder, floating)(*operands, flags=["contract"]))
        return Value(self.function, getattr(builder, integer)(*operands))

    return apply


class Value:
    """A scalar or vector at run time. A scalar that meets a vector is broadcast."""

    def __init__(self, function: "Function", value: Any) -> None:
        self.function, self.ir = function, value
        self.is_vector = isinstance(value.type, ir.VectorType)
        self.is_float = _get_element_type(value.type) == FLOAT

    __add__ = __radd__ = _define_operator("add", "fadd")
    __mul__ = __rmul__ = _define_operator("mul", "fmul")
    __sub__ = _define_operator("sub", "fsub")
    __truediv__ = _define_operator("", "fdiv")
    __rtruediv__ = _define_operator("", "fdiv", is_reflected=True)
    __floordiv__ = _define_operator("udiv")
    __mod__ = _define_operator("urem")
    __lshift__ = _define_operator("shl")
    __rshift__ = _define_operator("ashr")
    __and__ = _define_operator("and_")
    __or__ = _define_operator("or_")

    def __lt__(self, other: Operand) -> "Value":
        return self._compare("<", other)

    def __gt__(self, other: Operand) -> "Value":
        return self._compare(">", other)

    def __bool__(self) -> bool:
        raise TypeError("a run-time value has no truth value at compile time")

    def promote(self, other: Operand) -> tuple["Value", "Value"]:
        """Return both operands with one type."""
        if not isinstance(other, Value):
            return self, self.function.make_constant(other, self.ir.type)
        if self.is_vector == other.is_vector:
            return self, other
        lanes = (self if self.is_vector else other).ir.type.count
        return self.broadcast(lanes), other.broadcast(lanes)

    def broadcast(self, lanes: int = LANES) -> "Value":
        if self.is_vector:
            return self
        empty = ir.Constant(ir.VectorType(self.ir.type, 1), ir.Undefined)
        single = self.function.builder.insert_element(empty, self.ir, INT32(0))
        return Value(self.function, single).shuffle([0] * lanes)

    def shuffle(self, lanes: Sequence[int], other: "Value | None" = None) -> "Value":
        """Select `lanes` from this vector followed by `other`."""
        mask = ir.Constant(ir.VectorType(INT32, len(lanes)), list(lanes))
        second = self.ir if other is None else other.ir
        return Value(self.function, self.function.builder.shuffle_vector(self.ir, second, mask))

    def split(self) -> tuple["Value", "Value"]:
        count = self.ir.type.count
        return self.shuffle(range(count // 2)), self.shuffle(range(count // 2, count))

    def reduce(self, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        """Combine all lanes into a scalar."""
        vector = self
        while vector.ir.type.count > 4:
            vector = combine(*vector.split())
        for lanes in ((2, 3, 0, 1), (1, 0, 3, 2)):
            vector = combine(vector, vector.shuffle(lanes))
        return Value(self.function, self.function.builder.extract_element(vector.ir, INT32(0)))

    def select(self, if_true: "Value", if_false: Operand) -> "Value":
        if self.is_vector:
            if_true = if_true.broadcast(self.ir.type.count)
        first, second = if_true.promote(if_false)
        return Value(self.function, self.function.builder.select(self.ir, first.ir, second.ir))

    def bitcast(self, type_: Any) -> "Value":
        return Value(self.function, self.function.builder.bitcast(self.ir, type_))

    def reinterpret(self, element: Any) -> "Value":
        """Bitcast each lane to `element`."""
        return self.bitcast(self._replace_element(element))

    def convert(self, element: Any) -> "Value":
        """Convert signed integers to floats, or to integers of another size."""
        builder, bits = self.function.builder, _get_element_type(self.ir.type).width
        if element == FLOAT:
            instruction = builder.sitofp
        else:
            instruction = builder.sext if element.width > bits else builder.trunc
        return Value(self.function, instruction(self.ir, self._replace_element(element)))

    def _replace_element(self, element: Any) -> Any:
        return ir.VectorType(element, self.ir.type.count) if self.is_vector else element

    def _compare(self, relation: str, other: Operand) -> "Value":
        builder, (left, right) = self.function.builder, self.promote(other)
        compare = builder.fcmp_ordered if self.is_float else builder.icmp_signed
        return Value(self.function, compare(relation, left.ir, right.ir))


def concatenate(vectors: Sequence[Value]) -> Value:
    """Join vectors of one type. Their count is a power of two."""
    if len(vectors) == 1:
        return vectors[0]
    low, high = (
        concatenate(half) for half in (vectors[: len(vectors) // 2], vectors[len(vectors) // 2 :])
    )
    return low.shuffle(range(2 * low.ir.type.count), high)


def map_interleaved(function: Callable[..., Value], *operands: Sequence[Value]) -> list[Value]:
    """Apply an element-wise `function` to each set of vectors, as one wide vector.

    Its instructions then alternate between the vectors, which hides the latency of a long chain.
    """
    results = function(*map(concatenate, operands))
    starts = range(0, LANES * len(operands[0]), LANES)
    return [results.shuffle(range(start, start + LANES)) for start in starts]


class Variable:
    """A mutable value, which LLVM keeps in registers."""

    def __init__(self, initial: Value) -> None:
        self._function = initial.function
        with self._function.builder.goto_entry_block():
            self._pointer = self._function.builder.alloca(initial.ir.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self._function, self._function.builder.load(self._pointer))

    @value.setter
    def value(self, value: Value) -> None:
        self._function.builder.store(value.ir, self._pointer)


@dataclass(frozen=True)
class Buffer:
    """A pointer to elements of one type. Offsets count elements."""

    pointer: Value
    element: Any = INT8

    def __add__(self, offset: Index) -> "Buffer":
        function = self.pointer.function
        indices = [function.make_index(offset).ir]
        address = function.builder.gep(self.pointer.ir, indices, source_etype=self.element)
        return Buffer(Value(function, address), self.element)

    def __getitem__(self, index: Index) -> Value:
        return self._load(index, self.element)

    def __setitem__(self, index: Index, value: Value) -> None:
        """Store a scalar, or a vector that starts at `index`."""
        self.pointer.function.builder.store(value.ir, (self + index).pointer.ir, align=1)

    def load_vector(self, index: Index = 0, lanes: int = LANES) -> Value:
        return self._load(index, ir.VectorType(self.element, lanes))

    def load_masked(self, index: Index, mask: Value) -> Value:
        """Lanes outside `mask` are 0, and their memory is not accessed."""
        function, type_ = self.pointer.function, ir.VectorType(self.element, LANES)
        name = f"llvm.masked.load.v{LANES}{self.element.intrinsic_name}.p0"
        alignment, zeros = function.make_constant(1, INT32), function.make_constant(0, type_)
        return function.call_intrinsic(name, type_, (self + index).pointer, alignment, mask, zeros)

    def store_masked(self, index: Index, mask: Value, values: Value) -> None:
        function, pointer = self.pointer.function, (self + index).pointer
        name = f"llvm.masked.store.v{LANES}{self.element.intrinsic_name}.p0"
        alignment = function.make_constant(1, INT32)
        function.call_intrinsic(name, ir.VoidType(), values, pointer, alignment, mask)

    def prefetch(self) -> None:
        function = self.pointer.function
        read_data_into_l1 = (function.make_constant(flag, INT32) for flag in (0, 3, 1))
        function.call_intrinsic("llvm.prefetch.p0", ir.VoidType(), self.pointer, *read_data_into_l1)

    def cast(self, element: Any) -> "Buffer":
        return Buffer(self.pointer, element)

    def _load(self, index: Index, type_: Any) -> Value:
        function = self.pointer.function
        return Value(function, function.builder.load((self + index).pointer.ir, align=1, typ=type_))


class Function:
    """A native function under construction."""

    def __init__(self, module: Any, name: str, parameters: Sequence[Any]) -> None:
        self.module = module
        self.ir = ir.Function(module, ir.FunctionType(INDEX, parameters), name)
        self.ir.attributes.add("noinline")
        self.builder = ir.IRBuilder(self.ir.append_basic_block())
        self.builder.branch(body := self.ir.append_basic_block())
        self.builder.position_at_end(body)
        self.arguments = [Value(self, argument) for argument in self.ir.args]

    def make_constant(self, number: float, type_: Any = FLOATS) -> Value:
        if _get_element_type(type_) == FLOAT:
            number = float(np.float32(number))
        is_vector = isinstance(type_, ir.VectorType)
        return Value(self, ir.Constant(type_, [number] * type_.count if is_vector else number))

    def make_index(self, index: Index) -> Value:
        return index if isinstance(index, Value) else self.make_constant(index, INDEX)

    def make_lane_indices(self, first: Index = 0) -> Value:
        lanes = Value(self, ir.Constant(INTS, list(range(LANES))))
        return lanes + (first.convert(INT32) if isinstance(first, Value) else first)

    def make_zeros(self, count: int) -> Buffer:
        """Return `count` read-only float zeros."""
        type_ = ir.ArrayType(FLOAT, count)
        zeros = ir.GlobalVariable(self.module, type_, self.module.get_unique_name("zeros"))
        zeros.initializer, zeros.linkage = ir.Constant(type_, None), "internal"
        return Buffer(Value(self, self.builder.bitcast(zeros, POINTER)), FLOAT)

    def loop(self, start: Index, stop: Index, step: int = 1) -> Iterator[Value]:
        """Emit a loop around the body of the `for` statement that iterates this."""
        counter = Variable(self.make_index(start))
        body, end = self.ir.append_basic_block(), self.ir.append_basic_block()
        self.builder.cbranch((counter.value < stop).ir, body, end)
        self.builder.position_at_end(body)
        yield (index := counter.value)
        counter.value = index + step
        self.builder.cbranch((counter.value < stop).ir, body, end)
        self.builder.position_at_end(end)

    def iterate(self, stop: Index, step: int) -> Iterable[Index]:
        """Like `loop` from 0, but a short loop of a known length is unrolled."""
        if isinstance(stop, int) and stop <= _MAX_UNROLLED_ITERATIONS * step:
            return range(0, stop, step)
        return self.loop(0, stop, step)

    def branch_if(self, condition: Value) -> Any:
        """Return a context manager whose body runs only if `condition` holds."""
        return self.builder.if_then(condition.ir)

    def call_intrinsic(self, name: str, result_type: Any, *arguments: Value) -> Value:
        signature = ir.FunctionType(result_type, [argument.ir.type for argument in arguments])
        callee = self.module.globals.get(name) or ir.Function(self.module, signature, name)
        return Value(self, self.builder.call(callee, [argument.ir for argument in arguments]))

    def call(self, callee: "Function", arguments: Sequence[Value]) -> None:
        self.builder.call(callee.ir, [argument.ir for argument in arguments])

    def copy_bytes(self, destination: Buffer, source: Buffer, count: Index) -> None:
        arguments = destination.pointer, source.pointer, self.make_index(count)
        is_volatile = self.make_constant(0, BOOL)
        self.call_intrinsic("llvm.memcpy.p0.p0.i64", ir.VoidType(), *arguments, is_volatile)

    def return_status(self, status: int = 0) -> None:
        self.builder.ret(INDEX(status))
