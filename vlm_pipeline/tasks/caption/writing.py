"""Writes a caption in a style, and tries again another way if the model loops or does not answer."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from dataclasses import replace
from time import perf_counter
from typing import cast

from vlm_pipeline.answers import Answer, Chunk, Chunks
from vlm_pipeline.decoders.asker import Asker, answer_of, asking, combined
from vlm_pipeline.decoders.base import with_notes
from vlm_pipeline.errors import VlmError
from vlm_pipeline.messages import Message, Prompt
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.pool import Models
from vlm_pipeline.tasks.blank import BLANK_NOTE, blank_description, blank_in, blank_tags, whole_answer
from vlm_pipeline.tasks.caption.details import LEAD_PROMPT, with_details
from vlm_pipeline.tasks.caption.documents import describe_document
from vlm_pipeline.tasks.caption.lettering import has_quotation, with_true_quotations
from vlm_pipeline.tasks.caption.options import Style
from vlm_pipeline.tasks.caption.sentences import NON_ANSWER, is_description, is_looping, within_words
from vlm_pipeline.tasks.caption.styles import STYLES
from vlm_pipeline.tasks.caption.tags import distinct, tags_in
from vlm_pipeline.tasks.caption.viewer import Viewer

DETAILED_WORDS = 100
DOCUMENT_WORDS = 50  # of a document's detailed caption, which is mostly quotation
FEW_TAGS = 3  # a shorter list is filled up from a description
RETRY_PENALTY = 1.3

# These options shape one answer, so they cannot apply to a caption that is made of several.
_FOR_ONE_ANSWER = {"answer_start", "stop", "logprobs", "enable_thinking"}
_OTHER_PROMPT = "Provide a one-sentence caption for the provided image."
_NO_CAPTION = "The model gave a loop, an evasion or an empty caption. Try another [[style]], [[prompt]] or [[model]]."


def caption(
    style: Style, asker: Asker, prompt: Prompt, options: GenerationOptions, models: Models, max_words: int | None = None
) -> Chunks:
    """A strategy. The text comes whole, since tidying needs all of it."""
    if blank := blank_in(prompt):
        text = ", ".join(blank_tags(blank)) if style == "tags" else blank_description(blank)
        return with_notes(whole_answer(text), [BLANK_NOTE])
    return _Writer(style, asker, cast(Sequence[Message], prompt), options, models, max_words).chunks()


def describe(
    style: Style, asker: Asker, messages: Sequence[Message], options: GenerationOptions, models: Models, context: str
) -> Answer:
    return answer_of(caption(style, asker, asking(messages, context + STYLES[style].prompt), options, models))


def own_caption(ask: Callable[[GenerationOptions], Answer], prompt: str, options: GenerationOptions) -> Answer:
    """Answer a user's own prompt, which may well ask for a single word, a table or quotations."""
    for each in (options, _against_loops(options)):
        answer = ask(each)
        is_evasion = NON_ANSWER.search(answer.text) and not NON_ANSWER.search(prompt)
        # The cells of a finished table, or the values in JSON, may well be alike.
        is_data = answer.finish_reason == "stop" and answer.text.rstrip("`\n ").endswith(("|", "]", "}"))
        if not (is_evasion or answer.finish_reason == "repetition" or (is_looping(answer.text, 5) and not is_data)):
            return answer
    raise VlmError(_NO_CAPTION)


def _against_loops(options: GenerationOptions) -> GenerationOptions:
    return replace(options, beams=None, repeat_penalty=max(options.repeat_penalty, RETRY_PENALTY))


