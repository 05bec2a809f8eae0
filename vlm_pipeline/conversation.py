"""Questions that follow on from each other."""

from typing import Any

from vlm_pipeline.answers import Answer, Stream
from vlm_pipeline.attachments import Sources, user_message
from vlm_pipeline.messages import Message, system_turns
from vlm_pipeline.options.attachments import AttachmentOptions
from vlm_pipeline.options.fields import from_keywords
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.options.image import ImageOptions
from vlm_pipeline.pipeline import Pipeline


class Conversation:
    """Earlier images are not encoded again. A turn that fails or is cancelled is left out of the history."""

    def __init__(self, pipeline: Pipeline, system: str | None = None) -> None:
        self._pipeline = pipeline
        self._history = system_turns(system)
        self._last: tuple[Message, Stream] | None = None

    def ask(self, prompt: str, images: Sources = (), **options: Any) -> Answer:
        return self.stream(prompt, images, **options).collect()

    def stream(self, prompt: str, images: Sources = (), **options: Any) -> Stream:
        attached, image_options, generation = from_keywords(options, AttachmentOptions, ImageOptions, GenerationOptions)
        question = user_message(self._pipeline, prompt, images, attached, image_options)
        if self._last and (answer := self._last[1].answer) and answer.finish_reason != "cancelled":
            self._history += [self._last[0], Message("assistant", (answer.text,))]
        self._last = None
        stream = self._pipeline.respond([*self._history, question], generation)
        self._last = question, stream
        return stream
