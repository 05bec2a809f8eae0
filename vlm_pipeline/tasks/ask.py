"""A question, as every front end asks it."""

from functools import partial

from vlm_pipeline.answers import Stream
from vlm_pipeline.messages import Prompt
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.pool import Models
from vlm_pipeline.tasks.extract.questions import extract


def stream_answer(models: Models, prompt: Prompt, options: GenerationOptions) -> Stream:
    """Answer in the model's own words or, with a schema, by extracting its fields."""
    pipeline = models.pipeline
    if options.schema is None:
        return pipeline.respond(prompt, options)
    prefers_questions = bool(pipeline.vision and pipeline.vision.processor.prefers_questions)
    return pipeline.respond(prompt, options, partial(extract, prefers_questions=prefers_questions))
