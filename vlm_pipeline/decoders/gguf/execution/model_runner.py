"""Runs a decoder one step at a time: its first layers on the CPU, and its last on a GPU."""

import gc
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlm_pipeline.decoders.gguf.config import DecoderConfig
from vlm_pipeline.decoders.gguf.execution.attention_check import checked_attention
from vlm_pipeline.decoders.gguf.execution.cpu_stage import CpuStage
from vlm_pipeline.decoders.gguf.execution.embedding import EmbeddingTable
from vlm_pipeline.decoders.gguf.execution.gpu_stage import GpuStage
from vlm_pipeline.decoders.gguf.execution.kv_cache import KvCache
from vlm_pipeline.decoders.gguf.execution.paged_cache import PagedKvCache
from vlm_pipeline.decoders.gguf.execution.probe import MAX_LOGIT_ERROR, PROBE_CONTEXT, logit_error, probe_logits
from vlm_pipeline.decoders.gguf.graph.builder import LORA_SCALE
from vlm_pipeline.decoders.gguf.graph.compiler import compile_decoder, compile_for_gpu
from vlm_pipeline.decoders.gguf.graph.lora import Adapter
from vlm_pipeline.decoders.gguf.graph.paged_attention import Feeds
from vlm_pipeline.decoders.gguf.graph.placement import GIB, gpu_layer_count, gpu_target, layer_bytes
from vlm_pipeline.decoders.gguf.graph.rope import Rope
from vlm_pipeline.errors import GpuError, GpuMemoryError, VlmError, notify, template_of
from vlm_pipeline.gguf_format import Floats
from vlm_pipeline.gguf_format.reader import GgufFile
from vlm_pipeline.options.model import ModelOptions
from vlm_pipeline.runtime.devices import CPU
from vlm_pipeline.runtime.fair_lock import CPU_LOCK
from vlm_pipeline.runtime.gpu import start_provider, works_on_gpu
from vlm_pipeline.runtime.probe import require_match
from vlm_pipeline.runtime.progress import Progress, silent
from vlm_pipeline.runtime.sessions import Session

LEFT_GPU = "The decoder runs on the CPU, because it failed on the GPU: "


