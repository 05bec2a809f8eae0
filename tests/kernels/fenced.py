"""A program that runs every operator with each buffer against a forbidden page, so that a stray access ends it.

It stands in for ONNX Runtime, whose arena would hide one. With the argument `short`, working space is half its size.
"""

import ctypes
import itertools
import mmap
import sys

import numpy as np
from gguf import GGMLQuantizationType as Type

from tests.tiny_gguf import random_tensor
from vlm_pipeline.gguf_format.blocks import FORMATS, unpack
from vlm_pipeline.kernels import library
from vlm_pipeline.kernels.jit.abi import Api, Element
from vlm_pipeline.kernels.jit.instruction_sets import INSTRUCTION_SETS
from vlm_pipeline.kernels.jit.operators import Word, _callback, load_functions
from vlm_pipeline.kernels.matmul import packing
from vlm_pipeline.kernels.operators import (
    ATTENTIONS,
    CONVOLUTION,
    DELTA_NET,
    FLOAT16_MATMULS,
    MATMULS,
    OPERATORS,
    PREFILL_TOKENS,
    VISION_ATTENTION,
    VISION_FEED_FORWARD,
    VISION_LINEAR,
    Prologue,
)
from vlm_pipeline.kernels.vision.packing import INNER_CHUNK, Int8Weights, pack_feed_forward, pack_linear

TwoWords = ctypes.CFUNCTYPE(Word, Word, Word)
TOKENS = (1, 2, 7, PREFILL_TOKENS - 1, PREFILL_TOKENS, PREFILL_TOKENS + 1, 257)


