"""The operators as graphs and sessions see them."""

from enum import IntEnum

from vlm_pipeline.gguf_format.blocks import FORMATS, HALF_TYPES
from vlm_pipeline.kernels.jit.abi import Element
from vlm_pipeline.kernels.jit.operators import Operator

PREFILL_TOKENS = 40  # from which the prefill kernels are used. Below it, a token's result is that of a step of its own
MAX_HEAD_SIZE = 512  # attention keeps heads on its stack
MAX_VISION_HEAD_SIZE = 128
DELTA_STRIP = 16  # of which a delta net's key and value sizes must be multiples
PROLOGUE_MULTIPLE = 8  # of which a matmul's inputs must be one, if it has a prologue


class Prologue(IntEnum):
    """The first float of a matmul's second input. For a norm, its epsilon and its weights follow."""

    NONE = 0
    RMS_NORM = 1
    SWIGLU = 2


_FLOATS = (Element.FLOAT32,)
MATMULS = {
    format: Operator(f"MatMul{format.name}", (*_FLOATS * 3, Element.UINT8, *_FLOATS), _FLOATS)
    for format in FORMATS.values()
}
FLOAT16_MATMULS = {kind: Operator(f"MatMul{kind.name}", (*_FLOATS * 3, Element.UINT8), _FLOATS) for kind in HALF_TYPES}
ATTENTIONS = {  # by the type of the KV cache
    cache: Operator(
        f"Attention{cache.name}", (*_FLOATS, cache, cache, Element.INT32, *_FLOATS * 4), (*_FLOATS, cache, cache)
    )
    for cache in (Element.FLOAT32, Element.FLOAT16)
}
DELTA_NET = Operator("DeltaNet", _FLOATS * 4, _FLOATS * 2)
CONVOLUTION = Operator("Convolution", _FLOATS * 3, _FLOATS * 2)
VISION_LINEAR = Operator("VisionLinear", (*_FLOATS * 3, Element.UINT8, *_FLOATS), _FLOATS)
VISION_FEED_FORWARD = Operator("VisionFeedForward", VISION_LINEAR.inputs, _FLOATS)
VISION_ATTENTION = Operator("VisionAttention", _FLOATS * 2, _FLOATS)
OPERATORS = (
    *MATMULS.values(),
    *FLOAT16_MATMULS.values(),
    *ATTENTIONS.values(),
    *(DELTA_NET, CONVOLUTION, VISION_LINEAR, VISION_FEED_FORWARD, VISION_ATTENTION),
)
