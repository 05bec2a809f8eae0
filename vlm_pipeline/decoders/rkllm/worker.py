"""The child process that holds the runtime, and what is known of the state inside it."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from threading import Event

from vlm_pipeline.decoders.rkllm.library import Library
from vlm_pipeline.decoders.rkllm.prompt import History
from vlm_pipeline.decoders.rkllm.run import POLL_SECONDS
from vlm_pipeline.decoders.rkllm.runtime import Runtime
from vlm_pipeline.decoders.rkllm.values import Input, Result, RunOptions, Settings, Token
from vlm_pipeline.runtime.child import Child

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


TemplateParts = tuple[str, str, str]


class ChildSession:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.template: TemplateParts | None = None  # None is the template stored in the model
        self.history: History | None = None  # the conversation in the KV cache
        self._child = Child(f"RKLLM runtime {setup.library.version}", Worker, setup)
        stated = re.search(r"max_context_limit: (\d+)", self._child.console())
        self.context_limit = int(stated[1]) if stated else None  # fixed when the model was converted

    @property
    def alive(self) -> bool:
        return self._child.alive

    def reset(self, template: TemplateParts | None) -> None:
        """Forget everything, so that no conversation sees another's turns or images."""
        self.history = None
        if template is not None and template != self.template:
            self._child.call("set_chat_template", *template)
            self.template = template
        self._child.call("clear_kv_cache")

    def cached_tokens(self) -> int:
        return int(self._child.call("kv_cache_sizes")[0])

    def run(
        self,
        given: Input,
        options: RunOptions,
        on_token: Callable[[Token], object] = lambda token: None,
        should_stop: Callable[[], bool] = lambda: False,
    ) -> Result:
        self.history = None
        result: Result = self._child.stream("infer", given, options, on_item=on_token, should_stop=should_stop)
        return result

    def kill(self) -> None:
        """Unlike the rest, any thread may call this."""
        self._child.kill()

    def close(self) -> None:
        self._child.close()
