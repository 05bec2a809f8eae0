"""The RKLLM runtime behind the `Decoder` protocol."""

from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from queue import Empty, SimpleQueue
from threading import Event
from typing import Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from vlm_pipeline.answers import Chunk
from vlm_pipeline.decoders.base import ForwardOutput
from vlm_pipeline.decoders.rkllm.profile import Profile
from vlm_pipeline.decoders.rkllm.prompt import RunInput, Script, estimate_tokens, with_answer, write_script
from vlm_pipeline.decoders.rkllm.reply import Reply, sampling_for
from vlm_pipeline.decoders.rkllm.run import POLL_SECONDS
from vlm_pipeline.decoders.rkllm.values import Images, Input, Multimodal, RunOptions, Token
from vlm_pipeline.decoders.rkllm.worker import ChildSession, Setup, TemplateParts
from vlm_pipeline.errors import CLOSED, ContextOverflowError, InputError, VlmError
from vlm_pipeline.messages import Embed, Message, Prompt, RawPrompt
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.runtime.child import ChildLostError

TEMPLATE_TOKENS = 32  # allowed for the markup and default system prompt that the runtime adds
_NO_TEMPLATE = ("", "", "")

T = TypeVar("T")


@dataclass(frozen=True)
class _Job:
    source: Script | RawPrompt
    options: GenerationOptions
    reply: Reply
    chunks: SimpleQueue[Chunk]
    stop: Event
    embed: Embed

    def is_over(self) -> bool:
        """Cancelled, or complete before the runtime has stopped."""
        return self.stop.is_set() or self.reply.cut is not None


