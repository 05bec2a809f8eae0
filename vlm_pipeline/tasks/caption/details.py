"""A detailed caption: the model carries a short one on, and only the claims that it is sure of are kept.

A small model goes wrong where the picture leaves its next word open, since it then writes what such pictures usually
have, and builds on that. So each sentence starts afresh from text that was kept, and ends where the doubt begins.
"""

from collections.abc import Iterator

import numpy as np

from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.tasks.caption.claims import Draft, Thing, is_in, is_named, statement_in, subjects_in, things_in
from vlm_pipeline.tasks.caption.lettering import signs_sentence
from vlm_pipeline.tasks.caption.sentences import listed
from vlm_pipeline.tasks.caption.viewer import Viewer

ENOUGH_WORDS = 30  # Below this, the model is asked for more.
MAX_CHECKS, MAX_FURTHER_STATEMENTS = 8, 4
SENTENCE_TOKENS = 24
SURE_YES = 0.9  # The model leans to yes.

# It is answered in plain statements, where a request to describe the picture brings guesses and praise.
_QUESTION = "What objects are in this image?"
_REST_OF_SENTENCE = r"[^.\n]+\."
_YES_OR_NO = GenerationOptions(choices=("yes", "no"))


def with_details(viewer: Viewer, lead: str, max_words: int, max_tokens: int) -> str:
    """Add sentences to a one-sentence caption, for as long as the limits allow."""
    details = _Details(viewer, lead)
    for sentence in details.sentences():
        if sentence and len(f"{details.text} {sentence}".split()) <= max_words:
            details.text += f" {sentence[0].upper()}{sentence[1:]}"
        tokens = sum(answer.completion_tokens for answer in viewer.answers)
        if len(details.text.split()) + 3 > max_words or tokens >= max_tokens:
            break
    return details.text


class _Details:
    def __init__(self, viewer: Viewer, lead: str) -> None:
        self.text = lead
        self._viewer, self._lead = viewer, lead
        self._checked: list[str] = []  # the things that the model was asked about
        self._subjects = [*subjects_in(lead), ["background"]]  # those that are not described yet

    def sentences(self) -> Iterator[str]:
        """Each is written once the caller has added the one before it to `text`, or has passed it over."""
        yield self._statement()
        first, far, others = map(self._things_after, ("There", "In the background", "Other objects include"))
        self._subjects += [each for thing in first + far + others for each in subjects_in(thing.name)]
        far += [thing for thing in first + others if thing.is_in_background]
        near = [thing for thing in first + others if thing not in far]
        if placed := [thing for thing in near if thing.is_placed]:
            yield f"There {_verb(placed[:1])} {_listed(placed)}."
        if unplaced := [thing for thing in near if not thing.is_placed]:
            yield f"{_listed(unplaced)} {_verb(unplaced)} also visible."
        if far:
            yield f"In the background {_verb(far)} {_listed(far)}."
        yield signs_sentence(self._viewer.text_layer(self.text), self.text)
        if _is_greyscale(self._viewer) and "black and white" not in self._lead:
            yield "The picture is in black and white."
        for _ in range(MAX_FURTHER_STATEMENTS):
            if self._subjects and len(self.text.split()) < ENOUGH_WORDS:
                yield self._statement()

    def _statement(self) -> str:
        """Let the model choose one of the things named so far, and say what it is like or does."""
        names = "|".join(name for names in self._subjects for name in names)
        draft = self._go_on(f"{self.text} The", f" (?:{names}) (?:is|are|has|have) {_REST_OF_SENTENCE}")
        subject, statement = statement_in(draft)
        self._subjects = [names for names in self._subjects if subject not in names]
        return "" if is_in(statement, self.text) else statement

    def _things_after(self, opening: str) -> list[Thing]:
        draft = self._go_on(f"{self._lead} {opening}", _REST_OF_SENTENCE)
        return list(filter(self._is_new_and_there, things_in(draft)))

    def _go_on(self, start: str, pattern: str) -> Draft:
        options = GenerationOptions(answer_start=start, max_new_tokens=SENTENCE_TOKENS, regex=pattern, logprobs=0)
        return Draft.of(self._viewer.ask(_QUESTION, options))

    def _is_new_and_there(self, thing: Thing) -> bool:
        """A word's probability says little here, since it is shared with all else that the list could name next."""
        if is_named(thing.noun, ", ".join([self.text, *self._checked])) or len(self._checked) >= MAX_CHECKS:
            return False
        self._checked.append(thing.name)
        question = f"{_verb([thing]).title()} there {thing.name} in the image? Answer yes or no."
        return self._viewer.ask(question, _YES_OR_NO).probabilities.get("yes", 0) >= SURE_YES


def _is_greyscale(viewer: Viewer) -> bool:
    sample = viewer.image.views.pixels[-1][::8, ::8] if viewer.image else None
    return sample is not None and bool(np.quantile(np.ptp(sample, axis=2), 0.998) < 8)


def _listed(things: list[Thing]) -> str:
    return listed([thing.phrase for thing in things])


def _verb(things: list[Thing]) -> str:
    return "are" if len(things) > 1 or things[0].is_plural else "is"
