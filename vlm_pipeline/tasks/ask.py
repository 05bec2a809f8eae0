"""A question, as every front end asks it."""

from collections.abc import Sequence
from functools import partial
from typing import cast

from vlm_pipeline.answers import Chunks, Stream
from vlm_pipeline.decoders.asker import Asker
from vlm_pipeline.messages import Message, Prompt, images_in
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.pool import Models
from vlm_pipeline.tasks.blank import minding_blanks
from vlm_pipeline.tasks.extract.quotes import with_printed_numbers


def stream_answer(models: Models, prompt: Prompt, options: GenerationOptions) -> Stream:
    """Answer in the model's own words or, with a schema, by extracting its fields. Both are compared with the print."""
    if options.schema is not None:
        from vlm_pipeline.tasks.extract.strategy import answer_schema  # slow to import

        return models.pipeline.respond(prompt, options, minding_blanks(partial(answer_schema, models=models)))
    is_exact = options.is_constrained or options.answer_start or options.logprobs is not None
    # Reading the print takes longer than a whole answer at low detail, which is asked for to save time.
    if is_exact or not any(image.reread and not image.is_glance for image in images_in(prompt)):
        return models.pipeline.respond(prompt, options, minding_blanks(lambda asker, *request: asker.start(*request)))
    return models.pipeline.respond(prompt, options, minding_blanks(partial(_answer_freely, models=models)))


def _answer_freely(asker: Asker, prompt: Prompt, options: GenerationOptions, models: Models) -> Chunks:
    def read_print() -> str:
        from vlm_pipeline.tasks.extract.pages import print_in  # slow to import

        document = print_in(cast(Sequence[Message], prompt), models, asker.cancel, expects_print=False)
        return " ".join(word.text for cell in document.cells() for word in cell.words if not word.is_doubtful)

    return with_printed_numbers(asker.start(prompt, options), read_print)