class RkllmDecoder:
    """Requests take turns on a thread of their own, so a reader that walks away holds nobody up."""

    batch_size = 1
    is_steerable = writes_doctags = False
    tool_format = None

    def __init__(
        self, setup: Setup, profile: Profile, role: Literal["user", "tool"] = "user", keep_history: bool = True
    ) -> None:
        self._profile = profile
        self.thinks = bool(profile.template and profile.template.thinking)
        self._role = role
        self._keep_history = keep_history
        self._closed = self._busy = self._width_noted = False
        self._session = ChildSession(setup)
        self._setup = setup
        self._turns = ThreadPoolExecutor(1, "rkllm")
        self.context_length = min(filter(None, (setup.settings.max_context_len, self._session.context_limit)))

    def count_tokens(self, prompt: Sequence[Message], options: GenerationOptions) -> int:
        return _estimated_tokens(write_script(prompt, options, self._profile, self._keep_history))

    def generate(
        self, prompt: Prompt, options: GenerationOptions, cancel: Event, embed: Embed
    ) -> Generator[Chunk, None, None]:
        source: Script | RawPrompt
        if isinstance(prompt, RawPrompt):
            source, tokens = prompt, self._check_raw(prompt)
        else:
            source = write_script(prompt, options, self._profile, self._keep_history)
            tokens = self._check_script(source)
        limit = min(options.max_new_tokens, self.context_length - tokens)
        reply = Reply(options, limit, tokens, isinstance(source, RawPrompt), options.enable_thinking and self.thinks)
        return self._stream(_Job(source, options, reply, SimpleQueue(), cancel, embed))

    def forward(self, prompt: RawPrompt, output: ForwardOutput) -> NDArray[np.float32]:
        self._check_raw(prompt)

        def work() -> NDArray[np.float32] | None:
            session = self._ready(self._session.setup)
            session.reset(_NO_TEMPLATE)
            return session.run(prompt.content, RunOptions(mode=output, role=self._role)).array

        rows = self._submit(work).result()
        assert rows is not None
        return rows

    def close(self) -> None:
        self._closed = True
        if self._busy:
            self._session.kill()
        self._turns.shutdown()
        self._session.close()

    def _check_raw(self, prompt: RawPrompt) -> int:
        content = prompt.content
        if isinstance(content, np.ndarray):
            if content.ndim < 2 or content.shape[:-2] not in ((), (1,)):
                raise InputError(f"Embeddings cannot have shape {content.shape}. Give (tokens, width).")
            self._profile.check_width(content.shape[-1], outputs=1)
            content = content.reshape(content.shape[-2:])
        if not len(content):
            raise InputError("The prompt is empty. Give some text, token ids or embeddings.")
        return self._check_room(estimate_tokens(content) if isinstance(content, str) else len(content))

    def _check_script(self, script: Script) -> int:
        images = script.whole.images
        if len(images) > 1 and self._profile.one_image_before_1_3 and not self._setup.library.layout.per_run:
            raise InputError(
                f"RKLLM runtime {self._setup.library.version} blends several images with this family. "
                "Use one image in a conversation, or upgrade the library to 1.3.0."
            )
        return self._check_room(_estimated_tokens(script))

    def _check_open(self) -> None:
        if self._closed:
            raise VlmError(CLOSED)

    def _check_room(self, tokens: int) -> int:
        self._check_open()
        if tokens >= self.context_length:
            raise ContextOverflowError(tokens, self.context_length)
        return tokens

    def _stream(self, job: _Job) -> Generator[Chunk, None, None]:
        work = self._submit(lambda: self._work(job))
        shown = ""
        try:
            while not job.stop.is_set():
                if work.done() and job.chunks.empty():
                    work.result()
                with suppress(Empty):
                    chunk = job.chunks.get(timeout=POLL_SECONDS)
                    shown += chunk.text
                    if chunk.answer:
                        work.result()  # so that closing next finds the runtime idle, and frees it properly
                    yield chunk
                    if chunk.answer:
                        return
            yield Chunk("", job.reply.answer(shown, "cancelled"))
        except (GeneratorExit, KeyboardInterrupt):
            job.stop.set()
            raise

    def _work(self, job: _Job) -> None:
        if not job.stop.is_set() and (chunk := self._answer(job)):
            job.chunks.put(chunk)

    def _submit(self, work: Callable[[], T]) -> Future[T]:
        def take_turn() -> T:
            self._busy = True
            try:
                return work()
            finally:
                self._busy = False

        self._check_open()
        return self._turns.submit(take_turn)

    def _answer(self, job: _Job) -> Chunk | None:
        source, reply = job.source, job.reply
        session, given, run_options = self._prepare(job)

        def on_token(token: Token) -> None:
            if (chunk := reply.push(token)).text or chunk.thinking:
                job.chunks.put(chunk)

        reply.begin()
        try:
            performance = session.run(given, run_options, on_token, job.is_over).performance
        except ChildLostError:
            self._check_open()
            if not reply.cut:  # else the answer was complete, and only the abort went wrong
                raise
            performance = None
        if job.stop.is_set():
            return None
        rest, answer = reply.finish(performance)
        if answer.prompt_tokens + answer.completion_tokens > self.context_length:
            note = "The context filled up, so the runtime dropped early tokens. Raise [[max_context_len]]."
            answer = replace(answer, notes=(*answer.notes, note))
        elif isinstance(source, Script) and run_options.keep_history and reply.is_verbatim:
            session.history = with_answer(source.seen, answer.text)
        return Chunk(rest, answer)

    def _prepare(self, job: _Job) -> tuple[ChildSession, Input, RunOptions]:
        """Bring the runtime to the state that this request starts from."""
        source, options, reply = job.source, job.options, job.reply
        run = RunOptions(role=self._role, enable_thinking=options.enable_thinking)
        setup = self._setup_for(options, reply)
        if setup.library.layout.per_run:
            run = replace(run, sampling=sampling_for(options), max_new_tokens=reply.limit)
        if isinstance(source, RawPrompt):
            session = self._ready(setup)
            session.reset(_NO_TEMPLATE)
            return session, source.content, run

        whole = self._input(source.whole, job)
        reply.notes += source.notes
        session = self._ready(setup)
        template = self._template(source, options, reply)
        if template is None and session.template is not None:
            session = self._ready(setup, afresh=True)  # only a load brings back the model's own template
        run = replace(run, keep_history=self._keep_history)
        last_role = "tool" if source.last_is_tool else self._role
        if session.history == source.earlier and session.template == template:
            cached = session.cached_tokens()
            tokens = cached + source.last.estimated_tokens + TEMPLATE_TOKENS
            reply.limit = min(options.max_new_tokens, self.context_length - self._check_room(tokens))
            reply.cached_tokens, reply.prompt_tokens = cached, tokens
            run = replace(run, role=last_role, max_new_tokens=run.max_new_tokens and reply.limit)
            return session, self._input(source.last, job), run
        session.reset(template)
        return session, whole, replace(run, role=last_role if source.whole == source.last else "user")

    def _setup_for(self, options: GenerationOptions, reply: Reply) -> Setup:
        current = self._session.setup
        settings = replace(current.settings, skip_special_token=options.skip_special_token)
        if not current.library.layout.per_run:
            # A lower limit than the loaded one is kept by aborting.
            most = max(settings.max_new_tokens, min(options.max_new_tokens, self.context_length))
            settings = replace(settings, sampling=sampling_for(options), max_new_tokens=most)
        if settings != current.settings:
            reply.notes.append(
                f"The model was loaded again, because RKLLM runtime {current.library.version} "
                "takes these settings only when it loads."
            )
        return replace(current, settings=settings)

    def _ready(self, setup: Setup, afresh: bool = False) -> ChildSession:
        self._check_open()
        if afresh or setup != self._session.setup or not self._session.alive:
            self._session.close()  # first, since the NPU may not have room for two
            self._session = ChildSession(setup)
            self._check_open()
        return self._session

    def _template(self, script: Script, options: GenerationOptions, reply: Reply) -> TemplateParts | None:
        """None for the model's own, which is preferred for as long as it has not been replaced."""
        known = self._profile.template
        if known is None or not (known.required or script.system or self._session.template):
            return None
        if options.enable_thinking and not known.thinking:
            if not (known.required or script.system):
                return None
            reply.notes.append("[[enable_thinking]] was not applied: setting a chat template turns it off.")
        return known.parts(script.system, options.enable_thinking)

    def _input(self, turn: RunInput, job: _Job) -> Input:
        if not turn.images:
            return turn.text
        rows = [job.embed(image) for image in turn.images]
        if len({each.shape for each in rows}) != 1:
            raise InputError("The RKLLM runtime needs every image at one size. Use one encoder for all.")
        self._profile.check_width(rows[0].shape[-1], self._profile.outputs)
        if len(self._profile.widths) > 1 and not self._width_noted:
            self._width_noted = True
            job.reply.notes.append(
                "The encoder fits a model of this family, but the decoder's file name does not say "
                "which size it is. Give [[embedding_width]] to have the pair checked."
            )
        height, width = turn.images[0].views.pixels[0].shape[:2]
        return Multimodal(turn.text, Images(np.stack(rows), (height, width)))


def _estimated_tokens(script: Script) -> int:
    return script.whole.estimated_tokens + estimate_tokens(script.system) + TEMPLATE_TOKENS
