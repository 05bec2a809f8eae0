"""What a small model can be believed about: the things that it both proposes and confirms, and its likely answers."""

import math
import re
from collections.abc import Collection, Iterable
from dataclasses import replace

from vlm_pipeline.answers import Answer
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.tasks.caption.nouns import Mention, chances_in
from vlm_pipeline.tasks.caption.viewer import Viewer

MAX_CHECKS = 10
LEAST_CHANCE = 0.05  # of a proposal
# The model leans to yes, and most for absent things that resemble present ones. But it seldom proposes those.
# So the probability of a no must be small, both in itself and beside that of the proposal.
MAX_DOUBT, MAX_DOUBT_PER_CHANCE = 0.03, 0.05
SURE_ANSWER = 0.9

_YES_OR_NO = GenerationOptions(choices=("yes", "no"))
_BRIEF = GenerationOptions(max_new_tokens=4, logprobs=20, stop=(".",))


def brief_answer(viewer: Viewer, question: str) -> Answer:
    return viewer.ask(f"{question}\nAnswer briefly.", _BRIEF)


def sure_answer(viewer: Viewer, question: str, pattern: str = ".+", least: float = SURE_ANSWER) -> str:
    """Return the answer if it is likely and of this form, and otherwise nothing."""
    answer = brief_answer(viewer, question)
    text = answer.text.strip().lower()
    chance = math.exp(sum(each.logprob for each in answer.logprobs if each.token != "."))
    return text if chance >= least and re.fullmatch(pattern, text) else ""


def surveys(viewer: Viewer, named: Iterable[str]) -> list[Answer]:
    """Ask for the picture's things in the two ways that the model was taught to list them without comment."""
    prose = replace(_BRIEF, answer_start="In this image we can see", max_new_tokens=32, stop=())
    rest = replace(_BRIEF, answer_start="Objects:" + "".join(f" {name}," for name in named), max_new_tokens=12, stop=())
    return [
        viewer.ask("Describe this image in one or two sentences.", prose),
        viewer.ask("List the objects in the image, separated by commas.", rest),
    ]


def confirmed(
    viewer: Viewer, proposals: Iterable[Answer], wanted: Collection[str], known: Iterable[Mention]
) -> list[Mention]:
    """Return the new things of the `wanted` kinds that are proposed and then confirmed, likeliest first."""
    chances: dict[Mention, float] = {}
    for answer in proposals:
        for mention, chance in chances_in(answer).items():
            chances[mention] = chances.get(mention, 0) + chance
    taken, candidates = {mention.noun.line for mention in known}, []
    for mention in sorted(chances, key=chances.__getitem__, reverse=True):
        if chances[mention] >= LEAST_CHANCE and mention.noun.kind in wanted and mention.noun.line not in taken:
            taken.add(mention.noun.line)
            candidates.append(mention)
    return [mention for mention in candidates[:MAX_CHECKS] if _is_there(viewer, mention, chances[mention])]


def _is_there(viewer: Viewer, mention: Mention, chance: float) -> bool:
    question = f"{mention.verb.title()} there {mention.phrase.replace('the ', 'a ')}?"
    doubt = viewer.ask(question, _YES_OR_NO).probabilities.get("no", 1)
    return doubt <= min(MAX_DOUBT, MAX_DOUBT_PER_CHANCE * chance)
