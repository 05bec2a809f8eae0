"""A question, as every front end asks it."""

from collections.abc import Sequence
from contextlib import closing
from functools import partial
from typing import cast

from vlm_pipeline.answers import Chunks, Stream
from vlm_pipeline.decoders.asker import Asker, Strategy
from vlm_pipeline.errors import IncompleteAnswerError
from vlm_pipeline.messages import Message, Prompt, images_in
from vlm_pipeline.models.text_reader import is_switched_off
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.pool import Models
from vlm_pipeline.tasks.blank import minding_blanks
from vlm_pipeline.tasks.choosing import answer_choice
from vlm_pipeline.tasks.extract.quotes import with_printed_numbers


def stream_answer(models: Models, prompt: Prompt, options: GenerationOptions) -> Stream:
    """Answer in the model's own words or, with a schema, by extracting its fields. Both are compared with the print."""
    stream = models.pipeline.respond(prompt, options, minding_blanks(_strategy(models, prompt, options)))
    is_structured = options.schema is not None or options.choices
    return stream.through(partial(_refusing_cut_off, options)) if is_structured else stream


def _strategy(models: Models, prompt: Prompt, options: GenerationOptions) -> Strategy:
    if options.schema is not None:
        from vlm_pipeline.tasks.extract.strategy import answer_schema  # slow to import

        return partial(answer_schema, models=models)
    if options.choices:
        return answer_choice
    is_exact = options.is_constrained or options.answer_start or options.logprobs is not None
    # Reading the print takes longer than a whole answer at low detail, which is asked for to save time.
    if is_exact or not any(image.reread and not image.is_glance for image in images_in(prompt)):
        return lambda asker, *request: asker.start(*request)
    return partial(_answer_freely, models=models)


def _refusing_cut_off(options: GenerationOptions, chunks: Chunks) -> Chunks:
    """Half of a JSON value or of a choice is no answer."""
    with closing(chunks):
        for chunk in chunks:
            answer = chunk.answer
            if answer and answer.finish_reason in ("length", "repetition"):
                is_full = answer.completion_tokens < options.max_new_tokens
                limit = "[[max_context_len]]" if is_full else "[[max_new_tokens]]"
                remedy = f"Raise {limit}, or bound the schema's strings and lists."
                if answer.finish_reason == "repetition":
                    remedy = "Reword the prompt, or give the schema's numbers a minimum and a maximum."
                raise IncompleteAnswerError(
                    f"The structured answer was cut off after {answer.completion_tokens} tokens "
                    f"({answer.finish_reason}). {remedy}"
                )
            yield chunk


def _answer_freely(asker: Asker, prompt: Prompt, options: GenerationOptions, models: Models) -> Chunks:
    def read_print() -> str:
        # Without the text reader only a PDF has print to give, and other pictures are spared the search for it.
        if is_switched_off() and not any(image.is_pdf for image in images_in(prompt)):
            return ""
        from vlm_pipeline.tasks.extract.pages import print_in  # slow to import

        document = print_in(cast(Sequence[Message], prompt), models, asker.cancel, expects_print=False)
        return " ".join(word.text for cell in document.cells() for word in cell.words if not word.is_doubtful)

    return with_printed_numbers(asker.start(prompt, options), read_print)
