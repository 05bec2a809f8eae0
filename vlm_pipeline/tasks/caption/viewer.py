"""One picture as a caption sees it: through questions to the model, and through its print."""

import re
from collections.abc import Sequence
from concurrent.futures import CancelledError
from typing import TYPE_CHECKING

from vlm_pipeline.answers import Answer, Chunks
from vlm_pipeline.decoders.asker import Asker, answer_of, asking
from vlm_pipeline.messages import Message, PromptImage, images_in
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.pool import Models

if TYPE_CHECKING:
    from vlm_pipeline.text_layer.layer import TextLayer

_NAMES_PRINT = re.compile(
    r"[\"“]|\b(?:sign|poster|banner|label|text|word|letter|say|read|page|document|screenshot|receipt|chart|menu)s?\b",
    re.IGNORECASE,
)


class Viewer:
    """Each question finds the picture encoded already. Once the request is cancelled, it raises `CancelledError`."""

    def __init__(self, asker: Asker, messages: Sequence[Message], models: Models) -> None:
        self.answers: list[Answer] = []
        self.image: PromptImage | None = next(images_in(messages[-1:]), None)
        self._asker, self._messages, self._models = asker, messages, models
        self._layer: TextLayer | None = None

    @property
    def is_steerable(self) -> bool:
        return self._asker.decoder.is_steerable

    def ask(self, question: str, options: GenerationOptions) -> Answer:
        return self.collect(self._asker.start(asking(self._messages, question), options))

    def collect(self, chunks: Chunks) -> Answer:
        self.answers.append(answer_of(chunks))
        if self.answers[-1].finish_reason == "cancelled":
            raise CancelledError
        return self.answers[-1]

    def text_layer(self, description: str) -> "TextLayer | None":
        """Read the print, but only if the pixels or the model's description suggest that there is some."""
        if self._layer is None and self.image:
            from vlm_pipeline.tasks.extract.pages import print_in  # slow to import

            is_named = bool(_NAMES_PRINT.search(description))
            if is_named or self.image.views.tiles[0] or self.amount_of_print():
                self._layer = print_in(self._messages[-1:], self._models, self._asker.cancel, is_named).pages[0][1]
        return self._layer

    def amount_of_print(self) -> float:
        """Return the length of the lines of text in the model's view, in line heights."""
        from vlm_pipeline.encoders.text_lines import find_lines  # slow to import

        return sum(line.length for line in find_lines(self.image.views.pixels[-1])) if self.image else 0
