"""Caption styles: a prompt, how the decoder is steered, and how its answer is tidied."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.tasks.caption.openings import PARAGRAPH, SEARCHED_SENTENCE, SENTENCE
from vlm_pipeline.tasks.caption.options import Style
from vlm_pipeline.tasks.caption.sentences import one_sentence, paragraph
from vlm_pipeline.tasks.caption.tags import tags_in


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
        if options.beams is None and options.allows_beams:
            options = replace(options, beams=self.beams)
        if options.regex is None and not options.answer_start:
            start = "" if options.enable_thinking else self.answer_start
            is_searched = self.regex == SENTENCE and (options.beams or 1) > 1
            options = replace(options, regex=SEARCHED_SENTENCE if is_searched else self.regex, answer_start=start)
        if self.tokens and not options.enable_thinking and "max_new_tokens" not in options.changed():
            options = replace(options, max_new_tokens=self.tokens)
        return options


STYLES: dict[Style, CaptionStyle] = {
    "short": CaptionStyle("Describe this image in one short sentence.", one_sentence, SENTENCE, beams=3, tokens=96),
    "detailed": CaptionStyle("Describe this image in detail.", paragraph, PARAGRAPH),
    "alt-text": CaptionStyle(
        "Write a one-sentence alt text for this image.", one_sentence, SENTENCE, beams=3, tokens=96
    ),
    "tags": CaptionStyle(
        "Give keywords for this photo, separated by commas.",
        lambda text, is_cut: ", ".join(tags_in(text, is_cut)),
        answer_start="Keywords:",
        tokens=48,
    ),
}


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
