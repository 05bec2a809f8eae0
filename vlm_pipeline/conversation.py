"""A chat: each question follows those before it."""

import json
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, Unpack

from vlm_pipeline.answers import Answer, Chunks, Stream
from vlm_pipeline.messages import Message
from vlm_pipeline.options.fields import from_keywords
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.options.image import AttachmentOptions, ImageOptions
from vlm_pipeline.options.keywords import AskKeywords
from vlm_pipeline.pool import Models
from vlm_pipeline.prompts import Sources, Turn, chat_prompt, user_message
from vlm_pipeline.tasks.ask import stream_answer


class Conversation:
    """Questions that follow one another. `Model.chat` makes one. Use each from one thread.

    Earlier images are not encoded again. A turn that fails or is cancelled is left out of the history.
    """

    def __init__(self, models: Models, system: str | None = None) -> None:
        self._models = models
        self._system = system
        self._turns: list[Turn] = []
        self._last: tuple[Message, Stream] | None = None

    def ask(self, prompt: str, images: Sources = (), **options: Unpack[AskKeywords]) -> Answer:
        """Ask the next question, and wait for the whole answer.

        Args:
            prompt: The question.
            images: Images that come with it, as for `Model.ask`.
            **options: The keywords of `Model.ask`, which hold for this turn alone.
        """
        return self.stream(prompt, images, **options).collect()

    def stream(self, prompt: str, images: Sources = (), **options: Unpack[AskKeywords]) -> Stream:
        """Ask the next question, and return its answer piece by piece.

        Args:
            prompt: The question.
            images: Images that come with it, as for `Model.ask`.
            **options: The keywords of `Model.ask`, which hold for this turn alone.
        """
        attached, image_options, generation = from_keywords(
            options, AttachmentOptions, ImageOptions, GenerationOptions, arguments=("prompt", "images", "system")
        )
        question = user_message(self._models.pipeline, prompt, images, attached, image_options)
        self._keep_last_turn()
        stream = stream_answer(self._models, chat_prompt(self._system, self._turns, question), generation)
        if generation.schema is not None:
            stream = stream.through(partial(with_parsed, options["schema"]))
        self._last = question, stream
        return stream

    def _keep_last_turn(self) -> None:
        if self._last:
            question, stream = self._last
            if stream.answer and stream.answer.finish_reason != "cancelled":
                self._turns.append(Turn(question, stream.answer.text))
        self._last = None


def with_parsed(schema: Any, chunks: Chunks) -> Chunks:
    """Give a finished answer its `parsed`. `schema` is as the caller gave it, so it may be a pydantic class."""
    with closing(chunks):
        for chunk in chunks:
            is_whole = chunk.answer and chunk.answer.finish_reason == "stop"
            yield replace(chunk, answer=_parse(chunk.answer, schema)) if chunk.answer and is_whole else chunk


def _parse(answer: Answer, schema: Any) -> Answer:
    if not hasattr(schema, "model_validate_json"):
        return replace(answer, parsed=json.loads(answer.text))
    try:
        return replace(answer, parsed=schema.model_validate_json(answer.text))
    except ValueError as error:  # a class's own validators can ask for more than its JSON Schema says
        note = f"`parsed` is None, because {schema.__name__} refuses the answer: {' '.join(str(error).split())}"
        return replace(answer, notes=(*answer.notes, note))
