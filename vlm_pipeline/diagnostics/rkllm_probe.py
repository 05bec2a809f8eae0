"""Experiments on the RKLLM runtime. They run in a child process, since any of them may crash it."""

from collections import Counter
from threading import Event
from time import perf_counter

from vlm_pipeline.decoders.rkllm import Multimodal, Run, RunOptions, default_settings
from vlm_pipeline.decoders.rkllm.profile import Template
from vlm_pipeline.decoders.rkllm.worker import Setup, Worker
from vlm_pipeline.errors import VlmError

RUN_SECONDS = 120
_QUESTION = "What is the capital of France?"
_LONG_TASK = "Count from 1 to 500."
_RARE_CHARACTERS = "Repeat exactly: 🦜🧭 𠮷野家 ﷽"


class Probe(Worker):
    """Each public method returns lines for the report."""

    def __init__(self, setup: Setup, template: Template | None) -> None:
        super().__init__(setup)
        self._template = template
        if template and template.required:
            self.set_chat_template(*template.parts("", think=False))

    def layout(self) -> list[str]:
        lines = [f"default parameters: {default_settings(self.library)}", f"answer: {self._ask(_QUESTION)!r}"]
        self.clear_kv_cache()
        states = self.run(_QUESTION, RunOptions(mode="hidden"), RUN_SECONDS).array
        return [*lines, f"hidden states: {None if states is None else states.shape}"]

    def callback_text(self) -> list[str]:
        return self._states(_RARE_CHARACTERS)

    def overflow(self) -> list[str]:
        return self._states("word " * 2 * self.settings.max_context_len)

    def after_abort(self) -> list[str]:
        begun = Event()
        run = self.start(_LONG_TASK, RunOptions(keep_history=True), lambda token: begun.set())
        begun.wait(RUN_SECONDS)
        started = perf_counter()
        run.abort()
        return self._aftermath(run, started)

    def after_pause(self) -> list[str]:
        started = perf_counter()
        run = self.start(_LONG_TASK, on_token=lambda token: self._run.pause() if self._run else None)
        return self._aftermath(run, started)

    def images(self, first: Multimodal, second: Multimodal) -> list[str]:
        lines = [f"cat: {self._ask(first)!r}", f"rocket, after a clear: {self._ask(second)!r}"]
        return [*lines, f"cat, with no clear: {self.run(first, timeout=RUN_SECONDS).text!r}"]

    def own_template(self) -> list[str]:
        if self._template is None:
            return ["not run: no template is known; give --family"]
        system, prefix, postfix = self._template.parts("", think=False)
        lines = [f"templated by the runtime: {self._ask(_QUESTION)!r}"]
        replayed = f"My name is Ada.{self._template.next_turn.format('Hello.')}What is my name?"
        lines.append(f"a replayed turn, expecting Ada: {self._ask(replayed)!r}")
        self.set_chat_template("", "", "")
        return [*lines, f"templated by the client: {self._ask(system + prefix + _QUESTION + postfix)!r}"]

    def _ask(self, given: str | Multimodal) -> str:
        self.clear_kv_cache()
        return self.run(given, timeout=RUN_SECONDS).text

    def _states(self, prompt: str) -> list[str]:
        run = self.start(prompt)
        try:
            outcome = repr(run.result(RUN_SECONDS).text)
        except VlmError as error:
            outcome = str(error)
        odd = [f"{state} {text!r}" for state, text in run.states if state != "NORMAL" or not (text or b"").isascii()]
        counts = dict(Counter(state for state, _ in run.states))
        return [f"outcome: {outcome}", f"callbacks: {counts}", f"all but plain ASCII: {', '.join(odd) or 'none'}"]

    def _aftermath(self, run: Run, started: float) -> list[str]:
        ended = run.result(RUN_SECONDS).ended
        return [
            f"{ended} after {perf_counter() - started:.2f} s; last callbacks: {run.states[-3:]}",
            f"running: {self.is_running()}; cache: {self.kv_cache_sizes()}",
            f"next answer: {self._ask(_QUESTION)!r}",
        ]
