"""The operators as graphs and sessions see them."""

from vlm_pipeline.gguf_format.blocks import FORMATS, HALF_TYPES
from vlm_pipeline.kernels.jit.abi import Element
from vlm_pipeline.kernels.jit.operators import Operator

PREFILL_TOKENS = 40  # from which a matmul takes the prefill kernel
MAX_HEAD_SIZE = 512  # attention keeps heads on its stack
SWIGLU_MULTIPLE = 8  # of which SwiGLU's width must be one

_FLOATS = (Element.FLOAT32,)
MATMULS = {
    format: Operator(f"MatMul{format.name}", (*_FLOATS, Element.UINT8, *_FLOATS), _FLOATS)
    for format in FORMATS.values()
}
FLOAT16_MATMULS = {kind: Operator(f"MatMul{kind.name}", (*_FLOATS, Element.UINT8), _FLOATS) for kind in HALF_TYPES}
ATTENTION = Operator("Attention", (*_FLOATS * 3, Element.INT32, *_FLOATS * 4), _FLOATS * 3)
SWIGLU = Operator("SwiGLU", _FLOATS, _FLOATS)
OPERATORS = (*MATMULS.values(), *FLOAT16_MATMULS.values(), ATTENTION, SWIGLU)
