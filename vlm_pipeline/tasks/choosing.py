"""Tells the model what its choices are. Otherwise they are scored as the start of an answer that it never meant."""

import re
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

from vlm_pipeline.answers import Chunks, TokenLogprob
from vlm_pipeline.decoders.asker import Asker
from vlm_pipeline.errors import ContextOverflowError
from vlm_pipeline.messages import Message, Prompt, RawPrompt, images_in
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.tasks.blank import blank_in

LETTERS = "ABCDE"  # A small model has learnt no further ones, so more choices are given by name.
MAX_LISTED = 50
_LETTER_TOKENS = 8
_VERDICTS = (("yes", "no"), ("true", "false"))


def answer_choice(asker: Asker, prompt: Prompt, options: GenerationOptions) -> Chunks:
    """A strategy. Only a question about images is reworded."""
    as_given = asker.start(prompt, options)  # This refuses a bad request in the user's own terms.
    has_images = any(images_in(prompt))
    if isinstance(prompt, RawPrompt) or not has_images or blank_in(prompt) or not asker.decoder.is_steerable:
        return as_given
    try:
        reworded = _reworded(asker, prompt, options)
    except ContextOverflowError:
        return as_given
    if reworded is None:
        return as_given
    as_given.close()
    return reworded


def _reworded(asker: Asker, messages: Sequence[Message], options: GenerationOptions) -> Chunks | None:
    choices = options.choices
    question = " ".join(part for part in messages[-1].parts if isinstance(part, str))
    # A lone letter counts only in its own case, since "a" is in most questions.
    patterns = (rf"(?<!\w)(?{'i' if len(choice) > 1 else ''}:{re.escape(choice)})(?!\w)" for choice in choices)
    are_named = 1 < len(choices) <= MAX_LISTED and all(re.search(pattern, question) for pattern in patterns)
    verdicts = next((pair for pair in _VERDICTS if sorted(pair) == sorted(map(str.lower, choices))), None)
    if verdicts:
        # Unless it is pointed to the picture, SmolVLM finds a person in half of those that have none.
        counts = (len(list(images_in([message]))) for message in reversed(messages))
        latest = next(filter(None, counts))  # A conversation's earlier pictures are not asked about.
        before = "In this image: " if latest == 1 else "In these images: "
        return asker.start(
            _around(messages, before, "" if are_named else "\nAnswer {} or {}.".format(*verdicts)), options
        )
    if are_named or not 1 < len(choices) <= MAX_LISTED:
        return None
    # Letters in front of numbers confuse a small model.
    if len(choices) > len(LETTERS) or any(choice[0].isdigit() for choice in choices):
        return asker.start(
            _around(messages, "", f"\nOptions: {', '.join(choices)}.\nGive a very brief answer."), options
        )
    lettered = list(zip(LETTERS, choices, strict=False))
    menu = "".join(f"{letter}. {choice}\n" for letter, choice in lettered)
    names = {f"Answer: {letter}": choice for letter, choice in lettered}
    by_letter = replace(
        options, choices=tuple(names), stop=(), max_new_tokens=max(options.max_new_tokens, _LETTER_TOKENS)
    )
    return _renamed(asker.start(_around(messages, "", f"\nChoices:\n{menu}Answer with the letter."), by_letter), names)


def _around(messages: Sequence[Message], before: str, after: str) -> list[Message]:
    """Put text around the last text of the last message."""
    *earlier, last = messages
    parts = list(last.parts)
    if not any(isinstance(part, str) for part in parts):
        parts.append("")
    at = max(at for at, part in enumerate(parts) if isinstance(part, str))
    parts[at] = f"{before}{parts[at]}{after}"
    return [*earlier, replace(last, parts=tuple(parts))]


def _renamed(chunks: Chunks, names: dict[str, str]) -> Chunks:
    """Give each choice in place of its letter."""

    def named(letter: TokenLogprob) -> TokenLogprob:
        name = names[letter.token]
        return TokenLogprob(name, letter.logprob, tuple(name.encode(errors="replace")), tuple(map(named, letter.top)))

    with closing(chunks):
        for chunk in chunks:
            answer = chunk.answer and replace(
                chunk.answer,
                text=names.get(chunk.answer.text, chunk.answer.text),
                probabilities={names[letter]: share for letter, share in chunk.answer.probabilities.items()},
                logprobs=tuple(map(named, chunk.answer.logprobs)),
            )
            yield replace(
                chunk, text=names.get(chunk.text, chunk.text), logprobs=tuple(map(named, chunk.logprobs)), answer=answer
            )
