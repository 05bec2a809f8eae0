"""A detailed caption, put together from short answers.

A small model is right about a picture for a sentence or two, and then writes what such pictures usually have. So it
is asked several short questions, and only what it is sure of is kept.
"""

import math
import re

import numpy as np

from vlm_pipeline.answers import Answer
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.tasks.caption.lettering import signs_sentence
from vlm_pipeline.tasks.caption.sentences import listed
from vlm_pipeline.tasks.caption.things import COLOURS, Thing, stem_of, things_in
from vlm_pipeline.tasks.caption.tones import is_greyscale, tones_sentence
from vlm_pipeline.tasks.caption.viewer import Viewer

ENOUGH_WORDS = 30  # Below this, further questions are asked.
MAX_CHECKS = 9
# The probabilities from which the model is believed.
SURE_SCENERY = 0.3  # of its name. Other things are always checked: a plate makes a fork likely, seen or not.
SURE_YES = 0.8  # The model leans to yes.
SURE_COLOUR = 0.8
SURE_GARMENT = 0.7
SURE_PLACE = 0.7

_YES_OR_NO = GenerationOptions(choices=("yes", "no"))
_COLOUR = f"(?:{'|'.join(sorted(COLOURS))})"
_JOINT = r"(?:,|,? and)? "
_NEXT_COLOUR = re.compile(rf"{_JOINT}(?P<colour>{_COLOUR})\b")
_GARMENT = re.compile(
    rf"{_JOINT}(?:an? )?(?P<colour>{_COLOUR}(?: and {_COLOUR})?(?: (?!and\b|with\b)[a-z-]+){{1,2}})(?=,| and|\Z)"
)


def with_details(viewer: Viewer, lead: str, max_words: int, max_tokens: int) -> str:
    """Add sentences to a one-sentence caption, for as long as the limits allow."""
    details = _Details(viewer, lead, max_words)
    essentials = [details.add_objects, details.add_scenery, details.add_signs, details.add_looks]
    fillers = [details.add_inventory, details.add_looks, details.add_tones]
    fillers += [details.add_background, details.add_place, details.add_format]
    for number, step in enumerate(essentials + fillers):
        words = len(details.text.split())
        is_full = words + 3 > max_words or sum(answer.completion_tokens for answer in viewer.answers) >= max_tokens
        if is_full or (number >= len(essentials) and words >= ENOUGH_WORDS):
            break
        step()
    return details.text


