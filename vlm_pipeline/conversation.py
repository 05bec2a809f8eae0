"""A chat: each question follows those before it."""

from typing import Unpack

from vlm_pipeline.answers import Answer, Stream
from vlm_pipeline.messages import Message
from vlm_pipeline.options.fields import from_keywords
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.options.image import AttachmentOptions, ImageOptions
from vlm_pipeline.options.keywords import AskKeywords
from vlm_pipeline.pool import Models
from vlm_pipeline.prompts import Sources, Turn, chat_prompt, user_message
from vlm_pipeline.tasks.ask import stream_answer


class Conversation:
    """Earlier images are not encoded again. A turn that fails or is cancelled is left out of the history."""

    def __init__(self, models: Models, system: str | None = None) -> None:
        self._models = models
        self._system = system
        self._turns: list[Turn] = []
        self._last: tuple[Message, Stream] | None = None

    def ask(self, prompt: str, images: Sources = (), **options: Unpack[AskKeywords]) -> Answer:
        return self.stream(prompt, images, **options).collect()

    def stream(self, prompt: str, images: Sources = (), **options: Unpack[AskKeywords]) -> Stream:
        attached, image_options, generation = from_keywords(
            options, AttachmentOptions, ImageOptions, GenerationOptions, arguments=("prompt", "images", "system")
        )
        question = user_message(self._models.pipeline, prompt, images, attached, image_options)
        if self._last and (answer := self._last[1].answer) and answer.finish_reason != "cancelled":
            self._turns.append(Turn(self._last[0], answer.text))
        self._last = None
        stream = stream_answer(self._models, chat_prompt(self._system, self._turns, question), generation)
        self._last = question, stream
        return stream
