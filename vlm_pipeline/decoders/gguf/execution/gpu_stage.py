"""Runs the layers that are on a GPU. With CUDA, a step whose shape keeps coming is recorded, and then replayed."""

from collections import Counter
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from vlm_pipeline.decoders.gguf.execution.cpu_stage import cache_shapes
from vlm_pipeline.decoders.gguf.execution.gpu_pool import GpuPool, allocate, on_gpu
from vlm_pipeline.decoders.gguf.execution.paged_cache import PagedKvCache
from vlm_pipeline.decoders.gguf.graph.builder import KV, STATE
from vlm_pipeline.decoders.gguf.graph.compiler import ROWS
from vlm_pipeline.decoders.gguf.graph.gpu_builder import STATE_SOURCES, STATE_TARGETS
from vlm_pipeline.decoders.gguf.graph.paged_attention import HOST_INPUTS, PAGE, Feeds, FusedAttention, PagedAttention
from vlm_pipeline.errors import GpuMemoryError, VlmError, notify
from vlm_pipeline.gguf_format import Floats
from vlm_pipeline.runtime.devices import CUDA
from vlm_pipeline.runtime.fair_lock import GPU_LOCK
from vlm_pipeline.runtime.gpu import agrees
from vlm_pipeline.runtime.sessions import open_session, runtime_errors

FIRST_STATES = 8
RECORD_AFTER = 2  # steps of one shape. Recording costs about as much as three
MAX_RECORDINGS = 64
MAX_RECORDED_LOGITS = 64  # rows, which each recording keeps in memory
UNRECORDED = -1


class _Call:
    """The session's inputs and outputs for steps of one shape, at fixed addresses on the GPU."""

    def __init__(self, stage: "GpuStage", feeds: Feeds, shape: tuple[int, ...], number: int = UNRECORDED) -> None:
        self.number, self.feeds, self.binding = number, feeds, stage.session.io_binding()
        self.options, self.is_checked = ort.RunOptions(), False
        if stage.replays:
            self.options.add_run_config_entry("gpu_graph_id", str(number))
        self.inputs = {name: on_gpu(stage.provider, array) for name, array in feeds.items() if name not in HOST_INPUTS}
        self.outputs = {
            name: allocate(stage.provider, (shape[0], shape[2], width), np.float32)
            for name, width in stage.widths.items()
        }
        for name, array in feeds.items():
            self.binding.bind_ortvalue_input(name, self.inputs.get(name) or ort.OrtValue.ortvalue_from_numpy(array))
        for name, value in self.outputs.items():
            self.binding.bind_ortvalue_output(name, value)
        stage.pages.bind(self.binding)
        stage.states.bind(self.binding)

    def update(self, feeds: Feeds) -> None:
        for name, value in self.inputs.items():
            if name == ROWS or not np.array_equal(feeds[name], self.feeds[name]):
                value.update_inplace(feeds[name])
        self.feeds = feeds


class GpuStage:
    def __init__(self, graph: Path, provider: str, attention: PagedAttention, context: int, constants: Feeds) -> None:
        self.graph, self.provider, self.attention = graph, provider, attention
        self.replays = provider == CUDA and type(attention) is FusedAttention
        with GPU_LOCK:
            self.session = open_session(graph, provider, replays=self.replays)
        self._table_width = -(-context // PAGE)
        # One whole context, a page to fork it and the zero page. They grow when more sequences need it.
        self.pages = GpuPool(provider, cache_shapes(self.session, KV), attention.dtype, self._table_width + 2)
        self.states = GpuPool(provider, cache_shapes(self.session, STATE), np.float32, FIRST_STATES)
        self._constants, self._may_record = constants, self.replays
        self.widths = {
            each.name: each.shape[-1] for each in self.session.get_outputs() if each.name in ("hidden", "logits")
        }
        self._seen: Counter[tuple[int, ...]] = Counter()
        self._recorded: dict[tuple[int, ...], _Call] = {}
        self._numbers, self._pool_rows = count(1), (self.pages.rows, self.states.rows)

    def step(self, kv: PagedKvCache, slots: range, rows: Floats, feeds: Feeds, every: bool) -> tuple[Floats, Floats]:
        """Hidden states are fetched only for `every` token, and are otherwise empty."""
        batch, tokens = rows.shape[:2]
        shape = (batch, tokens, len(feeds["wanted"]))
        is_recorded = self._is_recorded(shape)
        tables = kv.extend(slots, tokens, self._table_width if is_recorded else None)
        sources, targets = np.array(kv.advance_states(slots), np.int64)
        feeds = feeds | self._constants | self.attention.feeds(tables, kv.lengths[slots], tokens)
        feeds |= {ROWS: rows, STATE_SOURCES: sources, STATE_TARGETS: targets[:, None]}
        with GPU_LOCK, runtime_errors("decoding", self.provider):
            if self._pool_rows != (pool_rows := (self.pages.rows, self.states.rows)):
                self._pool_rows = pool_rows
                self._forget_recordings()  # they hold the old tensors
            call, logits = (is_recorded and self._replay(shape, feeds)) or self._run(_Call(self, feeds, shape))
            hidden = self._fetch(call.outputs["hidden"]) if every else logits[..., :0]
            del call  # its buffers are freed under the lock
        return hidden, logits

    def close(self) -> None:
        with GPU_LOCK:
            self._recorded.clear()
            self.pages.close()
            self.states.close()
            self.session = None

    def _is_recorded(self, shape: tuple[int, ...]) -> bool:
        if not self._may_record or shape[0] * shape[2] > MAX_RECORDED_LOGITS:
            return False
        self._seen[shape] += 1
        # Prompts come in many lengths, and must leave room for the steps that decode.
        has_room = len(self._recorded) < MAX_RECORDINGS // (1 if shape[1] == 1 else 2)
        return shape in self._recorded or (self._seen[shape] > RECORD_AFTER and has_room)

    def _replay(self, shape: tuple[int, ...], feeds: Feeds) -> tuple[_Call, Floats] | None:
        """None if this GPU cannot. A recording is compared with a plain run when it first gets new inputs."""
        try:
            with runtime_errors("replaying a step", self.provider):
                if shape not in self._recorded:
                    self._recorded[shape] = _Call(self, feeds, shape, next(self._numbers))
                    return self._run(self._recorded[shape])
                (call := self._recorded[shape]).update(feeds)
                expected = None if call.is_checked else self._run(_Call(self, feeds, shape))[1]
                call.is_checked, logits = True, self._run(call)[1]
                if expected is None or agrees(logits, expected):
                    return call, logits
                cause = "a replay gave other logits"
        except GpuMemoryError:
            raise
        except VlmError as error:
            cause = str(error)
        notify(f"Going on without CUDA graphs, which is slower: {cause}")
        self._may_record = False
        self._forget_recordings()
        return None

    def _forget_recordings(self) -> None:
        while self._recorded:
            with suppress(Exception):  # one whose recording failed is unknown to the runtime
                self.session.release_captured_graph(self._recorded.popitem()[1].number)

    def _run(self, call: _Call) -> tuple[_Call, Floats]:
        self.session.run_with_iobinding(call.binding, call.options)
        return call, self._fetch(call.outputs["logits"])

    def _fetch(self, value: Any) -> Floats:
        if self.provider == CUDA:
            return np.asarray(value.numpy())
        array = np.empty(value.shape(), np.float32)
        ort.copy_tensors([value], [ort.OrtValue.ortvalue_from_numpy(array)])
        return array
