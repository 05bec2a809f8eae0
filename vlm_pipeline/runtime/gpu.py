"""Starts a GPU, and finds out what it computes correctly. Some drivers give wrong results and report nothing."""

from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlm_pipeline.errors import GpuError, GpuMemoryError, VlmError, as_flag, notify, spell
from vlm_pipeline.runtime.devices import CPU, CUDA, VULKAN, choose_provider
from vlm_pipeline.runtime.fair_lock import GPU_LOCK
from vlm_pipeline.runtime.graph import Graph
from vlm_pipeline.runtime.sessions import Session, open_session, runtime_errors

GPUS = {CUDA: "cuda", VULKAN: "webgpu"}  # and the runtime's name for each one's memory
TOLERANCE = 0.01  # 16-bit floats stay within a third of it
CHECKED_TOKENS = 48  # the WebGPU plug-in changes kernels at 32

Arrays = Mapping[str, NDArray[Any]]


def works_on_gpu(work: Callable[[], object]) -> bool:
    """Do `work`, and return False if layers must move to the CPU first."""
    try:
        work()
    except GpuError:
        return False
    return True


def start_provider(device: str) -> str:
    """A GPU that does not work is an error if it was asked for. For `auto`, the CPU takes its place."""
    provider = choose_provider(device)
    if provider in GPUS and (fault := _fault(provider)):
        if device != "auto":
            raise fault
        _warn_once(spell(fault, as_flag))
        return CPU
    return provider


def open_small_graph(provider: str, build: Callable[[Graph], None]) -> Session:
    with TemporaryDirectory() as folder:
        with Graph(path := Path(folder, "small.onnx"), single_file=True) as graph:
            build(graph)
        with GPU_LOCK:
            return open_session(path, provider)


def nodes_on_cpu(session: Session) -> list[str]:
    parts = session.get_provider_graph_assignment_info()
    return [node.name for part in parts if part.ep_name == CPU for node in part.get_nodes()]


def agrees(result: NDArray[Any], expected: NDArray[Any]) -> bool:
    return bool(np.linalg.norm(result - expected) <= TOLERANCE * np.linalg.norm(expected))


def passes(check: Callable[[], bool]) -> bool:
    """What a device cannot run at all fails too."""
    try:
        return check()
    except GpuMemoryError:  # which says nothing of its arithmetic
        raise
    except VlmError:
        return False


def reference_attention(queries: NDArray[Any], keys: NDArray[Any], values: NDArray[Any], *, causal: bool) -> Any:
    """Of (tokens, heads, head size) arrays, as (tokens, features). Keys and values may have fewer heads."""
    keys, values = (each.astype(float).repeat(queries.shape[1] // each.shape[1], axis=1) for each in (keys, values))
    weights = np.exp(np.einsum("qhd,khd->hqk", queries, keys) / np.sqrt(keys.shape[2]))
    weights = np.tril(weights) if causal else weights
    return np.einsum("hqk,khd->qhd", weights / weights.sum(2, keepdims=True), values).reshape(len(queries), -1)


@cache
def has_float16(provider: str) -> bool:
    return passes(lambda: _multiplies(provider, np.float16))


@cache
def has_fused_attention(provider: str, head_size: int, dtype: type) -> bool:
    """Whether the operator that encoders use is right.

    It is not on lavapipe (Mesa 26.2), which does not zero a variable that the shader declares inside a loop.
    """
    parts: NDArray[Any] = np.random.default_rng(0).standard_normal((3, CHECKED_TOKENS, 2, head_size)).astype(dtype)
    feeds = {name: part.reshape(1, CHECKED_TOKENS, -1) for name, part in zip("qkv", parts, strict=True)}
    expected = reference_attention(*parts, causal=False)[None]
    return passes(
        lambda: _gives(
            provider, lambda graph: graph.contrib("MultiHeadAttention", *feeds, num_heads=2), feeds, expected
        )
    )


@cache
def _fault(provider: str) -> VlmError | None:
    try:
        if _multiplies(provider, np.float32):
            return None
    except VlmError as error:
        return error
    return VlmError(f"{provider} multiplies wrongly here. Update the GPU's driver, or use [[device=cpu]].")


@cache
def _warn_once(cause: str) -> None:
    notify(f"Using the CPU, because the GPU did not start: {cause}")


def _multiplies(provider: str, dtype: type) -> bool:
    left, right = np.random.default_rng(0).standard_normal((2, 64, 64)).astype(dtype)
    feeds = {"left": left, "right": right}
    return _gives(provider, lambda graph: graph.op("MatMul", *feeds), feeds, left.astype(float) @ right)


def _gives(provider: str, compute: Callable[[Graph], str], feeds: Arrays, expected: NDArray[Any]) -> bool:
    def build(graph: Graph) -> None:
        for name, array in feeds.items():
            graph.input(name, array.dtype, array.shape)
        graph.output(compute(graph), "result", expected.shape, array.dtype)

    session = open_small_graph(provider, build)
    with GPU_LOCK, runtime_errors("checking the GPU", provider):
        return not nodes_on_cpu(session) and agrees(session.run(None, dict(feeds))[0], expected)
