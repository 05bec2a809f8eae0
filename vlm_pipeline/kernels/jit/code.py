"""A small notation over llvmlite's IR builder. Running a kernel's Python writes its instructions."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec

from llvmlite import ir

from vlm_pipeline.kernels.jit.instruction_sets import InstructionSet

P = ParamSpec("P")
Type = Any  # llvmlite has no type information
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32 = ir.HalfType(), ir.FloatType()
POINTER = ir.PointerType()
LANES = 8  # of 32 bits, in a plain vector. The hottest loops take `Code.wide` ones
VECTOR_BYTES, CACHE_LINE = 32, 64
FLOATS, INTS, SHORTS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES), ir.VectorType(I16, 2 * LANES)


def vector(element: Type, lanes: int = LANES) -> Type:
    return ir.VectorType(element, lanes)


class Vectors:
    """The types of one width of register."""

    def __init__(self, lanes: int) -> None:
        self.lanes, self.bytes = lanes, 4 * lanes
        self.floats, self.ints, self.shorts = vector(F32, lanes), vector(I32, lanes), vector(I16, 2 * lanes)


def new_module(instructions: InstructionSet, *, for_windows: bool) -> Any:
    module = ir.Module()
    module.instructions, module.convention, module.written = instructions, "win64cc" if for_windows else "", {}
    return module


def shared(write: Callable[Concatenate[Any, P], Any]) -> Callable[Concatenate[Any, P], Any]:
    """For what writes a function into a module: later calls with the same arguments get the same function."""

    def write_once(module: Any, /, *arguments: P.args, **keywords: P.kwargs) -> Any:
        if (key := (write, arguments, *keywords.items())) not in module.written:
            module.written[key] = write(module, *arguments, **keywords)
        return module.written[key]

    return write_once


def _element(kind: Type) -> Type:
    return getattr(kind, "element", kind)


@dataclass(frozen=True)
class Value:
    """A number, an address or a vector. Integers are signed, and a Python number takes its partner's type."""

    code: "Code"
    ir: Any

    def __add__(self, other: "Operand") -> "Value":
        return self._apply("add", "fadd", other)

    def __sub__(self, other: "Operand") -> "Value":
        return self._apply("sub", "fsub", other)

    def __mul__(self, other: "Operand") -> "Value":
        return self._apply("mul", "fmul", other)

    def __truediv__(self, other: "Operand") -> "Value":
        return self._apply("", "fdiv", other)

    def __floordiv__(self, other: "Operand") -> "Value":
        """For counts, which are never negative."""
        return self._apply("udiv", "", other)

    def __mod__(self, other: "Operand") -> "Value":
        return self._apply("urem", "", other)

    def __lshift__(self, other: "Operand") -> "Value":
        return self._apply("shl", "", other)

    def __and__(self, other: "Operand") -> "Value":
        return self._apply("and_", "", other)

    def __or__(self, other: "Operand") -> "Value":
        return self._apply("or_", "", other)

    def shifted_right(self, bits: int, *, signed: bool) -> "Value":
        return self._apply("ashr" if signed else "lshr", "", bits)

    def compare(self, relation: str, other: "Operand") -> "Value":
        return self._apply("icmp_signed", "fcmp_ordered", other, relation)

    def at_most(self, other: "Operand") -> "Value":
        return self.only_if(self.compare("<", other), other)

    def at_least(self, other: "Operand") -> "Value":
        return self.only_if(self.compare(">", other), other)

    def only_if(self, condition: "Value", otherwise: "Operand" = 0) -> "Value":
        return self.code.emit("select", condition.ir, self.ir, self.like(otherwise).ir)

    def like(self, number: "Operand") -> "Value":
        return self.code.value(number, self.ir.type)

    def to_float(self) -> "Value":
        kind = vector(F32, self.ir.type.count) if isinstance(self.ir.type, ir.VectorType) else F32
        return self.code.emit("fpext" if _element(self.ir.type) == F16 else "sitofp", self.ir, kind)

    def to_word(self) -> "Value":
        return self.code.emit("sext", self.ir, I64)

    def viewed_as(self, kind: Type) -> "Value":
        return self.code.emit("bitcast", self.ir, kind)

    def spread(self, lanes: int = LANES) -> "Value":
        """This number in every lane."""
        first = self.code.emit("insert_element", ir.Constant(vector(self.ir.type, lanes), None), self.ir, I32(0))
        return first.shuffled([0] * lanes)

    def spread_wide(self) -> "Value":
        return self.spread(self.code.wide.lanes)

    def shuffled(self, lanes: Sequence[int], other: "Value | None" = None) -> "Value":
        """These lanes of this vector followed by `other`."""
        order = ir.Constant(vector(I32, len(lanes)), list(lanes))
        return self.code.emit("shuffle_vector", self.ir, (other or self).ir, order)

    def lane(self, index: int) -> "Value":
        return self.code.emit("extract_element", self.ir, I32(index))

    def load(self, kind: Type = I64) -> "Value":
        return self.code.emit("load", self.pointer(), typ=kind, align=1)

    def store(self, value: "Value") -> None:
        self.code.emit("store", value.ir, self.pointer(), align=1)

    def prefetch(self, *, nearest: bool = False) -> None:
        """Start fetching this address, which need not be valid, into the second-level cache or the `nearest`."""
        reading, level, data = (self.code.value(flag, I32) for flag in (0, 3 if nearest else 2, 1))
        self.code.intrinsic("prefetch", ir.VoidType(), Value(self.code, self.pointer()), reading, level, data)

    def call(self, *arguments: "Operand") -> "Value":
        """Call the function at this address."""
        kind = ir.FunctionType(I64, [I64] * len(arguments)).as_pointer()
        return self.code.call(self.code.emit("inttoptr", self.ir, kind).ir, *arguments)

    def pointer(self) -> Any:
        return self.code.emit("inttoptr", self.ir, POINTER).ir

    def _apply(self, on_integers: str, on_floats: str, other: "Operand", *leading: str) -> "Value":
        instruction = on_floats if _element(self.ir.type) == F32 else on_integers
        return self.code.emit(instruction, *leading, self.ir, self.like(other).ir)


