"""Caption styles: a prompt, how the decoder is steered, and how its answer is tidied."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from time import perf_counter
from typing import cast

from vlm_pipeline.answers import Answer, Chunk, Chunks
from vlm_pipeline.decoders.asker import Asker, answer_of, asking, combined
from vlm_pipeline.decoders.base import with_notes
from vlm_pipeline.messages import Message, Prompt
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.tasks.blank import BLANK_NOTE, blank_description, blank_in, blank_tags, whole_answer
from vlm_pipeline.tasks.caption.options import Style
from vlm_pipeline.tasks.caption.sentences import one_sentence, paragraphs
from vlm_pipeline.tasks.caption.tags import distinct, tags_in

FEW_TAGS = 3  # a shorter list is filled up from a description

# A description that must begin with its subject cannot begin with "In this image we can see".
_OPENING = "(?:A|An|Two|Three|Four|Five|Six|Several|Some|Many|People) "
_SENTENCE = _OPENING + r'(?:[^.\n]|"[^"\n]*"|[0-9]\.[0-9]|(?:[ .][A-Z]| Mr| Mrs| Ms| Dr| St| Mt| No| vs| oz)\.)+\.?'


@dataclass(frozen=True)
class CaptionStyle:
    prompt: str
    tidy: Callable[[str, bool], str]  # of the text, and whether it was cut off
    regex: str | None = None
    answer_start: str = ""
    beams: int = 1
    tokens: int | None = None  # beyond these a small model only repeats itself

    def steered(self, options: GenerationOptions) -> GenerationOptions:
        """Whatever the user has set stays."""
        if options.regex is None and not options.answer_start:
            start = "" if options.enable_thinking else self.answer_start
            options = replace(options, regex=self.regex, answer_start=start)
        if options.beams is None and options.allows_beams:
            options = replace(options, beams=self.beams)
        if self.tokens and not options.enable_thinking and "max_new_tokens" not in options.changed():
            options = replace(options, max_new_tokens=self.tokens)
        return options


STYLES: dict[Style, CaptionStyle] = {
    "short": CaptionStyle("Describe this image in one short sentence.", one_sentence, _SENTENCE, beams=3, tokens=96),
    "detailed": CaptionStyle("Describe this image in detail.", paragraphs, _OPENING + "(?s:.+)"),
    "alt-text": CaptionStyle("Write a one-sentence alt text for this image.", one_sentence, _SENTENCE, tokens=96),
    "tags": CaptionStyle(
        "Give keywords for this photo, separated by commas.",
        lambda text, is_cut: ", ".join(tags_in(text, is_cut)),
        answer_start="Keywords:",
        tokens=48,
    ),
}


def caption(style: Style, asker: Asker, prompt: Prompt, options: GenerationOptions) -> Chunks:
    """The text comes whole, since tidying needs all of it."""
    messages = cast(Sequence[Message], prompt)
    if blank := blank_in(prompt):
        text = ", ".join(blank_tags(blank)) if style == "tags" else blank_description(blank)
        return with_notes(whole_answer(text), [BLANK_NOTE])
    # The steering is English, and someone's own prompt may ask for another language or form.
    is_ours = str(messages[-1].parts[-1]).endswith(STYLES[style].prompt) and messages[0].role != "system"
    steered = STYLES[style].steered(options) if is_ours and asker.decoder.is_steerable else options
    chunks = asker.start(prompt, steered)

    def run() -> Chunks:
        started, answer = perf_counter(), answer_of(chunks)
        text = STYLES[style].tidy(answer.text.strip(), answer.finish_reason != "stop")
        if style == "tags" and answer.finish_reason != "cancelled":
            answers = [answer]
            if is_ours and len(tags := tags_in(text, False)) < FEW_TAGS and "max_new_tokens" not in options.changed():
                answers.append(describe("alt-text", asker, messages, options))
                text = ", ".join(distinct([*tags, *tags_in(answers[1].text, False)]))
            whole = combined(answers, text, perf_counter() - started)
            # The user's limit may have cost tags; the style's own only ends a list that has run dry.
            answer = (
                replace(whole, finish_reason=answer.finish_reason)
                if steered.max_new_tokens == options.max_new_tokens
                else whole
            )
        yield Chunk(text, replace(answer, text=text))

    return run()


def describe(
    style: Style, asker: Asker, messages: Sequence[Message], options: GenerationOptions, context: str = ""
) -> Answer:
    return answer_of(caption(style, asker, asking(messages, context + STYLES[style].prompt), options))


def affixed(text: str, prefix: str, suffix: str, is_list: bool) -> str:
    """Joined by commas in a list of tags, and in prose as the punctuation at the joint asks."""
    if is_list:
        before, after = ([tag.strip() for tag in each.split(",") if tag.strip()] for each in (prefix, suffix))
        added = {tag.casefold() for tag in (*before, *after)}
        return ", ".join([*before, *(tag for tag in text.split(", ") if tag.casefold() not in added), *after])
    if suffix.lstrip()[:1] in tuple(",.;:!?"):
        text, suffix = text.rstrip(".。"), suffix.lstrip()
    elif suffix and not suffix[0].isspace():
        suffix = f" {suffix}"
    return f"{prefix}{' ' if prefix and not prefix[-1].isspace() else ''}{text}{suffix}"
