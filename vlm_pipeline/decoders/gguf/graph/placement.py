"""Which decoder layers run on the GPU."""

from collections.abc import Sequence

from gguf import GGMLQuantizationType as Type

from vlm_pipeline.decoders.gguf.config import DecoderConfig
from vlm_pipeline.decoders.gguf.graph.matmul import Target, gpu_bytes
from vlm_pipeline.errors import InputError
from vlm_pipeline.gguf_format.reader import GgufFile
from vlm_pipeline.options.model import ModelOptions
from vlm_pipeline.runtime.devices import CPU, free_gpu_bytes
from vlm_pipeline.runtime.gpu import has_float16

GIB = 1 << 30
RESERVED_BYTES = GIB  # of free memory, for the driver's context and activations


def gpu_target(file: GgufFile, provider: str) -> Target:
    """Whoever chose float32 weights wants their precision."""
    is_exact = all(tensor.type == Type.F32 for tensor in file.tensors.values())
    return Target.HALF_GPU if not is_exact and has_float16(provider) else Target.GPU


def gpu_layer_count(file: GgufFile, context: int, provider: str, options: ModelOptions) -> int:
    layers = DecoderConfig.of(file).layers
    if provider == CPU:
        if options.gpu_layers or options.gpu_memory:
            raise InputError(
                "[[gpu_layers]] and [[gpu_memory]] need a GPU, and none is in use. Set [[device]], or drop them."
            )
        return 0
    if options.gpu_layers is not None:
        if options.gpu_memory is not None:
            raise InputError("[[gpu_layers]] and [[gpu_memory]] both place the layers. Give only one.")
        return min(options.gpu_layers, layers)
    if options.gpu_memory is not None:
        budget = options.gpu_memory * GIB
    elif (free := free_gpu_bytes(provider)) is not None:
        budget = free - RESERVED_BYTES
    else:
        return layers  # GPUs that do not report their memory mostly share the system's
    count = layers_that_fit(layer_bytes(file, context, provider), budget)
    if not count and options.device != "auto":
        raise InputError(
            f"Not one decoder layer fits in {max(budget, 0) / GIB:.2f} GiB of GPU memory. "
            "Free some, raise [[gpu_memory]], or keep the decoder on the CPU with [[gpu_layers=0]]."
        )
    return count


def layers_that_fit(sizes: Sequence[float], budget: float) -> int:
    """The longest run of last layers within the budget."""
    return max(count for count in range(len(sizes) + 1) if sum(sizes[len(sizes) - count :]) <= max(budget, 0))


def layer_bytes(file: GgufFile, context: int, provider: str) -> list[int]:
    """Weights, and the cache for `context` tokens. The output head goes with the last layer."""
    config, target = DecoderConfig.of(file), gpu_target(file, provider)
    cache_bytes = 2 * context * config.kv_heads * config.head_size * (2 if has_float16(provider) else 4)
    sizes = [
        sum(gpu_bytes(tensor, target) for name, tensor in file.tensors.items() if name.startswith(f"blk.{layer}."))
        + (0 if f"blk.{layer}.ssm_a" in file.tensors else cache_bytes)
        for layer in range(config.layers)
    ]
    sizes[-1] += gpu_bytes(file.tensors.get("output.weight") or file.tensor("token_embd.weight"), target)
    return sizes
