"""Runs the layers that are on the CPU, on neighbouring slots of the KV cache."""

from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from vlm_pipeline.decoders.gguf.execution.kv_cache import KvCache
from vlm_pipeline.decoders.gguf.graph.builder import KV, NEXT, STATE
from vlm_pipeline.decoders.gguf.graph.compiler import ROWS, ROWS_LEFT
from vlm_pipeline.decoders.gguf.graph.paged_attention import Feeds
from vlm_pipeline.gguf_format import Floats
from vlm_pipeline.kernels.library import own_kernels
from vlm_pipeline.runtime.sessions import Session, open_session, runtime_errors


def cache_shapes(session: Session, prefix: str) -> dict[str, tuple[int, ...]]:
    """Without their first axis."""
    return {each.name: tuple(each.shape[1:]) for each in session.get_inputs() if each.name.startswith(prefix)}


class CpuStage:
    def __init__(self, graph: Path, threads: int | None, slots: int, context: int, constants: Feeds) -> None:
        self.graph, self.session = graph, open_session(graph, threads=threads, operators=own_kernels().library)
        inputs = {each.name: each for each in self.session.get_inputs()}
        self.caches, self.states = list(cache_shapes(self.session, KV)), cache_shapes(self.session, STATE)
        self.cache_type = np.float16 if any(each.type == "tensor(float16)" for each in inputs.values()) else np.float32
        # Each step writes its own tokens' angles at the top, which serves M-RoPE and plain RoPE alike.
        # The kernel insists on a table as long as the context.
        self._angles = np.zeros((2, max(context, slots), inputs["cos"].shape[1]), np.float32)
        self._constants = constants | {"cos": self._angles[0], "sin": self._angles[1]}
        widths = {each.name: each.shape[-1] for each in self.session.get_outputs()}
        self._widths = {name: widths[name] for name in ("hidden", "logits", ROWS_LEFT) if name in widths}
        self._bound = lru_cache(maxsize=2 * slots)(self._bind_caches)

    def step(self, kv: KvCache, slots: range, rows: Floats, feeds: Feeds) -> list[Floats]:
        """Gives hidden states and logits, or the rows for the next stage."""
        batch, tokens = rows.shape[:2]
        lengths = kv.lengths[slots.start : slots.stop] + np.int32(tokens)
        self._angles[:, : batch * tokens] = feeds["cos"], feeds["sin"]
        inputs = {ROWS: rows, "last_positions": lengths - np.int32(1), "longest": lengths.max(keepdims=True)}
        inputs |= {name: feeds[name] for name in ("wanted", "rotary_row")}
        kept = tokens if ROWS_LEFT in self._widths else len(feeds["wanted"])
        outputs = {name: np.empty((batch, kept, width), np.float32) for name, width in self._widths.items()}
        with runtime_errors("decoding"):
            binding = self._bound(kv, slots, kv.slots)
            for name, value in inputs.items():
                binding.bind_cpu_input(name, value)
            for name, value in outputs.items():
                binding.bind_output(name, *_place(value))
            self.session.run_with_iobinding(binding)
        return list(outputs.values())

    def close(self) -> None:
        del self._bound  # it refers back to this object, which would then wait for the garbage collector
        self.session = None

    def _bind_caches(self, kv: KvCache, slots: range, _reserved: int) -> Any:
        """Binding costs about as much as a small layer, so bindings are kept until the cache grows."""
        binding = self.session.io_binding()
        for name, cache in (*zip(self.caches, kv.tokens, strict=True), *kv.states.items()):
            # One buffer as input and output: the operators update it in place.
            binding.bind_input(name, *_place(cache[slots.start : slots.stop]))
            binding.bind_output(NEXT + name, *_place(cache[slots.start : slots.stop]))
        for name, constant in self._constants.items():
            binding.bind_input(name, *_place(constant))
        return binding


def _place(array: Floats) -> tuple[Any, ...]:
    return "cpu", 0, array.dtype.type, array.shape, array.ctypes.data
