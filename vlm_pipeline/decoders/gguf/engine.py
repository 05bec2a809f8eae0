"""The GGUF decoder."""

import weakref
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from threading import Event

import numpy as np

from vlm_pipeline.answers import Chunk
from vlm_pipeline.decoders.base import ForwardOutput, with_notes
from vlm_pipeline.decoders.detokenizer import END_THINK, THINK
from vlm_pipeline.decoders.gguf.config import DecoderConfig
from vlm_pipeline.decoders.gguf.execution.inputs import Inputs, from_embeddings, from_tokens
from vlm_pipeline.decoders.gguf.execution.model_runner import ModelRunner
from vlm_pipeline.decoders.gguf.execution.prefix_cache import PREFIX_BYTES
from vlm_pipeline.decoders.gguf.execution.requests import ForwardRequest, GenerationRequest
from vlm_pipeline.decoders.gguf.execution.scheduler import Scheduler
from vlm_pipeline.decoders.gguf.graph.architectures import architecture_of
from vlm_pipeline.decoders.gguf.sampling.beam_search import BeamSearch
from vlm_pipeline.decoders.gguf.sampling.completion import Completion, Start
from vlm_pipeline.decoders.gguf.sampling.sampler import with_publishers_sampling
from vlm_pipeline.decoders.gguf.text.prompt import IMAGE_ROW, PromptBuilder
from vlm_pipeline.decoders.gguf.text.tokenizer import Tokenizer
from vlm_pipeline.errors import ContextOverflowError, InputError, ModelError
from vlm_pipeline.gguf_format import Floats
from vlm_pipeline.gguf_format.reader import GgufFile
from vlm_pipeline.messages import Embed, Prompt, RawPrompt, images_in
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.options.model import ModelOptions
from vlm_pipeline.runtime.progress import Progress, silent
from vlm_pipeline.runtime.sessions import return_free_memory

DEFAULT_CONTEXT = 8192
DEFAULT_BATCH_SIZE = 16
_ENDING_TOKENS = 12  # of a prompt, in which a thought may open or close
TokenIds = np.typing.NDArray[np.int32]


