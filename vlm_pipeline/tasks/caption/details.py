"""A detailed caption: a short one, and then the facts that the model gives sure answers about.

Writing freely, a small model goes wrong where the picture leaves its next word open, and builds on that. Its answers to
short questions are right when they are likely. So it only proposes things and answers, and the sentences are ours.
"""

import re
from collections.abc import Iterator

import numpy as np

from vlm_pipeline.answers import Answer
from vlm_pipeline.images.colour_names import main_colours
from vlm_pipeline.tasks.caption.doubts import sure_part
from vlm_pipeline.tasks.caption.facts import SURE_ANSWER, brief_answer, confirmed, sure_answer, surveys
from vlm_pipeline.tasks.caption.lettering import is_printed, signs_sentence
from vlm_pipeline.tasks.caption.nouns import Mention, mentions_in, verb_for
from vlm_pipeline.tasks.caption.sentences import listed
from vlm_pipeline.tasks.caption.viewer import Viewer

# It gets a plainer sentence than a request to describe the picture does.
LEAD_PROMPT = "What is happening in this image? Answer in a short sentence."
ENOUGH_WORDS = 30  # Below this, less telling facts are added too.
MAX_OTHER_COLOURS = 2
SURE_OF_ONE_OF_SEVERAL = 0.6  # Several answers are right, and the thing itself is confirmed already.
SURE_OF_SMALL_THING = 0.98  # A small thing is often given the colour of what is around it.

_COLOUR = r"(?:black|white|gr[ae]y|silver|gold|red|orange|yellow|green|blue|purple|pink|brown|tan|beige)"
_MATERIAL = "wood|metal|steel|glass|plastic|stone|granite|marble|brick|concrete|ceramic|porcelain|wicker|leather"
_OF_ONE_MATERIAL = "things of one material"
_OBJECTS = ("animals", "things", _OF_ONE_MATERIAL)


def with_details(viewer: Viewer, lead: str, draft: Answer, max_words: int, max_tokens: int) -> str:
    """Add sentences to a one-sentence caption, for as long as the limits allow. `draft` is the lead as written."""
    details = _Details(viewer, sure_part(lead, draft, lambda name: is_printed(name, viewer.text_layer(lead))))
    for sentence in details.sentences():
        if sentence and len(f"{details.text} {sentence}".split()) <= max_words:
            details.text += f" {sentence[0].upper()}{sentence[1:]}"
        tokens = sum(answer.completion_tokens for answer in viewer.answers)
        if len(details.text.split()) + 3 > max_words or tokens >= max_tokens:
            break
    return details.text


class _Details:
    def __init__(self, viewer: Viewer, lead: str) -> None:
        self.text = self._lead = lead
        self._viewer = viewer
        self._named = {found[0].lower(): mention for found, mention in mentions_in(lead)}
        self._pixels = viewer.image.views.pixels[-1][::8, ::8] if viewer.image else np.zeros((1, 1, 3), np.uint8)
        self._is_greyscale = bool(np.quantile(np.ptp(self._pixels, axis=2), 0.998) < 8)

    def sentences(self) -> Iterator[str]:
        """Each is written once the caller has added the one before it to `text`, or has passed it over."""
        subjects = [word for word, mention in self._named.items() if mention.noun.kind in _OBJECTS]
        yield from map(self._looks, subjects, (SURE_ANSWER, SURE_OF_SMALL_THING))
        yield self._clothes()
        proposals = surveys(self._viewer, self._named)
        found = confirmed(self._viewer, proposals, {"people", *_OBJECTS, "scenery"}, self._named.values())
        yield self._things([each for each in found if each.noun.kind != "scenery"])
        yield from self._scenery([each for each in found if each.noun.kind == "scenery"])
        yield signs_sentence(self._viewer.text_layer(self.text), self.text)
        if self._is_greyscale and "black and white" not in self._lead.lower():
            yield "The picture is in black and white."
        for write in (self._setting, self._main_colours):
            if len(self.text.split()) < ENOUGH_WORDS:
                yield write()

    def _looks(self, subject: str, least: float) -> str:
        """Tell the colour and the material of a thing in the lead. The first is the likeliest to be large."""
        verb, facts = verb_for(subject), []
        if not re.search(rf"{_COLOUR}(?: \w+)? {subject}|{subject} {verb} {_COLOUR}", self._lead.lower()):
            facts.append(self._colour(subject, least))
        if self._named[subject].noun.kind == _OF_ONE_MATERIAL:
            material = sure_answer(self._viewer, f"What {verb} the {subject} made of?", _MATERIAL)
            facts.append(f"made of {material}" if material and material not in self._lead else "")
        return f"The {subject} {verb} {listed(list(filter(None, facts)))}." if any(facts) else ""

    def _clothes(self) -> str:
        """Of one person only, since an answer about several does not say who wears what."""
        people = [word for word, mention in self._named.items() if mention.noun.kind == "people"]
        if len(people) != 1 or verb_for(people[0]) == "are" or people[0] == "crowd":
            return ""
        proposal = brief_answer(self._viewer, f"What is the {people[0]} wearing?")
        worn = confirmed(self._viewer, [proposal], {"worn"}, self._named.values())
        return f"The {people[0]} is wearing {listed(list(map(self._in_colour, worn)))}." if worn else ""

    def _things(self, things: list[Mention]) -> str:
        single = [each for each in things if each.noun.kind != "people" and not each.is_several]
        phrases = [self._in_colour(each) if each in single[:MAX_OTHER_COLOURS] else each.phrase for each in things]
        return f"There {things[0].verb} also {listed(phrases)}." if things else ""

    def _scenery(self, scenery: list[Mention]) -> Iterator[str]:
        names = {each.noun.name for each in scenery}
        near = [each for each in scenery if each.noun.name not in ("the sky", "a cloud")]
        behind = sure_answer(self._viewer, "What is in the background?", least=SURE_OF_ONE_OF_SEVERAL) if near else ""
        far = [each for each in near if any(each.noun.line == other.noun.line for _, other in mentions_in(behind))]
        if near := [each for each in near if each not in far]:
            yield f"The surroundings include {listed([each.phrase for each in near])}."
        if far:
            yield f"In the background {far[0].verb} {far[0].phrase}."
        if "a cloud" in names:
            yield "There are clouds in the sky."
        elif "the sky" in names and (colour := self._colour("sky")):
            yield f"The sky is {colour}."

    def _setting(self) -> str:
        place = sure_answer(self._viewer, "Is this indoors or outdoors?", "(?:in|out)doors", 0.97)
        if place != "outdoors" or "night" in self._lead:
            return place and f"The scene is {place}."
        time = sure_answer(self._viewer, "Is it day or night?", "day|night")
        return "The scene is outdoors" + {"day": ", in daylight.", "night": ", at night.", "": "."}[time]

    def _main_colours(self) -> str:
        colours = [] if self._is_greyscale else main_colours(self._pixels)
        return f"The main {'colors are' if colours[1:] else 'color is'} {listed(colours)}." if colours else ""

    def _in_colour(self, mention: Mention) -> str:
        colour = self._colour(mention.words, SURE_OF_SMALL_THING)
        return mention.in_colour(colour) if colour else mention.phrase

    def _colour(self, thing: str, least: float = SURE_ANSWER) -> str:
        question, pattern = f"What color {verb_for(thing)} the {thing}?", f"{_COLOUR}(?: and {_COLOUR})?"
        return "" if self._is_greyscale else sure_answer(self._viewer, question, pattern, least)
