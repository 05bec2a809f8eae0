"""One inference, from the native call to its result."""

import codecs
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields
from queue import SimpleQueue
from threading import Event, Lock, Thread
from time import monotonic
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from vlm_pipeline.decoders.rkllm.abi import CARRY_ON, PAUSE, CallbackState
from vlm_pipeline.decoders.rkllm.values import Mode, Performance, Result, Token
from vlm_pipeline.errors import VlmError

ABORT_WAIT_SECONDS = 5.0
POLL_SECONDS = 0.02
_REMEDY = "The prompt may not fit the context: shorten it, or raise [[max_context_len]]."


class RunTimeoutError(VlmError, TimeoutError):
    """A run took longer than it was given, and was aborted."""


@dataclass
class _Slot:
    """What one input of a batch has produced so far."""

    utf8: codecs.IncrementalDecoder = field(default_factory=lambda: codecs.getincrementaldecoder("utf-8")("replace"))
    texts: list[str] = field(default_factory=list)
    ids: list[int] = field(default_factory=list)
    arrays: list[NDArray[np.float32]] = field(default_factory=list)
    performance: Performance | None = None


class NativeRun:
    """A run in progress. Iterate it for its tokens, or ask for its `result`. Made by `Runtime.start`."""

    def __init__(
        self, mode: Mode, slots: int, abort: Callable[[], object], on_token: Callable[[Token], object] | None
    ) -> None:
        self.states: list[tuple[str, bytes | None]] = []  # each callback's state and raw text
        self._mode = mode
        self._slots = [_Slot() for _ in range(slots)]
        self._native_abort = abort
        self._on_token = on_token
        self._tokens: SimpleQueue[Token | None] = SimpleQueue()
        self._ended: Literal["finished", "aborted", "paused"] = "finished"
        self._error: BaseException | None = None
        self._pause_asked = False
        self._aborting = Lock()  # held around the native abort, so that none lands on a later run
        self._last_callback = Event()
        self._done = Event()

    @property
    def done(self) -> bool:
        """The native call has returned, and the runtime is free."""
        return self._done.is_set()

    def __iter__(self) -> Iterator[Token]:
        """Leaving the loop early aborts the run."""
        try:
            while (token := self._tokens.get()) is not None:
                yield token
            self._tokens.put(None)
            self.results()
        finally:
            self.abort()
            self.wait(ABORT_WAIT_SECONDS)

    def wait(self, timeout: float | None = None) -> bool:
        return self._done.wait(timeout)

    def result(self, timeout: float | None = None) -> Result:
        """Wait for the end. Past `timeout` seconds, or on Ctrl-C, the run is aborted."""
        return self.results(timeout)[0]

    def results(self, timeout: float | None = None) -> list[Result]:
        """As `result`, with one for each input of a batch."""
        try:
            in_time = self.wait(timeout)
        finally:
            self.abort()
            stopped = self.wait(ABORT_WAIT_SECONDS)
        if not in_time:
            stuck = "" if stopped else " The runtime has not stopped yet; restart if it stays busy."
            raise RunTimeoutError(f"The RKLLM run took over {timeout} s and was aborted.{stuck}")
        if self._error is not None:
            raise self._error
        return [self._result(slot) for slot in self._slots]

    def abort(self) -> None:
        """Stop without waiting. Tokens that still arrive are dropped."""
        if self._ended != "aborted" and not self.done and not self._last_callback.is_set():
            self._ended = "aborted"
            Thread(target=self._keep_aborting, name="rkllm-abort", daemon=True).start()

    def pause(self) -> None:
        """Stop after the next token but keep the cache, for the next run to go on from."""
        self._pause_asked = True

    def _keep_aborting(self) -> None:
        # An abort that lands before the native run has begun is forgotten, so repeat it.
        while True:
            with self._aborting:
                if self.done or self._last_callback.is_set():
                    return
                self._native_abort()
            self.wait(POLL_SECONDS)

    def _execute(self, call: Callable[[], int], still_running: Callable[[], bool] | None) -> None:
        """Make the native call. `still_running` is given when that call returns before the run ends."""
        try:
            if code := call():
                self._fail(VlmError(f"rkllm_run failed with code {code}. {_REMEDY}"))
            elif still_running:
                self._await_async(still_running)
            for index, slot in enumerate(self._slots):
                if self._ended == "finished" and (rest := slot.utf8.decode(b"", final=True)):
                    self._emit(slot, Token(rest, -1, index))
        except BaseException as error:
            self._fail(error)
        finally:
            with self._aborting:
                self._done.set()
            self._tokens.put(None)

    def _await_async(self, still_running: Callable[[], bool]) -> None:
        idle_since = monotonic()
        while not self._last_callback.wait(POLL_SECONDS):
            if still_running():
                idle_since = monotonic()
            elif self._ended != "finished" and self.states:
                break
            elif monotonic() - idle_since > ABORT_WAIT_SECONDS:
                raise VlmError("rkllm_run_async ended without a result. Load the model without is_async.")
        while still_running():
            self.wait(POLL_SECONDS)

    def _receive(self, results: Any, state: int) -> int:
        """The result callback. It may come on any thread, and no exception may escape into C."""
        try:
            self.states.append((CallbackState(state).name, results[0].text if results else None))
            if state == CallbackState.ERROR and self._ended != "aborted":
                self._fail(VlmError(f"The RKLLM runtime reported an error. {_REMEDY}"))
            for index in range(len(self._slots) if results else 0):
                self._copy(index, results[index], state)
        except BaseException as error:
            self._fail(error)
            self.abort()
        if state in (CallbackState.FINISH, CallbackState.ERROR):
            self._last_callback.set()
        elif self._pause_asked and self._ended == "finished":
            self._ended = "paused"
            return PAUSE
        return CARRY_ON

    def _copy(self, index: int, result: Any, state: int) -> None:
        slot = self._slots[index]
        if state == CallbackState.FINISH:
            slot.performance = Performance(*(getattr(result.perf, each.name) for each in fields(Performance)))
        if state == CallbackState.ERROR or self._ended == "aborted":
            return
        if self._mode != "generate":
            if (state == CallbackState.NORMAL or not slot.arrays) and (rows := _rows(result, self._mode)) is not None:
                slot.arrays.append(rows)
        elif state != CallbackState.FINISH and (result.text or result.token_id >= 0):
            # Rockchip's own clients ignore WAITING's text: the next NORMAL holds the whole character.
            text = slot.utf8.decode(result.text or b"") if state == CallbackState.NORMAL else ""
            slot.ids.append(result.token_id)
            self._emit(slot, Token(text, result.token_id, index))

    def _emit(self, slot: _Slot, token: Token) -> None:
        slot.texts.append(token.text)
        self._tokens.put(token)
        if self._on_token:
            self._on_token(token)

    def _fail(self, error: BaseException) -> None:
        # What the runtime returns after an abort is undocumented, so that is no failure.
        if self._error is None and self._ended != "aborted":
            self._error = error

    def _result(self, slot: _Slot) -> Result:
        if self._mode != "generate" and self._ended == "finished" and not slot.arrays:
            raise VlmError(f"The RKLLM runtime gave no output in {self._mode} mode. Try another release.")
        return Result(
            text="".join(slot.texts),
            token_ids=tuple(slot.ids),
            array=np.concatenate(slot.arrays) if slot.arrays else None,
            performance=slot.performance,
            ended=self._ended,
        )


def _rows(result: Any, mode: Mode) -> NDArray[np.float32] | None:
    """A copy, since the runtime reuses its buffer after the callback."""
    if mode == "hidden":
        layer = result.last_hidden_layer
        data, shape = layer.hidden_states, (layer.num_tokens, layer.embd_size)
    else:
        data, shape = result.logits.logits, (result.logits.num_tokens, result.logits.vocab_size)
    return np.ctypeslib.as_array(data, shape).copy() if data and min(shape) > 0 else None