class GgufEngine:
    is_steerable = True

    def __init__(self, file: GgufFile, options: ModelOptions, progress: Progress = silent) -> None:
        architecture_of(file)
        self.config = DecoderConfig.of(file)
        self.batch_size = options.batch_size or DEFAULT_BATCH_SIZE
        self.context_length = options.max_context_len or min(self.config.context, DEFAULT_CONTEXT)
        if self.context_length > self.config.context:
            raise InputError(f"This model's context is {self.config.context} tokens. Lower [[max_context_len]].")
        if options.lora is None and options.lora_scale != 1:
            raise InputError("[[lora_scale]] needs an adapter. Add [[lora]], or drop it.")
        self.file = file.without_merges()
        self.runner, self.tokenizer = self._open(file, options, progress)
        if self.tokenizer.size > file.tensor("token_embd.weight", None, self.config.width).shape[0]:
            raise ModelError(f"{file.path} has more tokens than embeddings. Convert or download it again.")
        self._prompts = PromptBuilder(file.metadata, self.tokenizer, self.context_length)
        self.thinks = END_THINK in self.tokenizer.control or END_THINK in self.tokenizer.user_defined
        self.writes_doctags = "<doctag>" in self.tokenizer.markup
        self.tool_format = self._prompts.tool_format
        # Larger models have larger tokens, and users with more memory.
        self.scheduler = Scheduler(self.runner, self.batch_size, max(PREFIX_BYTES, file.nbytes // 2))
        return_free_memory()
        # Also runs at exit, where a thread still inside the runtime would crash the process.
        self._stop = weakref.finalize(self, self.scheduler.close)

    def count_tokens(self, prompt: Prompt, options: GenerationOptions) -> int:
        return len(self._prompts.tokenize(prompt, enable_thinking=options.enable_thinking))

    def generate(
        self, prompt: Prompt, options: GenerationOptions, cancel: Event, embed: Embed
    ) -> Generator[Chunk, None, None]:
        options, notes = with_publishers_sampling(options, self.file.metadata)
        start = self._start(prompt, options)
        # A constraint or a search applies to the answer, so a thought is written first, on its own.
        thinks_first = start.kind in ("may_think", "open_thought") and (
            options.is_constrained or (options.beams or 1) > 1
        )
        completion = self._completion(options, replace(start, kind="answer") if thinks_first else start)

        def run() -> Generator[Chunk, None, None]:
            if thinks_first:
                yield from self._think_and_answer(prompt, options, start, cancel, embed)
            else:
                yield from self._results(prompt, start, completion, cancel, embed)

        return with_notes(run(), notes)

    def forward(self, prompt: RawPrompt, output: ForwardOutput) -> Floats:
        inputs = self._inputs(prompt, self._read(prompt, enable_thinking=False, answer_room=0))
        request = ForwardRequest(replace(inputs, history=None), output)
        self.scheduler.submit(request)
        return np.concatenate(list(request.results()))

    def close(self) -> None:
        self._stop()
        self.runner.table.close()

    def _open(self, file: GgufFile, options: ModelOptions, progress: Progress) -> tuple[ModelRunner, Tokenizer]:
        """The runtime loads without holding the GIL, so the tokenizer is built meanwhile."""
        with ThreadPoolExecutor(1) as pool:
            tokenizer = pool.submit(Tokenizer, file.metadata)

            def compiling(stage: str, share: float) -> None:
                tokenizer.result()  # a bad one is refused before the long work
                progress(stage, share)

            return ModelRunner(self.file, options, self.batch_size, self.context_length, compiling), tokenizer.result()

    def _start(self, prompt: Prompt, options: GenerationOptions) -> Start:
        tokens = self._read(prompt, options.enable_thinking, answer_room=1)
        ending = b"".join(map(self.tokenizer.piece, tokens[-_ENDING_TOKENS:].clip(0))).decode(errors="ignore")
        start = Start(tokens, self.context_length - len(tokens), "raw" if isinstance(prompt, RawPrompt) else "answer")
        if start.kind == "answer" and ending.rstrip().endswith(THINK):
            start = replace(start, kind="open_thought")
        elif start.kind == "answer" and self.thinks and not ending.rstrip().endswith(END_THINK):
            start = replace(start, kind="may_think")
        if not options.answer_start:
            return start
        if tokens[-1] == IMAGE_ROW:
            raise InputError("[[answer_start]] is text, which cannot follow a prompt of embeddings. Drop it.")
        if start.kind == "open_thought":
            start = self._extended(start, self.tokenizer.encode(f"\n{END_THINK}\n\n", special=True))
        space = " " if ending.endswith(":") and start.kind != "raw" else ""  # as in "Assistant:"
        return self._extended(start, self.tokenizer.encode_answer(space + options.answer_start))

    def _extended(self, start: Start, tokens: list[int]) -> Start:
        if len(tokens) >= start.room:
            raise ContextOverflowError(len(start.tokens) + len(tokens), self.context_length)
        joined = np.concatenate([start.tokens, np.array(tokens, np.int32)])
        return Start(joined, start.room - len(tokens), "raw" if start.kind == "raw" else "answer")

    def _completion(self, options: GenerationOptions, start: Start) -> Completion:
        return (BeamSearch if (options.beams or 1) > 1 else Completion)(self.tokenizer, options, start)

    def _results(
        self, prompt: Prompt, start: Start, completion: Completion, cancel: Event, embed: Embed
    ) -> Iterator[Chunk]:
        request = GenerationRequest(self._inputs(prompt, start.tokens, embed), completion, cancel)
        self.scheduler.submit(request)
        return request.results()

    def _think_and_answer(
        self, prompt: Prompt, options: GenerationOptions, start: Start, cancel: Event, embed: Embed
    ) -> Iterator[Chunk]:
        free = replace(options.unconstrained(), beams=None, stop=(), logprobs=None)
        thinker = Completion(self.tokenizer, free, start, until_answer=True)
        for chunk in self._results(prompt, start, thinker, cancel, embed):
            if chunk.thinking:
                yield Chunk("", thinking=chunk.thinking)
        thought = chunk.answer
        assert thought is not None
        has_thought = END_THINK.encode() in b"".join(map(self.tokenizer.piece, thinker.tokens))
        spent = thinker.tokens + self.tokenizer.encode_exactly("\n\n") if has_thought else []
        is_cut = thought.finish_reason == "cancelled" or (not has_thought and bool(thought.thinking))
        if is_cut or len(spent) >= min(options.max_new_tokens, start.room):
            reason = "length" if thought.finish_reason == "stop" else thought.finish_reason
            yield Chunk("", replace(thought, text="", finish_reason=reason))
            return
        start, options = (
            self._extended(start, spent),
            replace(options, max_new_tokens=options.max_new_tokens - len(spent)),
        )
        for chunk in self._results(prompt, start, self._completion(options, start), cancel, embed):
            if answer := chunk.answer:
                timings = replace(
                    thought.timings, decode=thought.timings.decode + answer.timings.prefill + answer.timings.decode
                )
                answer = replace(
                    answer, completion_tokens=len(spent) + answer.completion_tokens, thinking=thought.thinking
                )
                answer = replace(
                    answer, prompt_tokens=thought.prompt_tokens, cached_tokens=thought.cached_tokens, timings=timings
                )
            yield replace(chunk, answer=answer)

    def _read(self, prompt: Prompt, enable_thinking: bool, answer_room: int) -> TokenIds:
        if isinstance(prompt, RawPrompt) and isinstance(prompt.content, np.ndarray):
            prompt = RawPrompt(from_embeddings(self.runner, prompt.content).rows)
        tokens = self._prompts.tokenize(prompt, enable_thinking=enable_thinking)
        if len(tokens) + answer_room > self.context_length:
            raise ContextOverflowError(len(tokens), self.context_length)
        return tokens

    def _inputs(self, prompt: Prompt, tokens: TokenIds, embed: Embed | None = None) -> Inputs:
        if isinstance(prompt, RawPrompt) and isinstance(prompt.content, np.ndarray):
            return from_embeddings(self.runner, prompt.content)
        return from_tokens(self.runner, tokens, [(image, embed(image)) for image in images_in(prompt) if embed])
