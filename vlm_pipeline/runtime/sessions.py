"""Opens ONNX Runtime sessions."""

import ctypes
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import onnxruntime as ort

from vlm_pipeline.errors import VlmError
from vlm_pipeline.runtime.cores import core_count
from vlm_pipeline.runtime.devices import CPU, CUDA, VULKAN, vulkan_devices

Session = Any  # onnxruntime has no type information
FATAL_ONLY = 4  # errors reach the user as exceptions; the runtime need not print them too
# On lavapipe, onnxruntime-ep-webgpu 0.4 weighs keys wrongly from 32 tokens on. No other driver has been tried.
WRONG_ON_VULKAN = ("MultiHeadAttention",)


@contextmanager
def runtime_errors(doing: str) -> Iterator[None]:
    """ONNX Runtime's exceptions share no base class but `Exception`."""
    try:
        yield
    except VlmError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())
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
    cpu_scopes: Sequence[str] = (),
    operators: str | None = None,
) -> Session:
    """`optimise` is for other people's graphs: ours are written fused, and load faster untouched.

    A `one_off` session is a little slower, but leaves its weights on disk and keeps no arena.
    Nodes whose names contain one of `cpu_scopes` stay on the CPU. `operators` is a library of custom ones.
    """
    ort.disable_telemetry_events()
    ort.set_default_logger_severity(FATAL_ONLY)
    settings = ort.SessionOptions()
    settings.log_severity_level = FATAL_ONLY
    settings.intra_op_num_threads = threads or core_count()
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
    if provider == VULKAN:
        cpu_scopes = [*cpu_scopes, *WRONG_ON_VULKAN]
    if cpu_scopes and provider != CPU:
        settings.add_session_config_entry("session.name_based_layer_assignment", f"cpu({','.join(cpu_scopes)})")
    if provider != CPU:
        settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    with runtime_errors(f"loading {path}"):
        providers: list[str] | None = list(dict.fromkeys([provider, CPU]))
        if provider == VULKAN:
            settings.add_provider_for_devices(vulkan_devices()[:1], {})
            providers = None
        elif provider == CUDA:
            ort.preload_dlls()

        def load() -> Session:
            if operators:
                settings.register_custom_ops_library(operators)
            return ort.InferenceSession(path, settings, providers, enable_fallback=False)

        # Loading calls our operators' Python. On the main thread, Ctrl-C would raise inside it and crash.
        with ThreadPoolExecutor(1) as pool:
            session = pool.submit(load).result() if operators else load()
    if provider not in session.get_providers():
        raise VlmError(f"{provider} did not start. Check its driver and libraries, or use [[device=cpu]].")
    return session
