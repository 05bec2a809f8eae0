"""Documents typed as text, and a model that says what it is told to."""

import re

import numpy as np

import vlm_pipeline as vp
from tests.scripted import scripted_pipeline, texts_in
from tests.tasks.read.pages import pdf, text
from vlm_pipeline.images.boxes import Box
from vlm_pipeline.options.schema import parse_schema
from vlm_pipeline.tasks.extract.document import PrintedDocument
from vlm_pipeline.tasks.extract.findings import Said
from vlm_pipeline.tasks.extract.form import Form
from vlm_pipeline.text_layer.layer import Levelling, TextLayer, Word, split_at_gaps

PHOTO = np.zeros((8, 8, 3), np.uint8)


def document(typed):
    """Each letter is 6 by 10 pixels, and two spaces part cells."""
    lines = []
    for row, line in enumerate(typed.strip("\n").splitlines()):
        boxes = {
            found: Box(6 * found.start(), 14 * row, 6 * found.end(), 14 * row + 10)
            for found in re.finditer(r"\S+", line)
        }
        lines += split_at_gaps(Word(found[0], box, size=10, baseline=box.bottom) for found, box in boxes.items())
    return PrintedDocument([(1, TextLayer(Levelling(Box(0, 0, 600, 800)), tuple(lines)))])


class Saying:
    def __init__(self, answers):
        self.answers = answers

    def say(self, field):
        return Said(self.answers.get(field.name, ""), 0.9)

    def choose(self, field, texts, passage):
        return self.say(field).text


def found_in(typed, schema, **said):
    """What the print gives for each field, if the model answers with `said`."""
    form = Form(parse_schema(schema))
    evidence = form.evidence_in(document(typed), None)
    return {field.path: form.printed(field, evidence, Saying(said)) for field in form.leaves}


def typed_pdf(*pages):
    """In Courier of 10 points, whose letters are 6 points wide, from (72, 100) on."""
    escaped = (page.strip("\n").replace("(", r"\(").replace(")", r"\)").splitlines() for page in pages)
    return pdf(*(text(lines, 100, size=10, font="F4") for lines in escaped))


def answering(answers, forced="{}"):
    """A model that gives the answer whose key is in the question, and `forced` under a schema."""

    def script(prompt, options):
        question = texts_in(prompt)[-1].splitlines()[-1]
        said = next((words for key, words in answers.items() if key in question), "")
        return [
            forced
            if options.schema
            else said
            if said in options.choices or not options.choices
            else options.choices[-1]
        ]

    pipeline = scripted_pipeline(script)
    pipeline.vision.processor.prefers_questions = True
    return vp.Model(pipeline)


def questions(model):
    return [texts_in(prompt)[-1] for prompt, _ in model.pipeline.decoder.requests]
