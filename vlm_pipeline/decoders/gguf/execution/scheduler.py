"""Continuous batching: one thread steps every caller's sequences together."""

from collections import deque
from collections.abc import Callable
from functools import partial
from threading import Condition, Thread, current_thread
from typing import Any, NamedTuple

import numpy as np

from vlm_pipeline.decoders.gguf.execution.kv_cache import BLOCK
from vlm_pipeline.decoders.gguf.execution.model_runner import ModelRunner
from vlm_pipeline.decoders.gguf.execution.prefix_cache import PREFIX_BYTES, PrefixCache
from vlm_pipeline.decoders.gguf.execution.requests import Request
from vlm_pipeline.errors import CLOSED, VlmError
from vlm_pipeline.gguf_format import Floats
from vlm_pipeline.runtime.cores import on_fast_cores
from vlm_pipeline.runtime.fair_lock import CPU_LOCK, GPU_LOCK
from vlm_pipeline.runtime.gpu import works_on_gpu
from vlm_pipeline.runtime.sessions import return_free_memory

PREFILL_CHUNK = 256  # tokens; running answers get a step between two chunks
# Between two views of the encoder. Fewer would fill the batch more, but no answer would end until all are encoded.
STEPS_IN_A_TURN = 4
# More sequences than this hardly make a token cheaper on a CPU. So their turn is longer, and answers end sooner.
FULL_BATCH, STEPS_IN_A_FULL_TURN = 8, 12


class _StoppedError(Exception):
    """No step can run any more."""


class _Sequence(NamedTuple):
    request: Request[Any]
    member: int = 0  # which of its beams


