"""Captioning: the caption of each picture or page."""

import json
import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from vlm_pipeline.answers import Answer
from vlm_pipeline.errors import InputError, VlmError
from vlm_pipeline.messages import Message, Prompt, PromptImage
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.options.image import ImageOptions
from vlm_pipeline.pool import Models
from vlm_pipeline.prompts import chat_prompt
from vlm_pipeline.storage.cache import digest
from vlm_pipeline.storage.paths import as_text
from vlm_pipeline.storage.text import as_typed
from vlm_pipeline.tasks.ask import stream_answer
from vlm_pipeline.tasks.base import (
    Item,
    Requests,
    Row,
    Task,
    TaskResult,
    assessment,
    check_options,
    grounding,
    read_item,
)
from vlm_pipeline.tasks.caption.keywords import tagger_for
from vlm_pipeline.tasks.caption.options import CaptionOptions, Style
from vlm_pipeline.tasks.caption.sentences import whole_sentences, within_words
from vlm_pipeline.tasks.caption.styles import STYLES, affixed
from vlm_pipeline.tasks.caption.tags import tags_within_words
from vlm_pipeline.tasks.caption.vocabulary import Vocabulary, read_vocabulary
from vlm_pipeline.tasks.caption.writing import caption, own_caption

_PLACEHOLDER = re.compile(r"\{(name|folder)\}")


@dataclass(frozen=True)
class Captioning(Task):
    """Captions each picture or page."""

    command = "caption"
    presentation = ("prefix", "suffix")
    listing = ("pages", "videos")

    options: CaptionOptions
    image_options: ImageOptions
    generation: GenerationOptions
    vocabulary: Vocabulary = ()  # of `options.keywords`, read once for all workers

    def __post_init__(self) -> None:
        if self.options.keywords is not None and not self.vocabulary:
            object.__setattr__(self, "vocabulary", read_vocabulary(self.options.keywords))
        if self.generation.schema is not None and (self.options.prefix or self.options.suffix):
            raise InputError("[[prefix]] and [[suffix]] would break the JSON of [[schema]]. Drop them, or it.")
        if self.generation.is_constrained and self.options.max_words:
            raise InputError("[[max_words]] would cut a [[schema]], [[choices]] or [[regex]] answer. Drop it.")

    def check(self, models: Models, item: Item) -> None:
        check_options(models, item, self.image_options, self._prompt("Hi"), self.generation)
        if self.vocabulary:
            tagger_for(models, self.vocabulary)

    def perform(self, item: Item, requests: Requests) -> TaskResult:
        pipeline = requests.pipeline
        tagger = tagger_for(requests.models, self.vocabulary) if self.vocabulary else None

        def read() -> tuple[PromptImage, PromptImage | None]:
            page = read_item(item)
            return pipeline.prepare(page, self.image_options), tagger.prepare(page.rgb) if tagger else None

        image, view = requests.read(read)
        prompt = self._prompt(image, self._question(item))
        answer = self._answer(prompt, requests)
        row = self._row(answer)
        if tagger and view:
            row |= tagger.fields(view, image, pipeline, requests.collect)
        return TaskResult(row, answer.notes, answer.finish_reason != "stop")

    def _answer(self, prompt: Prompt, requests: Requests) -> Answer:
        if self.style:
            strategy = partial(caption, self.style, models=requests.models, max_words=self.options.max_words)
            return requests.collect(requests.pipeline.respond(prompt, self.generation, strategy))

        def ask(options: GenerationOptions) -> Answer:
            return requests.collect(stream_answer(requests.models, prompt, options))

        if self.generation.is_constrained:
            return ask(self.generation)
        return own_caption(ask, self.options.prompt or "", self.generation)

    def _prompt(self, *parts: str | PromptImage) -> Prompt:
        return chat_prompt(self.options.system, (), Message("user", parts))

    def _row(self, answer: Answer) -> Row:
        row: Row
        if self.generation.schema is not None:
            row = {"caption": answer.text, "fields": json.loads(answer.text)} | grounding(answer)
        else:
            row = {"caption": self._caption(answer)}
        counts = {name: getattr(answer, name) for name in ("finish_reason", "prompt_tokens", "completion_tokens")}
        return row | counts | assessment(answer, self.options.review_below)

    def present(self, result: Row) -> Row:
        prefix, suffix = as_typed(self.options.prefix), as_typed(self.options.suffix)
        if not (prefix or suffix):
            return result
        return result | {"caption": affixed(result.get("caption", ""), prefix, suffix, self.style == "tags")}

    def settings(self) -> Row:
        settings = super().settings()
        if self.options.keywords not in (None, "builtin"):  # A list counts by what it says, not by its name.
            settings["keywords"] = f"a list of {len(self.vocabulary)} ({digest(self.vocabulary)})"
        if self.options.style == "short" and not self.options.prompt:  # That is the default, spelt out.
            settings["style"] = None
        return settings

    @property
    def style(self) -> Style | None:
        if self.generation.is_constrained:
            return None
        return self.options.style or (None if self.options.prompt else "short")

    def _caption(self, answer: Answer) -> str:
        if self.generation.choices:
            return answer.text
        text = answer.text if self.style else whole_sentences(answer.text.strip(), answer.finish_reason != "stop")
        if self.options.max_words:
            shorten = tags_within_words if self.style == "tags" else within_words
            text = shorten(text, self.options.max_words)
        if not any(map(str.isalnum, text)):
            raise VlmError(
                "The model gave an empty caption. Try another [[style]] or [[prompt]], or more [[max_new_tokens]]."
            )
        return text

    def _question(self, item: Item) -> str:
        prompt = as_typed(self.options.prompt or "") or STYLES[self.options.style or "short"].prompt
        source = item.images[0]
        if not isinstance(source, str):
            if _PLACEHOLDER.search(prompt):
                raise InputError("[[prompt]] has {name} or {folder}, and this image is not a file. Give its path.")
            return prompt
        file = Path(as_text(source))
        return _PLACEHOLDER.sub(lambda found: file.stem if found[1] == "name" else file.parent.name, prompt)
