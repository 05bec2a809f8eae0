"""A loaded .rkllm model, in this process."""

import ctypes
import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from threading import RLock, Thread
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from vlm_pipeline.decoders.rkllm import abi, packing
from vlm_pipeline.decoders.rkllm.library import Library
from vlm_pipeline.decoders.rkllm.run import ABORT_WAIT_SECONDS, NativeRun
from vlm_pipeline.decoders.rkllm.values import Input, Result, RunOptions, Settings, Token
from vlm_pipeline.errors import InputError, ModelError, VlmError
from vlm_pipeline.storage.paths import expand_home

FilePath = str | os.PathLike[str]
Tokenizer = Callable[[str], Sequence[int]]
Embedder = Callable[[NDArray[np.int32]], NDArray[Any]]

_PLAIN_RUN = RunOptions()


def default_settings(library: Library | None = None) -> Settings:
    """What the library itself proposes. `Settings()` holds this package's defaults instead."""
    return packing.unpack_settings((library or Library.find()).load().rkllm_createDefaultParam())


class Runtime:
    """One model and one run at a time. A native crash ends the process; `vlm_pipeline.load` survives one.

    `tokenizer` and `embedder` serve models converted without their own, from runtime 1.3.0.
    """

    def __init__(
        self,
        model: FilePath,
        settings: Settings | None = None,
        library: Library | None = None,
        *,
        tokenizer: Tokenizer | None = None,
        embedder: Embedder | None = None,
    ) -> None:
        self.library = library or Library.find()
        self.settings = settings or Settings()
        self._native = self.library.load()
        self._tokenizer, self._embedder = tokenizer, embedder
        self._lock = RLock()
        self._run: NativeRun | None = None
        self._lent: dict[str, object] = {}  # memory that the runtime may read until it is replaced
        self._handle: ctypes.c_void_p | None = self._init(_existing(model))

    def start(
        self, given: Input, options: RunOptions = _PLAIN_RUN, on_token: Callable[[Token], object] | None = None
    ) -> NativeRun:
        """Begin a run and return at once. `on_token` is called on the runtime's thread."""
        return self.start_batch([given], options, on_token)

    def start_batch(
        self,
        inputs: Sequence[Input],
        options: RunOptions = _PLAIN_RUN,
        on_token: Callable[[Token], object] | None = None,
    ) -> NativeRun:
        """As `start`, with `settings.n_batch` inputs."""
        layout, is_async = self.library.layout, self.settings.is_async
        packed = packing.pack_inputs(list(inputs), options, self.settings, layout)
        parameters = packing.pack_options(options, layout)
        function = self._native.rkllm_run_async if is_async else self._native.rkllm_run
        with self._idle() as handle:
            run = NativeRun(options.mode, len(inputs), lambda: self._native.rkllm_abort(handle), on_token)
            self._run, self._lent["run"] = run, (packed, parameters)
            arguments = (lambda: function(handle, packed, parameters, None), self.is_running if is_async else None)
            Thread(target=run._execute, args=arguments, name="rkllm-run", daemon=True).start()
        return run

    def run(self, given: Input, options: RunOptions = _PLAIN_RUN, timeout: float | None = None) -> Result:
        return self.start(given, options).result(timeout)

    def forward_embed(
        self,
        embeddings: NDArray[np.floating],
        *,
        last_only: bool = False,
        keep_history: bool = False,
        timeout: float | None = None,
    ) -> NDArray[np.float32]:
        """(T, H) or (1, T, H) embeddings -> the last layer's states in that shape, less T if `last_only`."""
        embeddings = np.asarray(embeddings)
        if embeddings.ndim not in (2, 3):
            raise InputError(f"Embeddings cannot have shape {embeddings.shape}. Give (T, H) or (1, T, H).")
        if not keep_history:
            self.clear_kv_cache()  # else the runtime's prefix reuse would leave out rows
        states = self.run(embeddings, RunOptions(mode="hidden", keep_history=keep_history), timeout).array
        if states is None:
            raise VlmError("The run was stopped before it gave hidden states. Run it again.")
        states = states[-1] if last_only else states
        return states[None] if embeddings.ndim == 3 else states

    def abort(self) -> None:
        """Stop the current run, if any, without waiting. Any thread may call this."""
        if self._run:
            self._run.abort()

    def is_running(self) -> bool:
        """The runtime's own view. Headers before 1.3.0 document this result the wrong way round."""
        return self._handle is not None and self._native.rkllm_is_running(self._handle) == 1

    def load_lora(self, path: FilePath, name: str, scale: float = 1.0) -> None:
        """Load an adapter, for runs that name it in `RunOptions.lora`."""
        adapter = abi.LoraAdapter(os.fsencode(_existing(path)), packing.c_text(name), scale)
        self._call("load_lora", adapter, keep_as=f"lora {name}")

    def load_prompt_cache(self, path: FilePath) -> None:
        self._call("load_prompt_cache", os.fsencode(_existing(path)))

    def release_prompt_cache(self) -> None:
        self._call("release_prompt_cache")

    def clear_kv_cache(self, keep_system_prompt: bool = False) -> None:
        self._call("clear_kv_cache", keep_system_prompt, None, None)

    def clear_kv_range(self, *ranges: tuple[int, int]) -> None:
        """Drop positions [start, end), one pair for each input. Valid only after a pause, without history."""
        if len(ranges) != self.settings.n_batch or not all(0 <= start < end for start, end in ranges):
            raise InputError(f"Give {self.settings.n_batch} of (start, end) with 0 <= start < end, not {ranges}.")
        self._call("clear_kv_cache", False, *map(packing.ints, zip(*ranges, strict=True)))

    def kv_cache_sizes(self) -> list[int]:
        """Positions held, for each input of a batch."""
        sizes = np.full(self.settings.n_batch, -1, np.int32)
        with self._idle() as handle:
            # The header gives this function's result no meaning, so judge it by what it wrote.
            code = self._native.rkllm_get_kv_cache_size(handle, packing.ints(sizes))
        if sizes.min() < 0:
            raise VlmError(f"rkllm_get_kv_cache_size failed with code {code}. Load the model again.")
        return [int(size) for size in sizes]

    def set_chat_template(self, system: str, prefix: str, postfix: str) -> None:
        """Replace the model's template, for good, which turns `enable_thinking` off. Give full markup."""
        self._call("set_chat_template", *map(packing.c_text, (system, prefix, postfix)))

    def set_function_tools(
        self, system: str, tools: str | Sequence[dict[str, Any]], response_tag: str = "tool_response"
    ) -> None:
        """Offer tools, as JSON or its Python form. Send their results with the role `tool`."""
        listed = tools if isinstance(tools, str) else json.dumps(tools, ensure_ascii=False)
        self._call("set_function_tools", *map(packing.c_text, (system, listed, response_tag)))

    def set_cross_attention(
        self,
        keys: NDArray[np.floating],
        values: NDArray[np.floating],
        mask: NDArray[np.floating],
        positions: NDArray[np.integer],
    ) -> None:
        """Keys (layers, T, heads, size), values (layers, heads, size, T), mask (T,) and positions (T,)."""
        if not self.settings.use_cross_attn:
            raise InputError("Cross-attention is off. Load the model with use_cross_attn.")
        if (
            keys.ndim != 4
            or values.shape != np.moveaxis(keys, 1, -1).shape
            or not mask.shape == positions.shape == keys.shape[1:2]
        ):
            raise InputError(
                "The shapes do not agree. Give keys (layers, T, heads, size), "
                "values (layers, heads, size, T), mask (T,) and positions (T,)."
            )
        buffers = (*map(packing.floats, (keys, values, mask)), packing.ints(positions))
        self._call("set_cross_attn_params", abi.CrossAttnParam(*buffers, len(mask)))

    def close(self) -> None:
        """Abort any run, wait for it to return, and free the model."""
        with self._lock:
            if self._handle is None:
                return
            if self._run:
                self._run.abort()
                self._run.wait(ABORT_WAIT_SECONDS)
            with self._idle() as handle:
                self._handle = None
                if code := self._native.rkllm_destroy(handle):
                    raise VlmError(f"rkllm_destroy failed with code {code}. Restart to free the NPU's memory.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _init(self, model: Path) -> ctypes.c_void_p:
        param = self._native.rkllm_createDefaultParam()
        packing.pack_settings(param, model, self.settings, self.library.layout)
        callbacks: Any = abi.ResultCallback(self._on_result)
        if self.library.layout.per_run:
            callbacks = abi.Callbacks(callbacks)
            if self._tokenizer:
                callbacks.tokenizer_callback = abi.TokenizerCallback(self._guarded(self._tokenize))
            if self._embedder:
                callbacks.embed_callback = abi.EmbedCallback(self._guarded(self._embed))
        elif self._tokenizer or self._embedder:
            raise InputError("A tokenizer or embedder needs RKLLM runtime 1.3.0 or later. Upgrade the library.")
        self._lent["init"] = (param, callbacks)
        handle = ctypes.c_void_p()
        if (code := self._native.rkllm_init(handle, param, callbacks)) or not handle:
            raise ModelError(
                f"RKLLM runtime {self.library.version} could not load {model} (code {code}). "
                "Check that it was converted for this chip and runtime, lower [[max_context_len]], "
                "or run `vlm doctor`."
            )
        return handle

    @contextmanager
    def _idle(self) -> Iterator[ctypes.c_void_p]:
        with self._lock:
            if self._handle is None:
                raise VlmError("This RKLLM model is closed. Load it again.")
            if self._run and not self._run.done:
                raise VlmError("The RKLLM runtime is busy with another run. Wait for it, or abort it.")
            yield self._handle

    def _call(self, name: str, *arguments: object, keep_as: str | None = None) -> None:
        with self._idle() as handle:
            if code := getattr(self._native, f"rkllm_{name}")(handle, *arguments):
                raise VlmError(f"rkllm_{name} failed with code {code}. See what the runtime printed.")
            self._lent[keep_as or name] = arguments

    def _on_result(self, results: Any, _userdata: object, state: int) -> int:
        run = self._run
        return run._receive(results, state) if run and not run.done else abi.CARRY_ON

    def _guarded(self, callback: Callable[..., int]) -> Callable[..., int]:
        def guarded(_userdata: object, *arguments: object) -> int:
            try:
                return callback(*arguments)
            except BaseException as error:
                if self._run:
                    self._run._fail(error)
                return -1

        return guarded

    def _tokenize(self, text: int, length: int, out: Any, capacity: int) -> int:
        assert self._tokenizer
        ids = self._tokenizer(ctypes.string_at(text, length).decode())
        if len(ids) > capacity:
            raise InputError(f"The text takes {len(ids)} tokens but there is room for {capacity}. Shorten it.")
        np.ctypeslib.as_array(out, (capacity,))[: len(ids)] = ids
        return len(ids)

    def _embed(self, ids: Any, count: int, out: int, size: int) -> int:
        assert self._embedder
        rows = np.ascontiguousarray(self._embedder(np.ctypeslib.as_array(ids, (count,)).copy()))
        if rows.nbytes != size:
            raise InputError(f"The embedder gave {rows.nbytes} bytes, not {size}. Check its width and dtype.")
        ctypes.memmove(out, rows.ctypes.data, size)
        return 0


def _existing(path: FilePath) -> Path:
    if not (found := expand_home(path)).is_file():
        raise ModelError(f"{found} does not exist. Check the path.")
    return found
