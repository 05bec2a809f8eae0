"""The part of ONNX Runtime's C interface that custom operators use. Later versions only add to it."""

import ctypes
from enum import IntEnum

VERSION = 24


class Api(IntEnum):
    """Places in OrtApi's table of functions."""

    CREATE_CUSTOM_OP_DOMAIN = 26
    CUSTOM_OP_DOMAIN_ADD = 27
    ADD_CUSTOM_OP_DOMAIN = 28
    GET_TENSOR_MUTABLE_DATA = 51
    ALLOCATOR_ALLOC = 75
    ALLOCATOR_FREE = 76
    KERNEL_CONTEXT_GET_INPUT = 90
    KERNEL_CONTEXT_GET_OUTPUT = 91
    RELEASE_ALLOCATOR = 132
    GET_TENSOR_MEMORY_INFO = 194
    KERNEL_CONTEXT_GET_ALLOCATOR = 253
    KERNEL_CONTEXT_PARALLEL_FOR = 274
    GET_TENSOR_ELEMENT_TYPE_AND_SHAPE_DATA_REFERENCE = 414


class Element(IntEnum):
    FLOAT32 = 1
    UINT8 = 2
    INT32 = 6
    FLOAT16 = 10


CUSTOM_OP_FUNCTIONS = (
    *("create_kernel", "name", "provider", "input_type", "input_count", "output_type", "output_count"),
    *("compute", "destroy_kernel", "input_characteristic", "output_characteristic", "input_memory_type"),
    *("variadic_input_arity", "variadic_input_homogeneity", "variadic_output_arity", "variadic_output_homogeneity"),
    *("create_kernel_v2", "compute_v2"),
)
CUSTOM_OP_VERSION = 16  # the first in which an operator can report a failure


class CustomOp(ctypes.Structure):
    """OrtCustomOp, as of `CUSTOM_OP_VERSION`."""

    _fields_ = (("version", ctypes.c_uint32), *((name, ctypes.c_void_p) for name in CUSTOM_OP_FUNCTIONS))