Operand = Value | int | float


class Variable:
    """What a loop updates. It ends up in a register."""

    def __init__(self, initial: Value) -> None:
        self._code, self._slot = initial.code, initial.code.on_stack(initial.ir.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return self._code.emit("load", self._slot)

    @value.setter
    def value(self, value: Value) -> None:
        self._code.emit("store", value.ir, self._slot)


class Code:
    """One function. Its arguments and its result are 64-bit integers or addresses."""

    def __init__(self, module: Any, name: str, arguments: int) -> None:
        self.function = ir.Function(module, ir.FunctionType(I64, [I64] * arguments), name)
        self.function.attributes.add("nounwind")
        self.function.calling_convention = module.convention
        self.instructions: InstructionSet = module.instructions
        self.wide = Vectors(module.instructions.lanes)
        self.arguments = [Value(self, argument) for argument in self.function.args]
        self._builder = ir.IRBuilder(self.function.append_basic_block())

    def emit(self, instruction: str, *operands: Any, **options: Any) -> Value:
        return Value(self, getattr(self._builder, instruction)(*operands, **options))

    def value(self, number: Operand, kind: Type = I64) -> Value:
        if isinstance(number, Value):
            return number
        return Value(self, ir.Constant(kind, [number] * kind.count if isinstance(kind, ir.VectorType) else number))

    def on_stack(self, kind: Type) -> Any:
        with self._builder.goto_entry_block():
            self._builder.position_at_start(self.function.entry_basic_block)
            return self._builder.alloca(kind)

    def scratch(self, size: int) -> Value:
        """The address of `size` bytes of stack."""
        slot = self.on_stack(ir.ArrayType(I8, size))
        slot.align = CACHE_LINE
        return self.emit("ptrtoint", slot, I64)

    def clear(self, start: Value, size: Operand) -> None:
        """Zeroes a whole number of vectors."""
        with self.loop(0, size, VECTOR_BYTES) as at:
            (start + at).store(self.value(0.0, FLOATS))

    def address_of(self, function: Any) -> Value:
        return self.emit("ptrtoint", function, I64)

    def call(self, function: Any, *arguments: Operand) -> Value:
        operands = [self.value(argument).ir for argument in arguments]
        return self.emit("call", function, operands, cconv=self.function.calling_convention)

    def intrinsic(self, name: str, result: Type, *arguments: Value) -> Value:
        module, name = self.function.module, f"llvm.{name}"
        kind = ir.FunctionType(result, [argument.ir.type for argument in arguments])
        function = module.globals.get(name) or ir.Function(module, kind, name)
        return self.emit("call", function, [argument.ir for argument in arguments])

    @contextmanager
    def loop(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
        test, body, after = (self.function.append_basic_block() for _ in range(3))
        counter = Variable(self.value(start))
        self._builder.branch(test)
        self._builder.position_at_end(test)
        index = counter.value
        self._builder.cbranch(index.compare("<", stop).ir, body, after)
        self._builder.position_at_end(body)
        yield index
        counter.value = index + step
        self._builder.branch(test)
        self._builder.position_at_end(after)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self._builder.if_then(condition.ir):
            yield

    def finish(self, result: Operand = 0) -> Any:
        """Return from the function, which is given back for others to call."""
        self._builder.ret(self.value(result).ir)
        return self.function