class Scheduler:
    """`_running[i]` owns KV slot i. Only the last may still be reading its prompt, so the rest are one batch."""

    def __init__(self, runner: ModelRunner, batch_size: int, prefix_bytes: int = PREFIX_BYTES) -> None:
        self.prefixes = PrefixCache(runner.kv, prefix_bytes)
        self._runner = runner
        self._kv, self._batch_size = runner.kv, batch_size
        self._waiting: deque[Request[Any]] = deque()
        self._running: list[_Sequence] = []
        self._changed = Condition()
        self._closed = False
        self._refusal = CLOSED
        self._joined = 0  # since the last decoding step
        self._thread = Thread(target=self._serve, name="vlm-scheduler", daemon=True)
        self._thread.start()

    def submit(self, request: Request[Any]) -> None:
        with self._changed:
            if self._closed:
                raise VlmError(self._refusal)
            self._waiting.append(request)
            self._changed.notify()

    def close(self) -> None:
        """Fail what is unfinished, and free the runner and the caches."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        # The garbage collector may call this on a thread that holds a lock which the scheduler needs.
        if current_thread() is not self._thread and not (CPU_LOCK.is_held_here() or GPU_LOCK.is_held_here()):
            self._thread.join()

    def _serve(self) -> None:
        try:
            while self._wait_for_work():
                with self._runner.turn, on_fast_cores():
                    for step in range(STEPS_IN_A_FULL_TURN):
                        if step >= STEPS_IN_A_TURN and (self._runner.gpu or len(self._running) <= FULL_BATCH):
                            break
                        self._advance()
        except Exception as error:
            self._refusal = f"The engine stopped after an internal error ({error!r}). Load the model again."
        finally:
            with self._changed:
                self._closed = True
            for request in {*(each.request for each in self._running), *self._waiting}:
                request.failure = VlmError(self._refusal)
                request.end()
            self._running.clear()
            self._waiting.clear()
            self.prefixes.clear()
            self._runner.close()
            return_free_memory()

    def _advance(self) -> None:
        if self._can_admit():
            self._running.append(_Sequence(self._waiting.popleft()))
            self._joined += 1
            self._step(self._restore, self._running[-1:])
        if self._is_prefilling():
            self._step(self._prefill, self._running[-1:])
        # Short prompts that are waiting join first, which fills the batch sooner. But not without end,
        # or a flow of one-token requests would hold up every running answer.
        if not self._can_admit() or self._joined >= self._batch_size:
            self._joined = 0
            if not self._verify_drafts():
                self._step(self._decode, self._decoding())

    def _decoding(self) -> list[_Sequence]:
        return self._running[: len(self._running) - self._is_prefilling()]

    def _verify_drafts(self) -> bool:
        """Whether that gave every sequence its step. A recurrent state could not take back a wrong token."""
        drafts = {each: [] if self._kv.is_recurrent else each.request.draft() for each in self._decoding()}
        for sequence, draft in drafts.items():
            if draft and sequence in self._running:
                self._step(partial(self._verify, draft), [sequence])
        return all(drafts.values())

    def _verify(self, draft: list[int], sequences: list[_Sequence]) -> None:
        """Speculative decoding: the draft is read in one step, and kept for as long as the request agrees with it."""
        request, slot = sequences[0].request, self._running.index(sequences[0])
        tokens = [request.next_tokens[0], *draft]
        positions = np.repeat(request.next_position + np.arange(len(tokens)), 3).reshape(1, -1, 3)
        hidden, logits = self._runner.step(slot, self._runner.embed(np.array(tokens))[None], positions, every=True)
        for at, token in enumerate(tokens):
            if request.done or request.failure or request.next_tokens[0] != token:
                self._kv.take_back(slot, len(tokens) - at)
                return
            _follow(request, hidden[:, at], logits[:, at])

    def _wait_for_work(self) -> bool:
        with self._changed:
            for request in [request for request in self._waiting if request.cancel.is_set()]:
                self._waiting.remove(request)
                request.end()
            self._changed.wait_for(lambda: self._closed or self._waiting or self._running)
            return not self._closed

    def _is_prefilling(self) -> bool:
        last = len(self._running) - 1
        return last >= 0 and bool(self._kv.lengths[last] < len(self._running[last].request.inputs.rows))

    def _can_admit(self) -> bool:
        if not self._waiting or self._is_prefilling():
            return False
        return not self._running or len(self._running) + self._waiting[0].width <= self._batch_size

    def _restore(self, sequences: list[_Sequence]) -> None:
        request, slot = sequences[0].request, len(self._running) - 1
        self._kv.reserve(slot + request.width)
        # The last token is always computed: its logits start the answer.
        request.cached_tokens = self.prefixes.restore(slot, request.history[:-1])

    def _step(self, run: Callable[[list[_Sequence]], None], sequences: list[_Sequence]) -> None:
        try:
            while sequences and not works_on_gpu(partial(run, sequences)):
                self._move_layers_to_cpu()
        except _StoppedError:
            raise
        except Exception as error:
            for request, _ in sequences:
                request.failure = error
        over = {
            each for each, _ in self._running if each.failure or each.done or each.starts_over or each.cancel.is_set()
        }
        for slot, (request, _) in reversed(list(enumerate(self._running))):
            if request in over:
                self._retire(slot)

    def _move_layers_to_cpu(self) -> None:
        """The caches are lost, so every running sequence is read again."""
        lengths, fits = self._kv.lengths.tolist(), False
        try:
            while not fits:
                self._runner.move_layers_to_cpu()
                self._kv = self._runner.kv
                self.prefixes = PrefixCache(self._kv, self.prefixes.capacity)
                fits = works_on_gpu(partial(self._read_again, lengths))
        except Exception as error:
            raise _StoppedError(str(error)) from error

    def _read_again(self, lengths: list[int]) -> None:
        self._kv.reserve(len(self._running) + self._running[-1].request.width - 1)
        for slot, ((request, member), length) in enumerate(zip(self._running, lengths, strict=False)):
            written = np.array(request.written[member], np.int64)
            later = np.repeat(request.next_position - len(written) + np.arange(len(written)), 3).reshape(-1, 3)
            rows = np.concatenate([request.inputs.rows, self._runner.embed(written)])[:length]
            positions = np.concatenate([request.inputs.positions, later])[:length]
            for at in range(0, length, PREFILL_CHUNK):
                self._runner.step(slot, rows[None, at : at + PREFILL_CHUNK], positions[None, at : at + PREFILL_CHUNK])

    def _prefill(self, sequences: list[_Sequence]) -> None:
        request, slot = sequences[0].request, len(self._running) - 1
        start, total = int(self._kv.lengths[slot]), len(request.inputs.rows)
        stop = min(start + PREFILL_CHUNK, total)
        if self._kv.is_recurrent and request.history:
            stop = _snapshot_stop(request.history, start, stop)
        rows, positions = request.inputs.rows[None, start:stop], request.inputs.positions[None, start:stop]
        hidden, logits = self._runner.step(slot, rows, positions, request.wants_every_position)
        _deliver(request, hidden[0], logits[0], stop == total)
        self.prefixes.save(slot, request.history)
        for member in range(1, request.width if stop == total else 1):
            self._kv.copy(slot, slot + member)
            self._running.append(_Sequence(request, member))

    def _decode(self, sequences: list[_Sequence]) -> None:
        rows = self._runner.embed(np.array([request.next_tokens[member] for request, member in sequences]))
        positions = np.array([[[request.next_position] * 3] for request, _ in sequences])
        hidden, logits = self._runner.step(0, rows[:, None], positions)
        slots_of: dict[Request[Any], list[int]] = {}
        for slot in sorted(range(len(sequences)), key=lambda slot: sequences[slot].member):
            slots_of.setdefault(sequences[slot].request, []).append(slot)
        for request, slots in slots_of.items():
            _follow(request, hidden[slots, 0], logits[slots, 0])
            if request.width > 1:
                self._kv.reorder(slots, [slots[parent] for parent in request.parents], len(request.inputs.rows))

    def _retire(self, slot: int) -> None:
        request, last = self._running[slot].request, len(self._running) - 1
        # The hole is filled by the last decoding sequence, and that one's place by the prefilling one.
        movers = [last - 1, last] if self._is_prefilling() else [last]
        if request.failure is None:
            self.prefixes.save(slot, request.history)
        self._kv.release(slot)
        for source in movers:
            if source > slot:
                self._kv.move(source, slot)
                self._running[slot], slot = self._running[source], source
        self._running.pop()
        if request.starts_over:
            request.rewind()
            with self._changed:
                self._waiting.appendleft(request)
        elif all(each is not request for each, _ in self._running):
            request.end()


def _snapshot_stop(history: list[int], start: int, stop: int) -> int:
    """Where to end a step so that its recurrent state can be saved, which takes a block's edge.

    The edges that other prompts will share are the last before an image's end and the last before the prompt's.
    """
    image_ends = [at for at in range(start + 1, stop) if history[at - 1] < 0 <= history[at]][-1:]
    edges = [at - at % BLOCK for at in (*image_ends, min(stop, len(history) - 1))]
    return next((edge for edge in edges if edge > start), stop)


def _follow(request: Request[Any], hidden: Floats, logits: Floats) -> None:
    """Its next tokens are now in the cache."""
    request.next_position += 1
    if request.history and request.width == 1:
        request.history.append(request.next_tokens[0])
    written = [(*before, token) for before, token in zip(request.written, request.next_tokens, strict=False)]
    _deliver(request, hidden, logits, True)
    request.written = [written[parent] for parent in request.parents]


def _deliver(request: Request[Any], hidden: Floats, logits: Floats, prompt_done: bool) -> None:
    try:
        request.accept(hidden, logits, prompt_done)
    except Exception as error:  # one request's failure must not harm its neighbours
        request.failure = error
