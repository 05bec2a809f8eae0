"""The operators as graphs and sessions see them."""

from vlm_pipeline.gguf_format.blocks import FORMATS, HALF_TYPES
from vlm_pipeline.kernels.jit.abi import Element
from vlm_pipeline.kernels.jit.operators import Operator

PROMPT_TOKENS = 40  # from which a product takes the kernel for prompts
MAX_HEAD_SIZE = 512  # attention keeps heads on its stack
GATE_MULTIPLE = 8  # of which the gate's width must be one

_FLOATS = (Element.FLOAT32,)
PRODUCTS = {
    format: Operator(f"Product{format.name}", (*_FLOATS, Element.UINT8, *_FLOATS), _FLOATS)
    for format in FORMATS.values()
}
HALF_PRODUCTS = {kind: Operator(f"Product{kind.name}", (*_FLOATS, Element.UINT8), _FLOATS) for kind in HALF_TYPES}
ATTENTION = Operator("Attention", (*_FLOATS * 3, Element.INT32, *_FLOATS * 4), _FLOATS * 3)
GATE = Operator("Gate", _FLOATS, _FLOATS)
OPERATORS = (*PRODUCTS.values(), *HALF_PRODUCTS.values(), ATTENTION, GATE)
