"""The part of the decoder that runs in the child process."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from threading import Event

from vlm_pipeline.decoders.rkllm.library import Library
from vlm_pipeline.decoders.rkllm.run import POLL_SECONDS
from vlm_pipeline.decoders.rkllm.runtime import Runtime
from vlm_pipeline.decoders.rkllm.values import Input, Result, RunOptions, Settings, Token

_LORA_NAME = "adapter"


@dataclass(frozen=True, kw_only=True)
class Setup:
    """Everything that takes a fresh load to change."""

    library: Library
    model: Path
    settings: Settings
    lora: Path | None = None
    lora_scale: float = 1.0


class Worker(Runtime):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup.model, setup.settings, setup.library)
        self._lora = _LORA_NAME if setup.lora else None
        if setup.lora:
            self.load_lora(setup.lora, _LORA_NAME, setup.lora_scale)

    def infer(self, given: Input, options: RunOptions, send: Callable[[Token], object], cancel: Event) -> Result:
        """Returns only when the runtime has; the parent ends a process that takes too long."""
        run = self.start(given, replace(options, lora=self._lora), send)
        while not run.wait(POLL_SECONDS):
            if cancel.is_set():
                run.abort()
        return run.result()