class _Writer:
    """One caption in the making. A bad request fails when it is created."""

    def __init__(
        self,
        style: Style,
        asker: Asker,
        messages: Sequence[Message],
        options: GenerationOptions,
        models: Models,
        max_words: int | None,
    ) -> None:
        self._style, self._options, self._max_words = style, options, max_words or DETAILED_WORDS
        self._viewer = Viewer(asker, messages, models)
        self._question = str(messages[-1].parts[-1])
        # The steering is English, and someone's own prompt may ask for another language or form.
        self._is_ours = self._question.endswith(STYLES[style].prompt) and messages[0].role != "system"
        self._is_steered = self._is_ours and asker.decoder.is_steerable
        self._is_limited = "max_new_tokens" in options.changed()
        vision = models.pipeline.vision
        self._is_composed = (
            style == "detailed"
            and self._is_steered
            and bool(vision and vision.processor.prefers_questions)
            and _FOR_ONE_ANSWER.isdisjoint(options.changed())
        )
        self._draft_style = STYLES["short" if self._is_composed else style]
        if self._is_composed:
            self._question = self._question.removesuffix(STYLES[style].prompt) + LEAD_PROMPT
            self._options = options = replace(options, logprobs=0)  # They show where the lead becomes unsure.
        elif style == "detailed":
            self._draft_style = replace(self._draft_style, tokens=2 * self._max_words + 16)
        self._first = asker.start(asking(messages, self._question), self._steered(options))

    def chunks(self) -> Chunks:
        started = perf_counter()
        try:
            text, draft = self._write()
        except CancelledError:
            text, draft = "", replace(self._viewer.answers[-1], finish_reason="cancelled")
        others = [answer for answer in self._viewer.answers if answer is not draft]
        answer = combined([draft, *others], text, perf_counter() - started)
        if self._is_composed:
            answer = replace(answer, logprobs=())
        # A style's own limit only ends a list that has run dry, or a description that is long enough.
        is_own_limit = self._style in ("tags", "detailed") and self._is_steered and not self._is_limited
        if draft.finish_reason == "length" and not is_own_limit:
            answer = replace(answer, finish_reason="length")
        yield Chunk(text, answer)

    def _write(self) -> tuple[str, Answer]:
        """Return the caption, and the answer that it rests on."""
        first = self._viewer.collect(self._first)
        if self._style == "tags":
            return self._tags(first), first
        if self._is_ours and self._style != "short":
            words = min(self._max_words, DOCUMENT_WORDS) if self._style == "detailed" else 0
            if document := describe_document(self._viewer, first.text, words):
                return document, self._viewer.answers[-1]
        for draft in self._drafts(first):
            text = self._usable(draft)
            if text is not None:
                return self._completed(text, draft), draft
        document = describe_document(self._viewer, first.text) if self._is_ours else None
        if not document:
            raise VlmError(_NO_CAPTION)
        return document, self._viewer.answers[-1]

    def _completed(self, text: str, draft: Answer) -> str:
        if text and self._is_composed and draft.finish_reason == "stop":
            text = with_details(self._viewer, text, draft, self._max_words, self._options.max_new_tokens)
        return within_words(text, self._max_words) if self._style == "detailed" else text

    def _drafts(self, first: Answer) -> Iterator[Answer]:
        yield first
        if self._is_ours and (self._is_composed or self._style != "detailed"):
            yield self._viewer.ask(_OTHER_PROMPT, self._steered(self._options))
        yield self._viewer.ask(self._question, self._steered(_against_loops(self._options)))

    def _usable(self, draft: Answer) -> str | None:
        """Return a draft's text as it can be used, or None if another try is needed."""
        text = self._draft_style.tidy(draft.text.strip(), draft.finish_reason != "stop")
        if self._is_limited and not any(map(str.isalnum, text)):
            return ""
        if not is_description(text, times=3 if self._style == "detailed" and not self._is_composed else 2):
            return None
        if self._is_ours and has_quotation(text):
            return with_true_quotations(text, self._viewer.text_layer(text)) or None
        return text

    def _tags(self, answer: Answer) -> str:
        tags = tags_in(answer.text.strip(), answer.finish_reason != "stop")
        if self._is_ours and len(tags) < FEW_TAGS and not self._is_limited:
            style = STYLES["alt-text"]
            more = self._viewer.ask(style.prompt, style.steered(self._options) if self._is_steered else self._options)
            text = with_true_quotations(style.tidy(more.text.strip(), more.finish_reason != "stop"), None)
            tags = distinct([*tags, *tags_in(text, False)])
        return ", ".join(tags)

    def _steered(self, options: GenerationOptions) -> GenerationOptions:
        return self._draft_style.steered(options) if self._is_steered else options
