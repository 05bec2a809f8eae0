"""The protocol that both decoders implement."""

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace
from threading import Event
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from vlm_pipeline.answers import Chunk
from vlm_pipeline.messages import Embed, Message, Prompt, RawPrompt, ToolFormat
from vlm_pipeline.options.generation import GenerationOptions

ForwardOutput = Literal["hidden", "logits"]


class Decoder(Protocol):
    """Safe to share between threads."""

    @property
    def context_length(self) -> int: ...

    @property
    def batch_size(self) -> int:
        """How many sequences make progress at once. Further ones wait."""

    @property
    def is_steerable(self) -> bool:
        """Whether vlm chooses each token, as grammars, beams and a given start need."""

    @property
    def thinks(self) -> bool:
        """Whether the model has a thinking mode."""

    @property
    def writes_doctags(self) -> bool:
        """Whether the model was trained to turn pages into docling's markup."""

    @property
    def tool_format(self) -> ToolFormat | None:
        """None if the model's template takes no tools."""

    def count_tokens(self, prompt: Sequence[Message], options: GenerationOptions) -> int:
        """The length of the prompt as `generate` would read it, whether or not it fits."""

    def generate(
        self, prompt: Prompt, options: GenerationOptions, cancel: Event, embed: Embed
    ) -> Generator[Chunk, None, None]:
        """Check the request at the call; start work, and call `embed`, when first iterated.

        Setting `cancel` from any thread ends the stream with the finish reason `cancelled`.
        Closing the generator frees its place too.
        """

    def forward(self, prompt: RawPrompt, output: ForwardOutput) -> NDArray[np.float32]:
        """The last hidden layer (T, H) or the logits (T, V) of each position that the runtime reports."""

    def close(self) -> None: ...


def with_notes(chunks: Generator[Chunk, None, None], notes: Sequence[str]) -> Generator[Chunk, None, None]:
    with closing(chunks):
        for chunk in chunks:
            yield replace(chunk, answer=chunk.answer and replace(chunk.answer, notes=(*notes, *chunk.answer.notes)))
