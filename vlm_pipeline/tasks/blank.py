"""Answers questions about blank frames, in which a model would find whatever it is asked for."""

import re
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

from vlm_pipeline.answers import Answer, Chunk, Chunks
from vlm_pipeline.decoders.asker import Asker, Strategy
from vlm_pipeline.decoders.base import with_notes
from vlm_pipeline.errors import InputError
from vlm_pipeline.images.blank import Blank
from vlm_pipeline.messages import Prompt, RawPrompt, images_in
from vlm_pipeline.options.generation import GenerationOptions

BLANK_NOTE = "The image is blank or too dark: nothing can be seen in it."

_LOOKS = (
    r"(?:colou?r(?:s|ed)?|shade|dark(?:ness)?|bright(?:ness)?|light|blank|plain|black|white|gr[ae]y"
    r"|red|orange|yellow|green|blue|purple|pink|brown|cyan|magenta)"
)
_PICTURE = r"(?:image|picture|photo|photograph|frame|video|page|screen|square|background|scene)s?"
_PLAIN_WORDS = (
    r"(?:what|which|how|is|s|are|it|this|that|these|the|an?|of|in|or|all|main|dominant|completely|too|very"
    r"|name|give|say|answer|with|only|one|single|word|brief|briefly|yes|no)"
)
_ABOUT_LOOKS = re.compile(rf"(?=.*\b{_LOOKS}\b)(?:\W*\b(?:{_LOOKS}|{_PICTURE}|{_PLAIN_WORDS})\b)+\W*", re.DOTALL)
_ABOUT_PICTURE = re.compile(rf"\b{_PICTURE}\b|\b(?:is|are) there\b|\bsee\b")
_SENTENCE_START = r"(?:^|[\n.?!]\s*)"
_ASKS = re.compile(rf"{_SENTENCE_START}(?:what|who|where|which|how many|describe|caption|list|read)\b")
_YES_OR_NO = re.compile(rf"{_SENTENCE_START}(?:is|are|was|were|does|did|has|do you|can you see|any\w*)\b")
_ABSENCE = re.compile(
    r"^(?:is|are) (?:there )?(?:nobody|nothing|no one)\b"
    r"|(?<!in the )(?<!after )\b(?:empty|blank|dark|nobody|nothing|no one|deserted)"
    rf"(?: (?:{_PICTURE}|scan|sheet)| (?:of people|to see\b.*))?\W*(?:answer.*|yes or no\W*)?$"
)
_PRINT = re.compile(r"\b(?:text|read|says?|written|time|timestamp|date|clock|words?|numbers?)\b")
_NOTHING = re.compile(r"(?:no|not|none|nothing|nobody|neither|false|0|zero|empty|absent|other|unknown)\b")


def blank_description(blank: Blank) -> str:
    """Return a sentence that can stand as a frame's caption."""
    if blank.has_overlay:
        return "A dark image in which nothing can be seen but a line of text at its edge."
    if blank.is_dark:
        return "A dark, almost black image in which nothing can be seen."
    return f"A blank {blank.colour} image."


def blank_tags(blank: Blank) -> tuple[str, str]:
    return "dark" if blank.is_dark else "blank", blank.colour


def blank_in(prompt: Prompt) -> Blank | None:
    """Return the last of a prompt's images, if it has some and all are blank."""
    blanks = [image.blank for image in images_in(prompt)]
    return blanks[-1] if blanks and all(blanks) else None


def minding_blanks(strategy: Strategy) -> Strategy:
    """Return a strategy whose questions, if they are about blank frames alone, find nothing there."""

    def run(asker: Asker, prompt: Prompt, options: GenerationOptions) -> Chunks:
        if not blank_in(prompt):
            return strategy(asker, prompt, options)
        return with_notes(
            strategy(_BlankAsker(asker.decoder, asker.cancel, asker.embed), prompt, options), [BLANK_NOTE]
        )

    return run


class _BlankAsker(Asker):
    """Leaves to the model what it can answer: the frame's own colour, and whatever is not about the frame."""

    def start(self, prompt: Prompt, options: GenerationOptions) -> Chunks:
        blank = blank_in(prompt)
        is_shaped = options.schema is not None or options.regex is not None or options.answer_start
        if not blank or is_shaped or isinstance(prompt, RawPrompt) or prompt[-1].tools:
            return super().start(prompt, options)
        question = " ".join(part for part in prompt[-1].parts if isinstance(part, str)).strip().lower()
        if blank.has_overlay and _PRINT.search(question):
            return super().start(prompt, options)
        if options.choices and not all(re.fullmatch(_LOOKS, choice.lower()) for choice in options.choices):
            choice = _choice(question, options.choices, blank)
            return _with_shares(self._say(choice, prompt, replace(options, choices=(choice,))), options.choices)
        is_first = any(images_in(prompt[-1:]))
        asks = not question or _ASKS.search(question) or _YES_OR_NO.search(question)
        if options.choices or _ABOUT_LOOKS.fullmatch(question):
            return super().start(prompt, options)
        if not (_ABOUT_PICTURE.search(question) or (is_first and asks)):
            return super().start(prompt, options)
        text = _reply(question, blank)
        return self._say(text, prompt, replace(options, regex=text.replace(".", r"\.")))

    def _say(self, text: str, prompt: Prompt, constrained: GenerationOptions) -> Chunks:
        """The decoder writes it where it can be made to, so that limits and counts hold as for any answer."""
        return super().start(prompt, constrained) if self.decoder.is_steerable else whole_answer(text)


def whole_answer(text: str) -> Chunks:
    """Give an answer that needed no model."""
    yield Chunk(text, Answer(text=text, finish_reason="stop", prompt_tokens=0, completion_tokens=0, confidence=1.0))


def _asks_if_empty(question: str, blank: Blank) -> bool:
    """Only the sentence that asks counts, and not one such as "Say no if the room is empty"."""
    sentences = re.split(r"[\n.?!]\s*", question)
    asking = next(filter(_YES_OR_NO.match, sentences), question)
    calls_dark = re.search(r"\bdark\b", asking) and blank.colour != "black"
    return bool(_ABSENCE.search(asking)) and not calls_dark


def _reply(question: str, blank: Blank) -> str:
    if _YES_OR_NO.search(question):
        word = "Yes." if _asks_if_empty(question, blank) else "No."
    else:
        word = "0." if "how many" in question else ""
    if "brief answer" in question or re.search(r"\b(?:one|single) word\b|\byes or no\b", question):
        return word or "Nothing."
    return f"{word} {blank_description(blank)}".strip()


def _choice(question: str, choices: Sequence[str], blank: Blank) -> str:
    by_name = {choice.lower().strip(): choice for choice in choices}
    names_colour = _ABOUT_LOOKS.fullmatch(question) and re.search(rf"\b{blank.colour}\b", question)
    is_so = names_colour or _asks_if_empty(question, blank)
    fitting = ["yes", "true"] if is_so else []
    fitting += ["blank", blank.colour, *(("dark", "night") if blank.colour == "black" else ())]
    fitting += filter(_NOTHING.match, by_name)
    for name in fitting:
        if name in by_name:
            return by_name[name]
    raise InputError("The image is blank or too dark, so none of the choices is in it. Add a choice such as 'none'.")


def _with_shares(chunks: Chunks, choices: Sequence[str]) -> Chunks:
    with closing(chunks):
        for chunk in chunks:
            answer = chunk.answer
            if answer and answer.finish_reason == "stop":
                answer = replace(answer, probabilities={choice: float(choice == answer.text) for choice in choices})
            yield replace(chunk, answer=answer)
