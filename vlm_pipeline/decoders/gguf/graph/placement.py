"""Which decoder layers run on the GPU."""

from collections.abc import Sequence

from vlm_pipeline.decoders.gguf.graph.builder import HOST
from vlm_pipeline.decoders.gguf.graph.compiler import layer_scope
from vlm_pipeline.decoders.gguf.graph.matmul import gpu_bytes
from vlm_pipeline.errors import InputError
from vlm_pipeline.gguf_format.reader import GgufFile
from vlm_pipeline.options.model import ModelOptions
from vlm_pipeline.runtime.devices import CPU, free_gpu_bytes

GIB = 1 << 30
RESERVED_BYTES = GIB  # of free memory, for the driver's context and activations


def gpu_layer_count(file: GgufFile, layers: int, provider: str, options: ModelOptions) -> int:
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
    count = layers_that_fit(_layer_bytes(file, layers), budget)
    if not count and options.device != "auto":
        raise InputError(
            f"Not one decoder layer fits in {max(budget, 0) / GIB:.2f} GiB of GPU memory. "
            "Free some, raise [[gpu_memory]], or keep the decoder on the CPU with [[gpu_layers=0]]."
        )
    return count


def layers_that_fit(sizes: Sequence[float], budget: float) -> int:
    """The longest run of last layers within the budget."""
    return max(count for count in range(len(sizes) + 1) if sum(sizes[len(sizes) - count :]) <= max(budget, 0))


def cpu_scopes(layers: int, on_gpu: int) -> list[str]:
    return [HOST, *map(layer_scope, range(layers - on_gpu))]


def _layer_bytes(file: GgufFile, layers: int) -> list[int]:
    """The output head goes with the last layer."""
    sizes = [
        sum(gpu_bytes(tensor) for name, tensor in file.tensors.items() if name.startswith(f"blk.{layer}."))
        for layer in range(layers)
    ]
    sizes[-1] += gpu_bytes(file.tensors.get("output.weight") or file.tensor("token_embd.weight"))
    return sizes