class Runtime:
    """A tensor's handle is the address of its data."""

    def __init__(self, code, short):
        _, *addresses = load_functions(code, OPERATORS)
        self.computes = dict(zip(OPERATORS, map(TwoWords, addresses), strict=True))
        self.runs, self.table = 0, (Word * (max(Api) + 1))()
        answers = dict.fromkeys(Api, lambda *_: None) | {
            Api.KERNEL_CONTEXT_GET_INPUT: lambda _, index, out, *__: put(out, self.inputs[index]),
            Api.KERNEL_CONTEXT_GET_OUTPUT: self.output,
            Api.GET_TENSOR_MUTABLE_DATA: lambda tensor, out, *_: put(out, tensor),
            Api.GET_TENSOR_ELEMENT_TYPE_AND_SHAPE_DATA_REFERENCE: self.shape,
            Api.ALLOCATOR_ALLOC: lambda _, size, out, *__: put(out, self.fenced(size // 2 if short else size)),
            Api.KERNEL_CONTEXT_PARALLEL_FOR: self.each_task,
        }
        for place, answer in answers.items():
            self.table[place] = as_function(answer)

    def run(self, operator, *arrays):
        for self.at_the_end in (True, False):
            self.pages, self.shapes = [], {}
            self.inputs = [self.tensor(np.ascontiguousarray(array)) for array in arrays]
            assert self.computes[operator](ctypes.addressof(self.table), 0) == 0
        self.runs += 1

    def fenced(self, size):
        usable = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        self.pages.append(mmap.mmap(-1, usable + 2 * mmap.PAGESIZE))
        start = ctypes.addressof(ctypes.c_char.from_buffer(self.pages[-1])) + mmap.PAGESIZE
        for fence in (start - mmap.PAGESIZE, start + usable):
            assert ctypes.CDLL(None).mprotect(Word(fence), Word(mmap.PAGESIZE), 0) == 0
        return start + usable - size if self.at_the_end else start

    def tensor(self, array):
        address = ctypes.memmove(self.fenced(array.nbytes), array.ctypes.data, array.nbytes)
        self.shapes[address] = (Word * array.ndim)(*array.shape)
        return address

    def shape(self, tensor, _, out, *__):
        put(out, ctypes.addressof(self.shapes[tensor]))

    def output(self, _, index, shape, rank, out):
        size = 4 * int(np.prod((Word * rank).from_address(shape)[:]))
        put(out, self.inputs[index] if index else self.fenced(size))  # later outputs are caches

    def each_task(self, _, task, count, __, shared):
        for index in range(count):
            TwoWords(task)(shared, index)


def put(address, value):
    Word.from_address(address).value = value


def as_function(answer):
    return _callback(lambda *arguments: answer(*arguments) or 0, 5)


def ones(*shape):
    return np.ones(shape, np.float32)


def run_products(runtime):
    plain = np.float32([Prologue.NONE]), ones(0)
    for (kind, format), rows in itertools.product(FORMATS.items(), (1, 33)):
        for columns in (format.group, 1024 + format.group):
            groups = unpack(*random_tensor(kind, rows, columns))
            weights = packing.pack(format, groups, rows), packing.units(format, groups, rows)
            for tokens in TOKENS:
                runtime.run(MATMULS[format], ones(1, tokens, columns), *plain, *weights)
    for operator, columns, tokens in itertools.product(FLOAT16_MATMULS.values(), (1, 33), (1, 7)):
        runtime.run(
            operator, ones(1, tokens, columns), *plain, packing.pack_halves(np.zeros((3, 2 * columns), np.uint8))
        )
    for prologue, columns in (([Prologue.RMS_NORM, *ones(1 + 24)], 24), ([Prologue.SWIGLU], 48)):
        weights = packing.pack_halves(np.zeros((32, 2 * 24), np.uint8))
        runtime.run(FLOAT16_MATMULS[Type.F16], ones(2, 3, columns), np.float32(prologue), ones(2, 3, 32), weights)


def run_attention(runtime):
    lengths = ((1, 16), (2, 16), (15, 16), (1, 144), (PREFILL_TOKENS + 1, 48), (PREFILL_TOKENS, 144))
    for cache, heads, size, (tokens, context) in itertools.product(ATTENTIONS, (1, 3), (16, 80, 512), lengths):
        caches = [np.ones((2, 2, context, size), np.float16 if cache == Element.FLOAT16 else np.float32)] * 2
        last_positions, angles = np.int32([tokens - 1, context - 1]), [ones(2 * tokens, size // 2)] * 2
        qkv, settings = ones(2, tokens, 2 * (heads + 2) * size), np.float32([1e-6, 1, heads > 1])
        runtime.run(ATTENTIONS[cache], qkv, *caches, last_positions, *angles, ones(2, size), settings)


def run_vision(runtime):
    def weights(inputs, outputs):
        return Int8Weights(np.ones((inputs, outputs), np.int8), ones(outputs), ones(outputs))

    for tokens, width in itertools.product((1, 7, 33, 255, 257), (32, 96)):
        start = ones(tokens, width), ones(2, width), ones(6)
        for rows in (1, tokens):
            runtime.run(VISION_LINEAR, *start, pack_linear(weights(width, 64)), ones(rows, 64))
        packed = pack_feed_forward(weights(width, INNER_CHUNK + 32), [weights(INNER_CHUNK, width), weights(32, width)])
        runtime.run(VISION_FEED_FORWARD, *start, packed, ones(INNER_CHUNK + 32))
        for size in (8, 72, 128):
            runtime.run(VISION_ATTENTION, ones(tokens, 6 * size), ones(2, 0))


if __name__ == "__main__":
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    runtime = Runtime(library._machine_code(INSTRUCTION_SETS[library.own_kernels().name]), "short" in sys.argv)
    run_products(runtime)
    run_attention(runtime)
    run_vision(runtime)
    runtime.run(DELTA_NET, ones(2, 3, 2 * 32 + 2 * 48), ones(2, 2, 48, 32), ones(2, 3, 2), ones(2, 3, 2))
    for tokens in (1, 5):
        runtime.run(CONVOLUTION, ones(2, tokens, 528), ones(2, 3, 528), ones(4, 528))
    print(runtime.runs)