class ModelRunner:
    """For one thread at a time, except `embed`. Hold `turn` around a few steps."""

    turn: AbstractContextManager[Any]
    _cpu_turn: AbstractContextManager[Any]

    def __init__(self, file: GgufFile, options: ModelOptions, slots: int, context: int, progress: Progress) -> None:
        self.config = DecoderConfig.of(file)
        self._file, self._options, self._slots, self._context = file, options, slots, context
        self._provider = start_provider(options.device)
        # Nobody asked for such a GPU, so its failure must cost no answer.
        self._may_leave_gpu = options.device == "auto" and not (options.gpu_layers or options.gpu_memory)
        self._gpu_fault: VlmError | None = None
        self.gpu_layers = 0
        self.cpu: CpuStage | None = None
        self.gpu: GpuStage | None = None
        self.kv = KvCache(0, slots, 0, 0, 0, {})
        self.table = EmbeddingTable(file.tensor("token_embd.weight", None, self.config.width))
        try:
            self.gpu_layers = gpu_layer_count(file, context, self._provider, options)
            self._start(progress)
            if options.device == "auto":
                while self.gpu_layers and not works_on_gpu(partial(self._compare_with_cpu, progress)):
                    self.move_layers_to_cpu(progress)
        except VlmError as error:
            self.close()
            if self._provider == CPU or not self._may_leave_gpu:
                raise
            self.gpu_layers = 0
            self._start(progress)  # a fault of the model's own is raised here
            notify(LEFT_GPU + template_of(error))

    @property
    def provider(self) -> str:
        return self._provider if self.gpu_layers else CPU

    @property
    def stages(self) -> list[CpuStage | GpuStage]:
        return [stage for stage in (self.cpu, self.gpu) if stage]

    @property
    def session(self) -> Session:
        """The one with the output head."""
        return self.stages[-1].session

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
        kv, (batch, tokens) = self.kv, rows.shape[:2]
        kv.reserve(first + batch)
        slots = range(first, first + batch)
        for slot in slots:
            kv.commit(slot, kv.lengths[slot] + tokens)
        feeds: Feeds = dict(zip(("cos", "sin"), self.rope.rows(positions.reshape(-1, 3)), strict=True))
        feeds["wanted"] = np.arange(0 if every else tokens - 1, tokens)
        feeds["rotary_row"] = np.arange(batch * tokens).reshape(batch, tokens)
        results = [np.ascontiguousarray(rows)]
        if self.cpu:
            with self._cpu_turn:
                results = self.cpu.step(kv, slots, results[0], feeds)
        if self.gpu and isinstance(kv, PagedKvCache):
            results = [*self._step_on_gpu(partial(self.gpu.step, kv, slots, results[0], feeds, every))]
        kv.lengths[first : first + batch] += tokens
        return results[0], results[1]

    def move_layers_to_cpu(self, progress: Progress = silent) -> None:
        """Answer a `GpuError`. The KV cache is then a new and empty one.

        For lack of memory, half of the GPU's layers move, and again until the rest fit. After a fault, all do.
        """
        while self.gpu_layers:
            self.close()
            gc.collect()  # a traceback may hold the old buffers
            self.gpu_layers = 0 if self._gpu_fault else self.gpu_layers // 2
            if works_on_gpu(partial(self._open, progress)):
                break
        if self._gpu_fault:
            notify(LEFT_GPU + template_of(self._gpu_fault))
            return
        moved = f"{self.config.layers - self.gpu_layers} of the decoder's {self.config.layers} layers"
        notify(f"The GPU ran out of memory. {moved} now run on the CPU, which is slower.")

    def close(self) -> None:
        for stage in self.stages:
            stage.close()
        self.cpu = self.gpu = None
        self.kv.close()

    def _start(self, progress: Progress) -> None:
        if not works_on_gpu(partial(self._open, progress)):
            self.move_layers_to_cpu(progress)
        # With a GPU, the CPU's lock is held only while its own layers run.
        self.turn, self._cpu_turn = (nullcontext(), CPU_LOCK) if self.gpu else (CPU_LOCK, nullcontext())
        self.rope = Rope(self._file, self.config, self._context)  # only now have its sizes met the tensors'

    def _compare_with_cpu(self, progress: Progress) -> None:
        options = replace(self._options, device="cpu", gpu_layers=None, gpu_memory=None)
        context = min(self._context, PROBE_CONTEXT)

        def measure() -> float:
            progress("Comparing the GPU with the CPU", 0)
            logits = probe_logits(self, context)
            cpu = ModelRunner(self._file, options, self._slots, self._context, progress)
            with closing(cpu), closing(cpu.table), cpu.turn:
                return logit_error(logits, probe_logits(cpu, context))

        assert self.gpu is not None
        adapter = options.lora and (GgufFile(options.lora).identity, options.lora_scale)
        variant = self._file.identity, adapter, self.gpu_layers, str(self.gpu.attention), context
        require_match(self._file.path, "decoder", self._provider, variant, measure, MAX_LOGIT_ERROR)

    def _step_on_gpu(self, step: Callable[[], tuple[Floats, Floats]]) -> tuple[Floats, Floats]:
        if not self._may_leave_gpu:
            return step()
        try:
            hidden, logits = step()
            if not np.isfinite(logits.max()):
                raise VlmError("Its logits are not finite numbers.")
        except GpuMemoryError:
            raise
        except VlmError as error:
            self._gpu_fault = VlmError(error.template)  # without the traceback, which holds the GPU's buffers
            raise GpuError(error.template) from error
        return hidden, logits

    def _open(self, progress: Progress) -> None:
        config, file, options, provider = self.config, self._file, self._options, self._provider
        adapter = Adapter(options.lora, file) if options.lora else None
        constants: Feeds = {LORA_SCALE: np.array([options.lora_scale], np.float32)} if adapter else {}
        on_cpu = config.layers - self.gpu_layers
        if self.gpu_layers:
            attention = checked_attention(provider, config.heads, config.kv_heads, config.head_size)
            graph = compile_for_gpu(file, adapter, progress, on_cpu, gpu_target(file, provider), attention)
            self.gpu = GpuStage(graph, provider, attention, self._context, constants)
        if on_cpu:
            graph = compile_decoder(file, adapter, progress, stop=on_cpu)
            self.cpu = CpuStage(graph, options.threads, self._slots, self._context, constants)
        caches, states, kind = (self.cpu.caches, self.cpu.states, self.cpu.cache_type) if self.cpu else ((), {}, float)
        sizes = (len(caches), self._slots, config.kv_heads, self._context, config.head_size, states, kind)
        if self.gpu:
            spare = math.inf
            if options.gpu_memory:
                spare = options.gpu_memory * GIB - sum(layer_bytes(file, self._context, provider)[on_cpu:])
            self.kv = PagedKvCache(self.gpu.pages, self.gpu.states, spare, *sizes)
        else:
            self.kv = KvCache(*sizes)
