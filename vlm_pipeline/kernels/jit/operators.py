"""Makes machine code known to ONNX Runtime as operators. Python answers its questions while a session loads."""

import ctypes
import struct
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import onnxruntime

from vlm_pipeline.kernels.jit.abi import CUSTOM_OP_FUNCTIONS, CUSTOM_OP_VERSION, VERSION, Api, CustomOp, Element
from vlm_pipeline.kernels.jit.elf import library_for
from vlm_pipeline.kernels.jit.loader import keep_forever, load_code
from vlm_pipeline.runtime.sessions import OperatorLibrary

Word = ctypes.c_size_t


@dataclass(frozen=True)
class Operator:
    name: str
    inputs: tuple[Element, ...]
    outputs: tuple[Element, ...]


def load_functions(code: bytes, operators: Sequence[Operator]) -> list[int]:
    """The addresses of a function that does nothing, and then of each operator's."""
    start = load_code(code)
    return [start + offset for offset in struct.unpack_from(f"<{1 + len(operators)}I", code)]


def operator_library(code: bytes, domain_name: str, operators: Sequence[Operator]) -> OperatorLibrary:
    """`code` is what `assemble` made of these operators."""
    nothing, *computes = load_functions(code, operators)

    @cache
    def domain(api: int) -> int:
        created = Word()
        _call(api, Api.CREATE_CUSTOM_OP_DOMAIN, _text(domain_name), ctypes.addressof(created))
        for operator, compute in zip(operators, computes, strict=True):
            _call(api, Api.CUSTOM_OP_DOMAIN_ADD, created.value, _describe(operator, compute, nothing))
        return created.value

    def register(session_options: int, api_base: int) -> int:
        api = _call(api_base, 0, VERSION)
        return _call(api, Api.ADD_CUSTOM_OP_DOMAIN, session_options, domain(api))

    return (_through_library if sys.platform == "linux" else _through_c_interface)(register)


def _through_library(register: Callable[[int, int], int]) -> OperatorLibrary:
    path = library_for("RegisterCustomOps", _callback(register, 2))
    return lambda options: options.register_custom_ops_library(path)


def _through_c_interface(register: Callable[[int, int], int]) -> OperatorLibrary:
    """macOS loads only signed libraries, and Windows distrusts others, so the runtime's own copy of its C library
    registers the operators. That needs the C object, to which pybind11 keeps a pointer right after Python's header.
    """
    folder = Path(onnxruntime.__file__).with_name("capi")
    get_base = ctypes.CDLL(str(next(folder.glob("libonnxruntime.*"), folder / "onnxruntime.dll"))).OrtGetApiBase
    get_base.restype = Word

    def add(options: object) -> None:
        register(Word.from_address(id(options) + object.__basicsize__).value, get_base())

    return add


def _describe(operator: Operator, compute: int, nothing: int) -> int:
    """The address of an OrtCustomOp. Zero is the plain answer to most questions: required, on the CPU, no error."""

    def create_kernel(_: int, api: int, _info: int, kernel: int) -> int:
        Word.from_address(kernel).value = api
        return 0

    name = _text(operator.name)
    functions = dict.fromkeys(CUSTOM_OP_FUNCTIONS, nothing) | {
        "name": _callback(lambda _: name, 1),
        "input_count": _callback(lambda _: len(operator.inputs), 1),
        "input_type": _callback(lambda _, index: operator.inputs[index], 2),
        "output_count": _callback(lambda _: len(operator.outputs), 1),
        "output_type": _callback(lambda _, index: operator.outputs[index], 2),
        "create_kernel_v2": _callback(create_kernel, 4),
        "compute_v2": compute,
    }
    description = CustomOp(version=CUSTOM_OP_VERSION, **functions)
    keep_forever(description)
    return ctypes.addressof(description)


def _call(table: int, index: int, *arguments: int) -> int:
    function = Word.from_address(table + index * ctypes.sizeof(Word)).value
    return int(ctypes.CFUNCTYPE(Word, *[Word] * len(arguments))(function)(*arguments))


def _callback(function: Callable[..., int], arguments: int) -> int:
    callback = ctypes.CFUNCTYPE(Word, *[Word] * arguments)(function)
    keep_forever(callback)
    return Word.from_buffer(callback).value


def _text(text: str) -> int:
    buffer = ctypes.create_string_buffer(text.encode())
    keep_forever(buffer)
    return ctypes.addressof(buffer)
