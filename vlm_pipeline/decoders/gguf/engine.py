"""The GGUF decoder."""

import weakref
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from threading import Event

import numpy as np

from vlm_pipeline.answers import Chunk
from vlm_pipeline.decoders.base import ForwardOutput
from vlm_pipeline.decoders.gguf.config import DecoderConfig
from vlm_pipeline.decoders.gguf.execution.inputs import Inputs, from_embeddings, from_tokens
from vlm_pipeline.decoders.gguf.execution.model_runner import ModelRunner
from vlm_pipeline.decoders.gguf.execution.prefix_cache import PREFIX_BYTES
from vlm_pipeline.decoders.gguf.execution.requests import ForwardRequest, GenerationRequest
from vlm_pipeline.decoders.gguf.execution.scheduler import Scheduler
from vlm_pipeline.decoders.gguf.graph.architectures import architecture_of
from vlm_pipeline.decoders.gguf.graph.compiler import compile_decoder
from vlm_pipeline.decoders.gguf.graph.lora import Adapter
from vlm_pipeline.decoders.gguf.graph.placement import cpu_scopes, gpu_layer_count
from vlm_pipeline.decoders.gguf.sampling.completion import Completion
from vlm_pipeline.decoders.gguf.text.prompt import PromptBuilder
from vlm_pipeline.decoders.gguf.text.tokenizer import Tokenizer
from vlm_pipeline.errors import ContextOverflowError, InputError, ModelError
from vlm_pipeline.gguf_format import Floats
from vlm_pipeline.gguf_format.reader import GgufFile
from vlm_pipeline.kernels.library import own_kernels
from vlm_pipeline.messages import Embed, Prompt, RawPrompt, images_in
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.options.model import ModelOptions
from vlm_pipeline.runtime.devices import CPU, choose_provider
from vlm_pipeline.runtime.progress import Progress, silent
from vlm_pipeline.runtime.sessions import Session, open_session, return_free_memory

DEFAULT_CONTEXT = 8192
DEFAULT_BATCH_SIZE = 16
TokenIds = np.typing.NDArray[np.int32]


class GgufEngine:
    def __init__(self, file: GgufFile, options: ModelOptions, progress: Progress = silent) -> None:
        architecture_of(file)
        self.config = DecoderConfig.of(file)
        self.batch_size = options.batch_size or DEFAULT_BATCH_SIZE
        self.context_length = options.max_context_len or min(self.config.context, DEFAULT_CONTEXT)
        if self.context_length > self.config.context:
            raise InputError(f"This model's context is {self.config.context} tokens. Lower [[max_context_len]].")
        if options.lora is None and options.lora_scale != 1:
            raise InputError("[[lora_scale]] needs an adapter. Add [[lora]], or drop it.")
        provider = choose_provider(options.device)
        self.gpu_layers = gpu_layer_count(file, self.config.layers, provider, options)
        self.provider = provider if self.gpu_layers else CPU
        self.graph_path, session, self.tokenizer = self._open(file, options, progress)
        if self.tokenizer.size > file.tensor("token_embd.weight", None, self.config.width).shape[0]:
            raise ModelError(f"{file.path} has more tokens than embeddings. Convert or download it again.")
        self._prompts = PromptBuilder(file.metadata, self.tokenizer)
        self.file = file.without_merges()
        self.runner = ModelRunner(file, session, self.batch_size, self.context_length, options.lora_scale)
        # Larger models have larger tokens, and users with more memory.
        self.scheduler = Scheduler(self.runner, max(PREFIX_BYTES, file.nbytes // 2))
        return_free_memory()
        # Also runs at exit, where a thread still inside the runtime would crash the process.
        self._stop = weakref.finalize(self, self.scheduler.close)

    def count_tokens(self, prompt: Prompt, options: GenerationOptions) -> int:
        return len(self._prompts.tokenize(prompt, enable_thinking=options.enable_thinking))

    def generate(
        self, prompt: Prompt, options: GenerationOptions, cancel: Event, embed: Embed
    ) -> Generator[Chunk, None, None]:
        tokens = self._read(prompt, options.enable_thinking, answer_room=1)
        room = self.context_length - len(tokens)
        completion = Completion(self.tokenizer, options, tokens, room, raw=isinstance(prompt, RawPrompt))

        def run() -> Generator[Chunk, None, None]:
            request = GenerationRequest(self._inputs(prompt, tokens, embed), completion, cancel)
            self.scheduler.submit(request)
            yield from request.results()

        return run()

    def forward(self, prompt: RawPrompt, output: ForwardOutput) -> Floats:
        inputs = self._inputs(prompt, self._read(prompt, enable_thinking=False, answer_room=0))
        request = ForwardRequest(replace(inputs, history=None), output)
        self.scheduler.submit(request)
        return np.concatenate(list(request.results()))

    def close(self) -> None:
        self._stop()
        self.runner.table.close()

    def _open(self, file: GgufFile, options: ModelOptions, progress: Progress) -> tuple[Path, Session, Tokenizer]:
        """The runtime loads without holding the GIL, so the tokenizer is built meanwhile."""
        adapter = Adapter(options.lora, file) if options.lora else None
        with ThreadPoolExecutor(1) as pool:
            tokenizer = pool.submit(Tokenizer, file.metadata)

            def compiling(stage: str, share: float) -> None:
                tokenizer.result()  # a bad one is refused before the long work
                progress(stage, share)

            path = compile_decoder(file, adapter, compiling, for_gpu=self.provider != CPU)
            on_cpu = cpu_scopes(self.config.layers, self.gpu_layers)
            operators = own_kernels().library if self.provider == CPU else None
            session = open_session(path, self.provider, options.threads, cpu_scopes=on_cpu, operators=operators)
            return path, session, tokenizer.result()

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
