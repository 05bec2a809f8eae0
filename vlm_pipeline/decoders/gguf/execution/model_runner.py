"""Runs the compiled graph one step at a time, on neighbouring slots of the KV cache."""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlm_pipeline.decoders.gguf.config import DecoderConfig
from vlm_pipeline.decoders.gguf.execution.embedding import EmbeddingTable
from vlm_pipeline.decoders.gguf.execution.kv_cache import KvCache
from vlm_pipeline.decoders.gguf.graph.builder import KV, LORA_SCALE, NEXT, STATE
from vlm_pipeline.decoders.gguf.graph.rope import Rope
from vlm_pipeline.gguf_format import Floats
from vlm_pipeline.gguf_format.reader import GgufFile
from vlm_pipeline.runtime.sessions import Session, runtime_errors


class ModelRunner:
    """For one thread at a time, except `embed`."""

    def __init__(self, file: GgufFile, session: Session, slots: int, context: int, lora_scale: float = 1.0) -> None:
        self.config = config = DecoderConfig.of(file)
        self.rope = Rope(file, config, context)
        self.session = session
        inputs = {each.name: each.shape for each in session.get_inputs()}
        self._kv_names = [name for name in inputs if name.startswith(KV)]
        states = {name: tuple(size[1:]) for name, size in inputs.items() if name.startswith(STATE)}
        kind = np.float16 if any(each.type == "tensor(float16)" for each in session.get_inputs()) else np.float32
        self.kv = KvCache(len(self._kv_names), slots, config.kv_heads, context, config.head_size, states, kind)
        # Each step writes its own tokens' angles at the top, which serves M-RoPE and plain RoPE alike.
        # The kernel insists on a table as long as the context.
        self._angles = np.zeros((2, max(context, slots), config.rotary_size // 2), np.float32)
        self._constants = {"cos": self._angles[0], "sin": self._angles[1]}
        if LORA_SCALE in inputs:
            self._constants[LORA_SCALE] = np.array([lora_scale], np.float32)
        self._bound = lru_cache(maxsize=2 * slots)(self._bind_caches)
        self.table = EmbeddingTable(file.tensor("token_embd.weight", None, config.width))

    def embed(self, tokens: NDArray[np.integer[Any]]) -> Floats:
        rows = np.zeros((len(tokens), self.config.row_width), np.float32)
        rows[:, : self.config.width] = self.table.rows(tokens.tolist())
        return rows

    def step(
        self, first: int, rows: Floats, positions: NDArray[np.int64], every: bool = False
    ) -> tuple[Floats, Floats]:
        """Append (batch, tokens, width) rows at (batch, tokens, 3) positions to the slots from `first`.

        Returns hidden states and logits, (batch, kept, ...): of the last token, or of `every` one.
        """
        batch, tokens = rows.shape[:2]
        self.kv.reserve(first + batch)
        slots = slice(first, first + batch)
        lengths = self.kv.lengths[slots] + np.int32(tokens)
        self._angles[:, : batch * tokens] = self.rope.rows(positions.reshape(-1, 3))
        inputs = {
            "rows": np.ascontiguousarray(rows),
            "wanted": np.arange(0 if every else tokens - 1, tokens),
            "last_positions": lengths - np.int32(1),
            "longest": lengths.max(keepdims=True),
            "rotary_row": np.arange(batch * tokens).reshape(batch, tokens),
        }
        hidden, logits = (
            np.empty((batch, len(inputs["wanted"]), width), np.float32)
            for width in (self.config.width, len(self.table))
        )
        with runtime_errors("decoding"):
            binding = self._bound(first, batch, self.kv.slots)
            for name, value in inputs.items():
                binding.bind_cpu_input(name, value)
            binding.bind_output("hidden", *_place(hidden))
            binding.bind_output("logits", *_place(logits))
            self.session.run_with_iobinding(binding)
        self.kv.lengths[slots] = lengths
        return hidden, logits

    def close(self) -> None:
        del self._bound  # it refers back to this object, which would then wait for the garbage collector
        self.session = None
        for slot in np.flatnonzero(self.kv.lengths).tolist():
            self.kv.release(slot)

    def _bind_caches(self, first: int, batch: int, _reserved: int) -> Any:
        """Binding costs about as much as a small layer, so bindings are kept until the cache grows."""
        binding, slots = self.session.io_binding(), slice(first, first + batch)
        for name, cache in (*zip(self._kv_names, self.kv.tokens, strict=True), *self.kv.states.items()):
            # One buffer as input and output: the operators update it in place.
            binding.bind_input(name, *_place(cache[slots]))
            binding.bind_output(NEXT + name, *_place(cache[slots]))
        for name, constant in self._constants.items():
            binding.bind_input(name, *_place(constant))
        return binding


def _place(array: Floats) -> tuple[Any, ...]:
    return "cpu", 0, array.dtype.type, array.shape, array.ctypes.data
