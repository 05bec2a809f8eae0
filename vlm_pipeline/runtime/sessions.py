"""Opens ONNX Runtime sessions."""

import ctypes
import io
import re
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, redirect_stdout, suppress
from functools import cache
from pathlib import Path
from typing import Any

import onnxruntime as ort

from vlm_pipeline.errors import GpuMemoryError, VlmError
from vlm_pipeline.runtime.cores import core_count, on_fast_cores
from vlm_pipeline.runtime.devices import CPU, CUDA, REMEDIES, VULKAN, vulkan_devices

Session = Any  # onnxruntime has no type information
OperatorLibrary = Callable[[Any], None]  # adds custom operators to a session's options
FATAL_ONLY = 4  # errors reach the user as exceptions; the runtime need not print them too
OUT_OF_MEMORY = re.compile(r"out.of.(device.)?memory|ALLOC_FAILED|Failed to allocate memory|Available memory of", re.I)
CUDA_OPTIONS = {
    "arena_extend_strategy": "kSameAsRequested",  # doubling would waste a small card's memory
    "cudnn_conv_algo_search": "HEURISTIC",  # an encoder has one convolution, and timing every way to run it takes long
    # Flash (1), memory-efficient (2) and plain (16). From Hopper on the default is cuDNN's, which builds a plan for
    # each shape, and batches and images come in many.
    "sdpa_kernel": "19",
    "use_tf32": "0",  # what is in float32 is so for its precision
}


@contextmanager
def runtime_errors(doing: str, provider: str = CPU) -> Iterator[None]:
    """ONNX Runtime's exceptions share no base class but `Exception`."""
    try:
        yield
    except VlmError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())
        if provider != CPU and OUT_OF_MEMORY.search(cause):
            raise GpuMemoryError(
                f"The GPU ran out of memory while {doing}. Free some, or use [[device=cpu]]."
            ) from error
        raise VlmError(f"ONNX Runtime failed while {doing}: {cause} Run `vlm doctor` to check the set-up.") from error


def return_free_memory() -> None:
    """glibc keeps freed pages for itself, which after loading or closing a model is a large share of them."""
    if sys.platform == "linux":
        with suppress(AttributeError):  # other C libraries lack the call
            ctypes.CDLL(None).malloc_trim(0)


def open_session(
    path: Path,
    provider: str = CPU,
    threads: int | None = None,
    *,
    optimise: bool = False,
    one_off: bool = False,
    replays: bool = False,
    on_cpu: str = "",
    operators: OperatorLibrary | None = None,
) -> Session:
    """`optimise` is for other people's graphs: ours are written fused, and load faster untouched.

    A `one_off` session is a little slower, but leaves its weights on disk and keeps no arena.
    One that `replays` can record its runs as CUDA graphs.
    Nodes with `on_cpu` in their names stay there.
    """
    ort.disable_telemetry_events()
    ort.set_default_logger_severity(FATAL_ONLY)
    settings = ort.SessionOptions()
    settings.log_severity_level = FATAL_ONLY
    settings.intra_op_num_threads = 1 if provider in (CUDA, VULKAN) and not optimise else threads or core_count()
    # Shapes change with every prompt; a plan for each would only grow the arena.
    settings.enable_mem_pattern = False
    # Idle threads would spin against the next stage's.
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    settings.add_session_config_entry("session.set_denormal_as_zero", "1")
    if one_off:
        settings.enable_cpu_mem_arena = False
        settings.add_session_config_entry("session.disable_prepacking", "1")
    if not optimise:
        settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    if on_cpu:
        settings.add_session_config_entry("session.name_based_layer_assignment", f"cpu({on_cpu})")
    if provider != CPU:
        settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    with runtime_errors(f"loading {path}", provider):
        providers: list[Any] | None = list(dict.fromkeys([provider, CPU]))
        if provider == VULKAN:
            settings.add_provider_for_devices(vulkan_devices()[:1], {})
            providers = None
        elif provider == CUDA:
            if missing := _load_cuda_libraries():
                raise VlmError(
                    f"CUDA 13's libraries did not load ({missing}). {REMEDIES[CUDA]}, or use [[device=cpu]]."
                )
            providers = [(CUDA, CUDA_OPTIONS | {"enable_cuda_graph": str(int(replays))}), CPU]

        def load() -> Session:
            if operators:
                operators(settings)
            return ort.InferenceSession(path, settings, providers, enable_fallback=False)

        # Loading calls our operators' Python. On the main thread, Ctrl-C would raise inside it and crash.
        # The threads that it starts inherit its cores.
        with on_fast_cores(settings.intra_op_num_threads), ThreadPoolExecutor(1) as pool:
            session = pool.submit(load).result() if operators else load()
    if provider not in session.get_providers():
        raise VlmError(f"{provider} did not start. Check its driver and libraries, or use [[device=cpu]].")
    return session


@cache
def _load_cuda_libraries() -> str:
    """The first failure, if any. The runtime prints them, and to stdout."""
    with redirect_stdout(io.StringIO()) as printed:
        ort.preload_dlls()
    return next((line for line in printed.getvalue().splitlines() if line.startswith("Failed")), "")