class _Details:
    """What is known of a picture so far. A fact that would make the text too long is left out."""

    def __init__(self, viewer: Viewer, lead: str, max_words: int) -> None:
        self._viewer, self._lead, self._max_words = viewer, lead, max_words
        self._looks: list[str] = []  # clauses, such as "the cat is white"
        self._objects: list[str] = []
        self._background: list[str] = []
        self._remarks: list[str] = []  # whole sentences
        plain = _without_quotations(lead).lower()
        things = things_in(plain)
        self._subjects = [
            thing for at, thing in enumerate(things) if thing.stem not in (each.stem for each in things[:at])
        ]
        self._undescribed = [thing for thing in self._subjects if COLOURS.isdisjoint(thing.words) and thing.has_looks]
        # "Dog food" names no dog. The set also gains the things that were doubted, so that none is asked for twice.
        qualifiers = {word for thing in things for word in thing.words[:-1]}
        self._met = {stem_of(word) for word in re.findall(r"[a-z]+", plain) if word not in qualifiers}
        self._met |= {thing.stem for thing in things}
        self._met |= {"bike"} if self._met & {"bicycle", "motorcycle"} else set()
        self._checks = 0
        self._pixels = viewer.image.views.pixels[-1] if viewer.image else np.zeros((1, 1, 3), np.uint8)

    @property
    def text(self) -> str:
        sentences = [self._lead]
        if self._looks:
            sentences.append(f"T{', and '.join(self._looks)[1:]}.")
        if self._objects:
            sentences.append(f"The scene includes {listed(self._objects)}.")
        if self._background:
            sentences.append(f"The background has {listed(self._background)}.")
        return " ".join(sentences + self._remarks)

    def add_objects(self) -> None:
        """A list that begins with what is known makes the model name what else there is."""
        start = " ".join(["There are", *(f"{thing}," for thing in self._subjects[:3])])
        self._add_things(self._go_on("What objects are in this image?", start, 24, ".", " in th"))

    def add_inventory(self) -> None:
        self._add_things(self._go_on("What objects are in this image?", "There", 32))

    def add_scenery(self) -> None:
        """This start recalls the plain, literal descriptions that people spoke for the model's training."""
        self._add_things(self._go_on("Describe this image in three short sentences.", "In this image we can see", 40))

    def add_background(self) -> None:
        self._add_things(self._go_on("What is in the background?", "", 16, ".", " in the"), is_background=True)

    def add_signs(self) -> None:
        self._add(self._remarks, signs_sentence(self._viewer.text_layer(self.text), self._lead))

    def add_looks(self) -> None:
        """Add the colours of the next subject, or a person's clothes."""
        if not self._undescribed or is_greyscale(self._pixels):
            return
        thing = self._undescribed.pop(0)
        verb = "are" if thing.is_plural else "is"
        if thing.stem == "person":
            start, pattern, sure = f"The {thing.name} {verb} wearing", _GARMENT, SURE_GARMENT
            answer = self._go_on(f"What {verb} the {thing.name} wearing?", start, 14, ".")
        else:
            start, pattern, sure = f"The {thing.name} {verb}", _NEXT_COLOUR, SURE_COLOUR
            answer = self._go_on(f"What color {verb} the {thing.name}?", start, 8, ".", " in")
        end = len(start)
        while (part := pattern.match(answer.text, end)) and _chance(answer, part.span("colour")) >= sure:
            end = part.end()
        # Half of "black and white" would be wrong, where half of someone's clothes is not.
        is_whole = thing.stem == "person" or end == len(answer.text.rstrip())
        is_new = not re.search(rf"{answer.text[:end].split()[-1]} (?:\w+ )?{thing.words[-1]}", self._lead.lower())
        if end > len(start) and is_whole and is_new:
            self._add(self._looks, f"t{answer.text[1:end]}")

    def add_place(self) -> None:
        start = "The photo was taken"
        answer = self._go_on("Where was this photo taken?", start, 8, ".")
        places = [thing for thing in things_in(answer.text) if thing.span[0] > len(start) and thing.is_counted]
        is_new = places and places[0].stem not in self._met and answer.finish_reason == "stop"
        if is_new and _chance(answer, places[0].span) >= SURE_PLACE:
            self._add(self._remarks, f"The setting is {places[0]}.")

    def add_tones(self) -> None:
        if not (is_greyscale(self._pixels) and "black and white" in self._lead):
            self._add(self._remarks, tones_sentence(self._pixels))

    def add_format(self) -> None:
        across, down = self._viewer.image.scale if self._viewer.image else (1, 1)
        ratio = across * self._pixels.shape[1] / (down * self._pixels.shape[0])
        shape = "landscape" if ratio > 1.05 else "portrait" if ratio < 0.95 else "square"
        self._add(self._remarks, f"It is framed in {shape} format.")

    def _add(self, part: list[str], fact: str) -> None:
        if fact:
            part.append(fact)
            if len(self.text.split()) > self._max_words:
                part.pop()

    def _go_on(self, question: str, start: str, tokens: int, *stops: str) -> Answer:
        options = GenerationOptions(answer_start=start, max_new_tokens=tokens, stop=("\n", *stops), logprobs=0)
        return self._viewer.ask(question, options)

    def _add_things(self, answer: Answer, is_background: bool = False) -> None:
        """Add those of an answer's things that are new, and surely there."""
        for thing in things_in(_without_quotations(answer.text)):
            is_cut = answer.finish_reason != "stop" and thing.span[1] == len(answer.text)
            if thing.stem in self._met or is_cut:
                continue
            self._met.add(thing.stem)
            is_behind = is_background or thing.is_background
            if thing.is_category and thing.is_plural and self._add_kinds(thing, is_behind):
                continue
            if (thing.is_scenery and _chance(answer, thing.span) >= SURE_SCENERY) or self._is_confirmed(thing):
                self._add(self._background if is_behind else self._objects, str(thing))

    def _add_kinds(self, category: Thing, is_background: bool) -> bool:
        """Add "cars" in place of "vehicles". Returns whether the model named any kind."""
        answer = self._go_on(f"What kind of {category.name} are there?", "There are", 12, ".", " in ", " on ")
        self._add_things(answer, is_background)
        return any(not thing.is_category for thing in things_in(answer.text))

    def _is_confirmed(self, thing: Thing) -> bool:
        self._checks += 1
        if self._checks > MAX_CHECKS:
            return False
        question = f"{'Are' if thing.is_plural else 'Is'} there {thing} in the image? Answer yes or no."
        return self._viewer.ask(question, _YES_OR_NO).probabilities.get("yes", 0) >= SURE_YES


def _chance(answer: Answer, span: tuple[int, int]) -> float:
    """Return the probability of the least likely token in a part of an answer's text."""
    written = "".join(each.token for each in answer.logprobs)
    # The text begins with the given start, and lacks the stop text that the tokens end with.
    at = next(at for at in range(len(answer.text) + 1) if written.lstrip().startswith(answer.text[at:].lstrip()))
    at += len(answer.text[at:]) - len(answer.text[at:].lstrip()) - (len(written) - len(written.lstrip()))
    logprobs = []
    for each in answer.logprobs:
        if at < span[1] and at + len(each.token) > span[0]:
            logprobs.append(each.logprob)
        at += len(each.token)
    return math.exp(min(logprobs, default=-math.inf))


def _without_quotations(text: str) -> str:
    """Keep the places of all other words."""
    return re.sub(r'"[^"]*"?', lambda found: "," * len(found[0]), text)
